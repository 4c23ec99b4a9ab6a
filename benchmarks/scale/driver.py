"""The driver of a very large ingestion, without the workers' share of the work.

The sources are sparse files. `SyntheticExecutor` answers each conversion task with the checkpoint file that a
worker would return, but reads and writes no rows. Planning, checks, manifests and the commit are real.
"""

import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.format.block import BLOCK_BYTES
from shardmill.format.chunk import CHUNK_BYTES, ChunkBuilder
from shardmill.format.manifest import build_chunk_table
from shardmill.sizes import KiB, MiB
from shardmill.storage.store import Store
from shardmill.table.chunk_entries import list_chunk_entries
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.conversion.checkpoints import (
    ConversionCheckpoint,
    ConversionResult,
    create_empty_record,
    write_checkpoints,
)
from shardmill.tasks.conversion.jobs import ConversionContext, ConversionJob, convert_group
from shardmill.tasks.executors.auto_executor import AutoExecutor
from shardmill.tasks.pipeline import ingest

LARGE_SHARD_BYTES = 256 * MiB
SMALL_SHARD_BYTES = 100 * KiB
_SHARDS_PER_DIRECTORY = 1000
_ROW_BYTES = 2400


def create_large_shards(directory: Path, nbytes: float) -> None:
    """Write shards of `LARGE_SHARD_BYTES` that declare about `nbytes` in all."""
    _create_sparse_shards(directory, math.ceil(nbytes / LARGE_SHARD_BYTES), LARGE_SHARD_BYTES)


def create_small_shards(directory: Path, shard_count: float) -> None:
    """Write shards of `SMALL_SHARD_BYTES`."""
    _create_sparse_shards(directory, math.ceil(shard_count), SMALL_SHARD_BYTES)


def run_driver(url: str, directory: Path) -> object:
    """Ingest the shards in `directory`, and return the report."""
    settings = Settings.load(None, sources=[str(directory)], dataset=str(directory.with_name("dataset")))
    with SyntheticExecutor() as executor:
        return ingest(settings, executor=executor)


class SyntheticExecutor(AutoExecutor):
    """Simulates conversion tasks in this process, and runs all others on local workers."""

    def __init__(self) -> None:
        super().__init__()
        self._chunks_by_size: dict[int, pa.Table] = {}

    def map_unordered(
        self, function: Callable[..., Any], items: Iterable[Any], *shared: Any, **options: Any
    ) -> Iterator[tuple[Any, Any]]:
        if function is not convert_group:
            return super().map_unordered(function, items, *shared, **options)
        return ((jobs, self._simulate_group(jobs, *shared)) for jobs in items)

    def _simulate_group(
        self, jobs: Sequence[ConversionJob], context: ConversionContext
    ) -> list[tuple[str, bytes]]:
        results = [self._simulate_job(job, context) for job in jobs]
        return [write_checkpoints(_DiscardingStore(context.store.url), results)]

    def _simulate_job(self, job: ConversionJob, context: ConversionContext) -> ConversionResult:
        if job.size not in self._chunks_by_size:
            self._chunks_by_size[job.size] = _generate_chunks(job.size)
        chunks = self._chunks_by_size[job.size]
        chunks = chunks.set_column(0, "id", pa.array([uuid.uuid4().hex for _ in range(len(chunks))]))
        chunks = chunks.set_column(1, "source", pa.array([job.shard.url] * len(chunks)))
        entries = tuple(list_chunk_entries(chunks))
        row_count = sum(entry.row_count for entry in entries)
        record = msgspec.structs.replace(
            create_empty_record(job.shard),
            content_hash=uuid.uuid4().hex,
            read_count=row_count,
            row_count=row_count,
            first_key=uuid.uuid4().hex[:16],
            fields=("id", "label", "text"),
        )
        checkpoint = ConversionCheckpoint(record, context.conditions, chunk_count=len(entries))
        return ConversionResult(checkpoint, entries)


class _DiscardingStore(Store):
    def write(self, name: str, parts: Sequence[Any]) -> None:
        """The checkpoint files of 100 TB would take 40 GB."""


def _create_sparse_shards(directory: Path, shard_count: int, shard_bytes: int) -> None:
    for index in range(shard_count):
        path = directory / f"{index // _SHARDS_PER_DIRECTORY:04}" / f"part-{index:07}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.truncate(path, shard_bytes)


def _generate_chunks(nbytes: int) -> pa.Table:
    """Return the manifest rows for a shard of documents."""
    rng = np.random.default_rng(0)
    row_count = min(nbytes, BLOCK_BYTES) // _ROW_BYTES

    def generate_block() -> pa.RecordBatch:
        texts = ["x" * length for length in rng.integers(1, 2 * _ROW_BYTES, row_count)]
        ids, labels = rng.integers(0, 2**62, row_count), rng.integers(0, 1000, row_count)
        return pa.record_batch({"id": ids, "label": labels, "text": texts})

    builder = ChunkBuilder(generate_block(), "none")
    for _ in range(min(nbytes, CHUNK_BYTES) // BLOCK_BYTES - 1):
        builder.add_block(generate_block())
    return build_chunk_table([builder.finish("")[0]] * math.ceil(nbytes / CHUNK_BYTES))
