"""Read or hash one shard, with the reader that the registry names for its format.

Invalid content raises `BadShardError`. A failed request raises `StorageError`, which implies nothing about
the shard.
"""

import pkgutil
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

from shardmill.discover.formats import FormatName, get_format
from shardmill.discover.shard import Shard
from shardmill.format.partitions import Partitions, add_partition_columns
from shardmill.tasks.readers.base import FormatReader
from shardmill.tasks.readers.inference import build_batch
from shardmill.tasks.readers.rows import ReadOptions, Rows
from shardmill.tasks.readers.shard_bytes import ShardBytes


@cache
def load_reader(format_name: FormatName) -> FormatReader:
    """Import and instantiate the reader of a format, once in each process.

    Args:
        format_name: The name of an entry of the registry.

    Returns:
        The reader.

    Raises:
        DatasetError: If the registry has no such entry.
    """
    reader_class: type[FormatReader] = pkgutil.resolve_name(
        f"shardmill.tasks.readers.{get_format(format_name).reader}"
    )
    return reader_class()


def read_shard(shard_bytes: ShardBytes, options: ReadOptions) -> Generator[Rows]:
    """Stream the rows of a shard, with its Hive columns.

    Args:
        shard_bytes: The shard. After the last batch it is closed, and has its `content_hash`.
        options: The requirements of the later stages.

    Yields:
        Consecutive batches.

    Raises:
        BadShardError: If the content is invalid, or contradicts a Hive directory.
    """
    reader = load_reader(shard_bytes.shard.format)
    partitions = {} if reader.adds_partition_columns else shard_bytes.shard.partitions
    with closing(shard_bytes):
        for rows in reader.read_rows(shard_bytes, options):
            yield _add_partitions(rows, partitions) if partitions else rows


def compute_content_hash(shard: Shard) -> str:
    """Compute the hash that `read_shard` would, without parsing rows.

    Args:
        shard: A shard of any format.

    Returns:
        32 hexadecimal digits.

    Raises:
        BadShardError: If the hash depends on the shard's index, and that is invalid.
    """
    with closing(ShardBytes(shard)) as shard_bytes:
        load_reader(shard.format).hash_shard(shard_bytes)
        return shard_bytes.content_hash


def _add_partitions(rows: Rows, partitions: Partitions) -> Rows:
    if rows.parse_deferred:
        return replace(rows, parse_deferred=partial(_parse_with_partitions, rows.parse_deferred, partitions))
    if rows.values is None:
        return replace(rows, batch=add_partition_columns(rows.batch, partitions))
    stored_values = [{name: row[name] for name in partitions if name in row} for row in rows.values]
    add_partition_columns(build_batch(stored_values), partitions)  # Raises if a row contradicts a directory.
    values = [
        row | {name: value for name, value in partitions.items() if name not in row} for row in rows.values
    ]
    return replace(rows, values=values)


def _parse_with_partitions(parse_rows: Callable[[], Rows], partitions: Partitions) -> Rows:
    return _add_partitions(parse_rows(), partitions)
