"""Publish Arrow tables as a dataset directly, for tests of readers."""

import uuid
from unittest import mock

import pyarrow as pa

from shardmill.format import block
from shardmill.format.columns import Columns
from shardmill.format.manifest import Manifest, parse_columns
from shardmill.format.root import HINT_FILE, Root, get_root_path
from shardmill.format.root_lookup import find_newest_root
from shardmill.storage.store import Store
from shardmill.table.records import ShardRecord, build_record_table
from shardmill.tasks.conversion.chunk_writer import ChunkWriter


def publish_tables(url, *tables, block_bytes=block.BLOCK_BYTES, compression="auto"):
    """Append each table (or dict of columns) as one source, in one new version. Return the URL."""
    store = Store(url)
    base = find_newest_root(store)
    version = base.version + 1 if base else 1
    names = [f"source-{version}-{index}" for index in range(len(tables))]
    chunk_tables = []
    with mock.patch.object(block, "BLOCK_BYTES", block_bytes):
        for name, table in zip(names, tables, strict=True):
            with ChunkWriter(store, name, compression) as writer:
                for batch in pa.table(table).to_batches():
                    writer.write(batch)
                chunk_tables.append(writer.finish())
    chunks = pa.concat_tables(chunk_tables)
    row_counts = [len(pa.table(table)) for table in tables]
    records = [
        ShardRecord(name, read_count=rows, row_count=rows)
        for name, rows in zip(names, row_counts, strict=True)
    ]
    parts = [Columns.from_stored(base.columns)] if base else []
    root = Root(
        dataset=base.dataset if base else uuid.uuid4().hex,
        version=version,
        commit=uuid.uuid4().hex,
        created="2027-01-01T00:00:00+00:00",
        operation="ingest",
        columns=Columns.merge(
            parts + [parse_columns(text) for text in chunks["columns"].to_pylist()]
        ).to_stored(),
        segments=[
            *(base.segments if base else []),
            Manifest(build_record_table(records), chunks).write(store),
        ],
    )
    assert store.create(get_root_path(version), root.encode())
    store.write(HINT_FILE, [str(version).encode()])
    return str(url)
