"""Any other format, through the function that the `reader` setting names. It yields the rows of one file."""

import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, override

import pyarrow as pa

from shardmill.errors import BadShardError, StorageError
from shardmill.phrases import format_count
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.base import FormatReader
from shardmill.tasks.readers.inference import build_batch
from shardmill.tasks.readers.rows import ReadOptions, Rows, encode_row_json, make_columnless_batch
from shardmill.tasks.readers.shard_bytes import ShardBytes
from shardmill.tasks.readers.user_errors import describe_error
from shardmill.tasks.readers.user_values import copy_row


class SourceFile(io.BufferedReader):
    """The argument of a user's reader: an open local binary file, which is also path-like.

    Args:
        path: The local path of the shard.
        shard_bytes: The shard, which records the files that `beside` reads.

    Attributes:
        url: The URL of the shard. The file is a temporary copy if the shard is remote.
    """

    def __init__(self, path: str, shard_bytes: ShardBytes) -> None:
        super().__init__(io.FileIO(path))
        self.url = shard_bytes.shard.url
        self._shard_bytes = shard_bytes

    def __fspath__(self) -> str:
        return str(self.name)

    def resolve(self) -> Path:
        """Return the absolute local path. `np.memmap` calls this on every path-like argument."""
        return Path(self).resolve()

    def beside(self, name: str) -> bytes:
        """Read another file, such as a clip that a row names. If it changes, the shard is converted again.

        Args:
            name: Its path, relative to the directory of `url`.

        Returns:
            Its content.

        Raises:
            FileNotFoundError: If it does not exist.
            ValueError: If `name` leads outside the directory.
        """
        return self._shard_bytes.read_dependency(name)


class CustomReader(FormatReader):
    """Runs `ReadOptions.reader` on each shard."""

    @override
    def read_rows(self, shard_bytes: ShardBytes, options: ReadOptions) -> Iterator[Rows]:
        assert options.reader
        position = 1
        schema = pa.schema([])
        with shard_bytes.open_local_path(decompressed=False) as path, SourceFile(path, shard_bytes) as file:
            for values in _group_rows(_run_reader(options.reader, file)):
                rows = _wrap_values(values, position)
                if options.as_values:
                    yield replace(rows, values=list(map(dict, values)))
                else:
                    batch = build_batch(values, schema, options.json_names)
                    schema = batch.schema
                    yield replace(rows, batch=batch)
                position += len(values)


def _wrap_values(values: list[dict[str, Any]], first_position: int) -> Rows:
    """Return `Rows` with the positions and raw records of `values`, and no columns."""

    def get_raw_record(position: int) -> bytes:
        return encode_row_json(values[position - first_position])

    positions = range(first_position, first_position + len(values))
    return Rows(make_columnless_batch(len(values)), positions, get_raw_record, len(values))


def _run_reader(reader: Callable[[SourceFile], Any], file: SourceFile) -> Iterator[dict[str, Any]]:
    """Yield a copy of each row, and convert the reader's errors to `BadShardError`."""
    row_count = 0
    try:
        for row in reader(file):
            if not isinstance(row, Mapping):
                raise BadShardError(f"the reader yielded a {type(row).__name__}. Yield a dict for each row.")
            row_count += 1
            yield copy_row(row)
    except BadShardError, MemoryError, StorageError:
        raise
    except (Exception, SystemExit) as error:
        raise BadShardError(
            f"after {format_count(row_count, 'row')}, the reader raised {describe_error(error)}"
        ) from None


def _group_rows(rows: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    group = []
    nbytes = 0
    for row in rows:
        group.append(row)
        nbytes += _estimate_nbytes(row)
        if nbytes >= limits.BATCH_BYTES:
            yield group
            group = []
            nbytes = 0
    if group:
        yield group


def _estimate_nbytes(value: Any) -> int:
    """Estimate the size of `value`. All items of a list are assumed to have the size of the first."""
    if isinstance(value, dict):
        return 32 + sum(map(_estimate_nbytes, value.values()))
    if isinstance(value, list | tuple):
        return len(value) * _estimate_nbytes(value[0]) if value else 8
    return len(value) if isinstance(value, bytes | str) else getattr(value, "nbytes", 8)
