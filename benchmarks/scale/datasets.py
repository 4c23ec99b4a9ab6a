"""Datasets with the metadata of very large ones, and little data.

Small and synthetic datasets have tiny blocks. A *synthetic* dataset declares 1 MiB for each, and repeats a
few chunks and one segment under many ids, as hard links. A reader cannot tell, so it plans and requests as
for real data. But its shuffle buffer stays small, and the manifests compress better than real ones.
"""

import math
import os
import shutil
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.format.block import BLOCK_BYTES, Codec
from shardmill.format.chunk import CHUNK_BYTES, ChunkBuilder, get_chunk_path
from shardmill.format.manifest import Manifest, build_chunk_table, list_manifest_paths, parse_columns
from shardmill.format.root import Segment
from shardmill.offsets import compute_prefix_sums
from shardmill.storage.store import Store
from shardmill.table.commit import commit_update, create_next_root
from shardmill.table.records import ShardRecord, build_record_table

CHUNK_BLOCKS = CHUNK_BYTES // BLOCK_BYTES
MAX_SEGMENT_CHUNKS = 250_000 // CHUNK_BLOCKS
TEMPLATE_CHUNK_COUNT = 16
_SOURCE_URL = "generated"
_MIXTURE_BLOCK_COUNT = 4


def create_small_dataset(directory: Path, block_count: float) -> None:
    """Write a dataset of about `block_count` distinct blocks."""
    store = Store(directory)
    generate_block = partial(_generate_block, np.random.default_rng(0), 96, 32)
    chunks = _write_chunks(store, math.ceil(block_count / CHUNK_BLOCKS), generate_block)
    _publish_segments(store, chunks, [_write_segment(store, chunks)])


def create_mixture_datasets(directory: Path, dataset_count: float) -> None:
    """Write numbered copies of a dataset that has a few compressed blocks of about 1 MiB, as hard links."""
    store = Store(directory / "0")
    generate_block = partial(_generate_block, np.random.default_rng(0), 1000, 512)
    chunks = _write_chunks(store, 1, generate_block, _MIXTURE_BLOCK_COUNT, "zstd")
    _publish_segments(store, chunks, [_write_segment(store, chunks)])
    for index in range(1, math.ceil(dataset_count)):
        shutil.copytree(directory / "0", directory / str(index), copy_function=os.link)


def create_synthetic_dataset(directory: Path, nbytes: float) -> None:
    """Write a dataset whose manifests declare about `nbytes`."""
    store, rng = Store(directory), np.random.default_rng(0)
    chunk_count = math.ceil(nbytes / CHUNK_BYTES)
    segment_count = math.ceil(chunk_count / MAX_SEGMENT_CHUNKS)
    # A real block of tokens has as many rows, which determines the width of the counts.
    generate_block = partial(_generate_block, rng, 512, 32)
    templates = _write_chunks(store, min(chunk_count, TEMPLATE_CHUNK_COUNT), generate_block)
    chunks = templates.take(np.arange(math.ceil(chunk_count / segment_count)) % len(templates))
    chunk_ids = templates["id"].to_pylist()
    for template_id in chunks["id"].to_pylist()[len(templates) :]:
        chunk_ids.append(uuid.uuid4().hex)
        os.link(directory / get_chunk_path(template_id), directory / get_chunk_path(chunk_ids[-1]))
    chunks = _replace_column(chunks, "id", pa.array(chunk_ids))
    chunks = _replace_column(chunks, "blocks", _declare_full_blocks(chunks["blocks"].combine_chunks(), rng))
    segments = [_write_segment(store, chunks)]
    template_paths = list_manifest_paths(segments[0])
    while len(segments) < segment_count:
        segments.append(msgspec.structs.replace(segments[0], id=uuid.uuid4().hex))
        for template_path, path in zip(template_paths, list_manifest_paths(segments[-1]), strict=True):
            os.link(directory / template_path, directory / path)
    _publish_segments(store, chunks, segments)


def _generate_block(rng: np.random.Generator, mean_row_count: int, mean_length: int) -> pa.RecordBatch:
    row_count = int(mean_row_count * rng.uniform(0.75, 1.25))
    offsets = compute_prefix_sums(rng.integers(1, 2 * mean_length, row_count)).astype(np.int32)
    tokens = pa.ListArray.from_arrays(offsets, rng.integers(0, 50_000, offsets[-1], np.uint16))
    return pa.record_batch(
        {"id": rng.integers(0, 2**62, row_count), "score": rng.random(row_count), "tokens": tokens}
    )


def _write_chunks(
    store: Store,
    chunk_count: int,
    generate_block: Callable[[], pa.RecordBatch],
    block_count: int = CHUNK_BLOCKS,
    codec: Codec = "none",
) -> pa.Table:
    records = []
    for _ in range(chunk_count):
        builder = ChunkBuilder(generate_block(), codec)
        for _ in range(block_count - 1):
            builder.add_block(generate_block())
        record, files = builder.finish(_SOURCE_URL)
        for path, buffers in files.items():
            store.write(path, buffers)
        records.append(record)
    return build_chunk_table(records)


def _declare_full_blocks(blocks: pa.ListArray, rng: np.random.Generator) -> pa.ListArray:
    """Give each block a weight of about 1 MiB, and an unused checksum that keeps pages incompressible."""
    table = pa.Table.from_struct_array(blocks.flatten())
    weights = (BLOCK_BYTES * rng.uniform(0.9, 1.1, len(table))).astype(np.uint32)
    table = _replace_column(table, "weight", pa.array(weights))
    table = _replace_column(table, "outline_checksum", pa.array(rng.bit_generator.random_raw(len(table))))
    return pa.ListArray.from_arrays(blocks.offsets, table.to_struct_array().combine_chunks())


def _replace_column(table: pa.Table, name: str, values: pa.Array) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, values)


def _write_segment(store: Store, chunks: pa.Table) -> Segment:
    row_count = sum(chunks["rows"].to_pylist())
    sources = build_record_table([ShardRecord(_SOURCE_URL, read_count=row_count, row_count=row_count)])
    return Manifest(sources, chunks).write(store)


def _publish_segments(store: Store, chunks: pa.Table, segments: list[Segment]) -> None:
    columns = parse_columns(chunks["columns"][0].as_py()).to_stored()
    commit_update(
        store, lambda base: create_next_root(base, "ingest", {}, segments=segments, columns=columns)
    )
