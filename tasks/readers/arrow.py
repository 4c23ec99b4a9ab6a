"""Arrow IPC, as a file (Feather) or as a stream, which is what `datasets.Dataset.save_to_disk` writes."""

from collections.abc import Iterator
from typing import override

import pyarrow as pa

from shardmill.errors import BadShardError
from shardmill.format.content_sniffing import SNIFF_BYTES, create_wrong_format_error
from shardmill.format.parquet.canonical_types import canonicalize_batch
from shardmill.format.parquet.file import BATCH_BYTES
from shardmill.format.parquet.footer import convert_arrow_errors, validate_schema
from shardmill.tasks.readers.base import FormatReader
from shardmill.tasks.readers.rows import ReadOptions, Rows, wrap_batch
from shardmill.tasks.readers.shard_bytes import ShardBytes

_FILE_MAGIC = b"ARROW1"
_CONTINUATION_MARKER = b"\xff" * 4
_END_OF_STREAM = _CONTINUATION_MARKER + bytes(4)


class ArrowReader(FormatReader):
    """Reads Arrow IPC files and streams."""

    @override
    def read_rows(self, shard_bytes: ShardBytes, options: ReadOptions) -> Iterator[Rows]:
        position = 1
        with (
            shard_bytes.open_local_path(decompressed=True) as path,
            convert_arrow_errors("Arrow"),
            pa.OSFile(path) as file,
        ):
            for stored_batch in _read_batches(file):
                stored_batch.validate(full=True)
                for batch in _split_batch(stored_batch):
                    yield wrap_batch(batch, position)
                    position += batch.num_rows


def _split_batch(stored_batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Yield canonical batches of about `BATCH_BYTES`."""
    rows_per_batch = max(1, stored_batch.num_rows * BATCH_BYTES // max(1, stored_batch.nbytes))
    for start in range(0, stored_batch.num_rows, rows_per_batch):
        batch = canonicalize_batch(stored_batch[start : start + rows_per_batch])
        if rows_per_batch < stored_batch.num_rows:  # A slice would keep all of `stored_batch` in memory.
            batch = pa.concat_batches([batch])
        yield batch


def _read_batches(file: pa.NativeFile) -> Iterator[pa.RecordBatch]:
    head = file.read_at(SNIFF_BYTES, 0)
    if not head.startswith((_FILE_MAGIC, _CONTINUATION_MARKER)):
        raise create_wrong_format_error("an Arrow file", head)
    is_file_format = head.startswith(_FILE_MAGIC)
    size = file.size()
    tail = file.read_at(len(_END_OF_STREAM), max(0, size - len(_END_OF_STREAM)))
    if not tail.endswith(_FILE_MAGIC if is_file_format else _END_OF_STREAM):
        raise BadShardError("it is truncated: it has no end marker. Download or write it again.")
    file.seek(0)
    if is_file_format:
        file_reader = pa.ipc.open_file(file)
        validate_schema(file_reader.schema)
        yield from map(file_reader.get_batch, range(file_reader.num_record_batches))
        return
    while file.tell() < size:  # The file may be a concatenation of streams.
        stream_reader = pa.ipc.open_stream(file)
        validate_schema(stream_reader.schema)
        yield from stream_reader
