"""Synthetic datasets with prepared counts.

`prepare()` would scan every block. A synthetic dataset repeats a few chunks, so only those are counted here,
and their counts are repeated. The stored counts are correct and have their real size, and the measured rank
finds, verifies and uses them as it does any others.
"""

import uuid
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.compute as pc

from benchmarks.scale.datasets import CHUNK_BLOCKS, TEMPLATE_CHUNK_COUNT, create_synthetic_dataset
from shardmill.format.version import Version
from shardmill.loaders.batching.budget import Budget
from shardmill.loaders.batching.pool_table import (
    PoolTable,
    Region,
    drop_bin_sizes,
    scan_region,
    serialize_pools,
)
from shardmill.loaders.plan.selection import Selection
from shardmill.loaders.plan.split import Split
from shardmill.loaders.sources.chunks import ChunkSource
from shardmill.loaders.sources.count_options import CountOptions
from shardmill.loaders.sources.count_store import CountStore
from shardmill.loaders.sources.read_context import CacheOptions
from shardmill.loaders.sources.selection_reader import SelectionReader
from shardmill.table.count_files import Arrays, encode_ids, serialize_arrays

FILTER = pc.field("score") > 0.3
SPLIT = Split("id", 0, 0.9)
BUDGET = Budget("tokens", 512)
"""About 16 rows in a batch and 32 batches in a block, as for a budget of 16,384 on real blocks of tokens."""

_TEMPLATE_BLOCK_COUNT = TEMPLATE_CHUNK_COUNT * CHUNK_BLOCKS
_REGION_BLOCK_COUNT = 4 * _TEMPLATE_BLOCK_COUNT


def create_prepared_selection(selection: Selection, directory: Path, nbytes: float) -> None:
    """Write a synthetic dataset, and the row counts of a filter or split."""
    create_synthetic_dataset(directory, nbytes)
    version = Version.open(directory)
    scanner = _open_reader(_select_first_segment(version), selection).scanner
    segments = version.root.segments
    block_indices = np.arange(min(segments[0].block_count, _TEMPLATE_BLOCK_COUNT))
    template_counts = scanner.map_blocks(
        lambda batch, rows: len(rows), block_indices, scanner.predicate_schema, None, None
    )
    row_counts = np.tile(
        np.resize(np.array(template_counts, np.int16), segments[0].block_count), len(segments)
    )
    payload = serialize_arrays({"rows": row_counts, "tokens": row_counts[:0], "digest": encode_ids(["0"])})
    store = CountStore(ChunkSource(version), None, scanner.compute_key(None))
    store.write_result([], _pad_payload(payload, len(row_counts)))


def create_prepared_budget(directory: Path, nbytes: float) -> None:
    """Write a synthetic dataset, and the pools of `BUDGET`. Each segment starts a region."""
    create_synthetic_dataset(directory, nbytes)
    version = Version.open(directory)
    store = PoolTable(BUDGET, _open_reader(version, Selection()), shuffle=True).store
    scanner = _open_reader(_select_first_segment(version), Selection()).scanner
    segment_row_counts = scanner.source.block_row_counts
    scanned_by_length: dict[int, tuple[Region, Arrays]] = {}
    regions, parts = [], []
    for segment_index in range(len(version.root.segments)):
        for start in range(0, len(segment_row_counts), _REGION_BLOCK_COUNT):
            row_counts = segment_row_counts[start : start + _REGION_BLOCK_COUNT]
            if len(row_counts) not in scanned_by_length:
                region = Region(uuid.uuid4().hex, start, row_counts)
                part = scan_region(region, BUDGET, True, scanner)
                store.write_part(region.id, serialize_arrays(part))
                scanned_by_length[len(row_counts)] = region, drop_bin_sizes(part)
            region, part = scanned_by_length[len(row_counts)]
            regions.append(region._replace(first_block=segment_index * len(segment_row_counts) + start))
            parts.append(part)
    pool_count = sum(len(part["bin_counts"]) for part in parts)
    store.write_result([], _pad_payload(serialize_pools(regions, parts), 4 * pool_count))


def _select_first_segment(version: Version) -> Version:
    return Version(version.store, msgspec.structs.replace(version.root, segments=version.root.segments[:1]))


def _open_reader(version: Version, selection: Selection) -> SelectionReader:
    return SelectionReader(ChunkSource(version), selection, None, CacheOptions(Path(), 0), CountOptions())


def _pad_payload(payload: bytes, nbytes: int) -> bytes:
    """Repeated counts compress far better than real ones. A reader ignores what follows the stream."""
    return payload.ljust(nbytes, b"\0")
