"""Publish versions that add and replace sources, without Dask, for tests of maintenance."""

import os
import time
from pathlib import Path

import pyarrow as pa

from shardmill.format.columns import Columns
from shardmill.format.manifest import Manifest, parse_columns
from shardmill.table.commit import commit_update, create_next_root, read_store_time
from shardmill.table.records import ShardRecord, build_record_table
from shardmill.tasks.conversion.chunk_writer import ChunkWriter


def commit_source(store, ids, *, replace=False, before_commit=lambda: None, quarantine=(), **columns):
    """Publish one source, after the others or instead of them. `before_commit` runs just before it."""
    batch = pa.record_batch({"id": list(ids), **columns})
    url, written, interruptions = f"source-{batch['id'][0]}", {}, [before_commit]

    def build_root(base):
        if not written or (base and written["time"] < base.cutoff):
            written["time"] = read_store_time(store)
            with ChunkWriter(store, url, "none") as writer:
                writer.write(batch)
                written["chunks"] = writer.finish()
        record = ShardRecord(url, read_count=len(batch), row_count=len(batch), quarantine_files=quarantine)
        segment = Manifest(build_record_table([record]), written["chunks"]).write(store)
        if interruptions:
            interruptions.pop()()
        columns = Columns.merge(list(map(parse_columns, written["chunks"]["columns"].to_pylist())))
        kept = base.segments if base and not replace else []
        return create_next_root(base, "ingest", {}, segments=[*kept, segment], columns=columns.to_stored())

    return commit_update(store, build_root).version


def backdate_files(directory, days):
    """Subtract `days` from the modification time of every existing file."""
    for path in Path(directory).rglob("*"):
        os.utime(path, (path.stat().st_mtime - days * 86_400,) * 2)


def wait_for_clock_tick(store):
    """Wait until the store's clock has passed everything written so far. S3's has a resolution of 1 s."""
    start = read_store_time(store)
    while read_store_time(store) <= start:
        time.sleep(0.02)
