"""Spooled manifest rows, and the entries that refer to them."""

import gc
import pickle
import random
import tempfile

import pyarrow as pa
import pytest

from shardmill.errors import StorageError
from shardmill.format.chunk import ChunkBuilder
from shardmill.format.manifest import build_chunk_table
from shardmill.table import chunk_entries, chunk_spool
from shardmill.table.chunk_entries import iter_chunk_tables, list_chunk_entries, read_chunk_table
from shardmill.table.chunk_spool import ChunkSpool


def generate_chunks(rng, chunk_count):
    def generate_block():
        ids = [rng.randrange(10**9) for _ in range(rng.randint(1, 5))]
        return pa.record_batch({"id": ids, "text": [f"{row_id}" * text_length for row_id in ids]})

    records = []
    for _ in range(chunk_count):
        text_length = rng.choice([1, 100])  # Large rows have an outline.
        builder = ChunkBuilder(generate_block(), "none")
        for _ in range(rng.randrange(4)):
            builder.add_block(generate_block())
        records.append(builder.finish(f"source-{rng.randrange(3)}")[0])
    return build_chunk_table(records)


@pytest.mark.parametrize("max_memory_bytes", [1, 20_000, 2**30])
def test_any_selection_of_entries_reads_its_own_rows(monkeypatch, max_memory_bytes):
    monkeypatch.setattr(chunk_spool, "MAX_MEMORY_BYTES", max_memory_bytes)
    monkeypatch.setattr(chunk_entries, "_MAX_TABLE_BLOCKS", 10)
    rng = random.Random(max_memory_bytes)
    spool = ChunkSpool()
    rows, entries = [], []
    for _ in range(12):
        chunks = generate_chunks(rng, rng.randrange(6))
        rows += chunks.to_pylist()
        entries += rng.choice([spool.add_chunks, list_chunk_entries])(chunks)
        indices = sorted(rng.choices(range(len(rows)), k=len(rows)), key=lambda index: index // 4)
        selected = [entries[index] for index in indices]
        assert read_chunk_table(selected).to_pylist() == [rows[index] for index in indices]
    assert read_chunk_table(entries).to_pylist() == rows
    assert max(map(len, iter_chunk_tables(entries))) <= 10
    assert {entry.has_outline for entry in entries} == {False, True}
    for entry, row in zip(entries, rows, strict=True):
        summary = entry.id, entry.source, entry.columns, entry.row_count, entry.size
        assert summary == (row["id"], row["source"], row["columns"], row["rows"], row["size"])
        assert entry.has_outline == (row["outline_schema"] is not None)
        assert entry.block_count == len(row["blocks"])
        assert entry.nbytes == sum(block["weight"] for block in row["blocks"])


@pytest.mark.parametrize("is_spooled", [False, True])
def test_a_pickled_entry_holds_no_other_row(is_spooled):
    chunks = generate_chunks(random.Random(0), 20)
    entries = ChunkSpool().add_chunks(chunks) if is_spooled else list_chunk_entries(chunks)
    data = pickle.dumps(entries[7])
    assert [entry for entry in entries if entry.id.encode() in data] == [entries[7]]
    assert pickle.loads(data).read_row() == chunks.drop_columns("statistics").to_pylist()[7]


def test_spooled_entries_retain_no_arrow_memory():
    gc.collect()
    initial_nbytes = pa.total_allocated_bytes()
    chunks = generate_chunks(random.Random(0), 100)
    table_nbytes = chunks.nbytes
    entries = ChunkSpool().add_chunks(chunks)
    del chunks
    assert len(entries) == 100
    assert pa.total_allocated_bytes() - initial_nbytes < table_nbytes / 20  # Arrow caches a few scalars.


def test_an_unwritable_temporary_directory_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(chunk_spool, "MAX_MEMORY_BYTES", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(StorageError, match="TMPDIR"):
        ChunkSpool().add_chunks(generate_chunks(random.Random(0), 1))
