"""The memory of a rewrite job."""

import pyarrow as pa

from shardmill.format.fetch import read_chunk
from shardmill.sizes import MiB
from shardmill.storage.store import Store
from shardmill.table.chunk_entries import list_chunk_entries
from shardmill.tasks.conversion import chunk_writer
from shardmill.tasks.rewrite import chunks
from shardmill.tasks.rewrite.chunks import ChunkSelection, RewriteJob, rewrite_chunks


def test_memory_does_not_grow_with_added_nulls(tmp_path, monkeypatch):
    def record_memory(writer, batch):
        allocated_nbytes.append(pa.total_allocated_bytes() - initial_nbytes)
        write_batch(writer, batch)

    store = Store(tmp_path)
    with chunk_writer.ChunkWriter(store, "source") as writer:
        writer.write(pa.record_batch({"id": range(10_000)}))
        [chunk] = list_chunk_entries(writer.finish())
    write_batch = chunk_writer.ChunkWriter.write
    monkeypatch.setattr(chunk_writer.ChunkWriter, "write", record_memory)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", MiB)
    allocated_nbytes = []
    initial_nbytes = pa.total_allocated_bytes()
    schema = pa.schema({"id": pa.int64(), "vector": pa.list_(pa.float32(), 1024)})
    output = rewrite_chunks(RewriteJob([ChunkSelection(chunk)], schema, "zstd"), store)
    assert max(allocated_nbytes) < 6 * MiB  # The output is 40 MiB.
    batches = [batch for row in output.to_pylist() for batch in read_chunk(store, row, ["id"])]
    assert pa.Table.from_batches(batches)["id"].to_pylist() == list(range(10_000))
