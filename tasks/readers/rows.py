"""The options of a reader, and the batches that pass from it through validation to the chunk writer."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import msgspec
import pyarrow as pa

from shardmill.format.values import to_rows
from shardmill.table.rejects import Reject


@dataclass(frozen=True)
class ReadOptions:
    """What the settings and the later stages require of a reader.

    Attributes:
        key_split: The dot of a tar member's base name that ends its key. With None it is the first, and
            names that suggest otherwise raise an error.
        json_names: The columns and dotted fields to keep as JSON, whatever the types of their values.
        as_values: Whether a reader that parses Python values should return them, and build no columns.
        required_columns: The only columns that are used, if that is known. A reader may omit the others.
        reader: The function that the `reader` setting names.
        defer_parsing: Whether, under `as_values`, a reader may set `Rows.parse_deferred` once it has yielded
            a row.
        thread_count: The number of threads on which a reader may parse. The rows do not depend on it.
    """

    key_split: Literal["first", "last"] | None = None
    json_names: frozenset[str] = frozenset()
    as_values: bool = False
    required_columns: frozenset[str] = frozenset()
    reader: Callable[[Any], Any] | None = None
    defer_parsing: bool = False
    thread_count: int = 1


@dataclass(frozen=True)
class Rows:
    """A few MiB of consecutive rows of one shard. The next `Rows` may have another schema.

    Attributes:
        batch: The rows that could be parsed.
        positions: The line, sample or row number of each row of `batch`, from 1.
        get_raw_record: Returns the source bytes for a position, which are kept if validation rejects the row.
        read_count: The number of records read. It is counted independently of `batch` and `rejects`, so that
            a lost row is detected.
        rejects: The records that could not be parsed.
        values: The rows as Python values, under `ReadOptions.as_values`. `batch` then has no columns.
        skipped_members: The names of the tar members that belong to no sample.
        parse_deferred: If set, this object is an empty placeholder for the rows that the function returns.
            It is picklable, so that the process that uses the Python values can also create them.
    """

    batch: pa.RecordBatch
    positions: Sequence[int]
    get_raw_record: Callable[[int], bytes]
    read_count: int
    rejects: Sequence[Reject] = ()
    values: list[dict[str, Any]] | None = None
    skipped_members: Sequence[str] = ()
    parse_deferred: Callable[[], Rows] | None = None

    def to_dicts(self, start: int, stop: int) -> list[dict[str, Any]]:
        """Convert a slice to Python values.

        Args:
            start: The index of the first row.
            stop: The index after the last row.

        Returns:
            A dict for each row.
        """
        return to_rows(self.batch[start:stop]) if self.values is None else self.values[start:stop]


def wrap_batch(batch: pa.RecordBatch, first_position: int) -> Rows:
    """Wrap a batch that has no rejects.

    Args:
        batch: Consecutive rows of a shard.
        first_position: The position of its first row in the shard, from 1.

    Returns:
        Rows whose raw records are their JSON encoding.
    """

    def get_raw_record(position: int) -> bytes:
        return encode_row_json(to_rows(batch.slice(position - first_position, 1))[0])

    positions = range(first_position, first_position + batch.num_rows)
    return Rows(batch, positions, get_raw_record, batch.num_rows)


def create_empty_rows(options: ReadOptions) -> Rows:
    """Create a `Rows` of length 0.

    Args:
        options: The reader's options.

    Returns:
        Rows that have no records and no columns.
    """
    return Rows(make_columnless_batch(0), (), bytes, read_count=0, values=[] if options.as_values else None)


def encode_row_json(row: dict[str, Any]) -> bytes:
    """Encode the raw record of a row that has no byte range in its shard.

    Args:
        row: The row.

    Returns:
        Readable JSON, with a string for each value that JSON cannot represent.
    """
    return json.dumps(row, ensure_ascii=False, default=partial(msgspec.to_builtins, enc_hook=str)).encode()


def make_columnless_batch(row_count: int) -> pa.RecordBatch:
    """Create a batch without columns.

    Args:
        row_count: Its length.

    Returns:
        The batch.
    """
    return pa.record_batch({"": pa.nulls(row_count)}).select([])
