"""The first rows of a dataset, or of a raw shard as ingestion would read it."""

from collections.abc import Iterator
from contextlib import closing
from typing import Literal

import pyarrow as pa

from shardmill.discover.formats import FormatName, detect_format, get_format
from shardmill.discover.shard import Shard
from shardmill.discover.sources import discover_shards
from shardmill.errors import BadShardError, UsageError
from shardmill.format.version import Version
from shardmill.storage.listing import find_file
from shardmill.storage.urls import is_http, redact_url
from shardmill.table.rejects import Reject
lazy from shardmill.tasks.readers.reading import read_shard
lazy from shardmill.tasks.readers.rows import ReadOptions
lazy from shardmill.tasks.readers.shard_bytes import ShardBytes

LabeledRow = tuple[str, pa.RecordBatch | Reject]
"""A row's position, such as "line 3", and either a batch of that one row or the reason to reject it."""


def iter_rows(
    url: str, version: str | None, key_split: Literal["first", "last"] | None, format: FormatName | None
) -> Iterator[LabeledRow]:
    """Open a dataset or a raw shard, and read its rows lazily.

    Args:
        url: The dataset or shard.
        version: The dataset's version or tag, or None for the newest.
        key_split: Which dot of a tar member's name ends its key, or None for the default.
        format: The shard's format, or None to detect it from the name.

    Returns:
        The rows in stored order. The iterator raises `BadShardError` if a shard is unreadable.

    Raises:
        UsageError: If `version` is set for a shard, or if `url` is a single media file.
    """
    if not _is_shard(url, format):
        return _iter_dataset_rows(Version.open(url, version))
    if version is not None:
        raise UsageError(f"--version {version} applies only to a dataset, but {redact_url(url)} is a shard.")
    shards = list(discover_shards([url], format=format).shards.values())
    if not shards:
        raise UsageError(
            f"{redact_url(url)} is a loose file, not a shard. Ingest its directory, and pass the dataset."
        )
    return _iter_shard_rows(shards[0], key_split)


def _is_shard(url: str, format: FormatName | None) -> bool:
    if is_http(url):  # HTTP has no directories, so only the name or `format` can identify a shard.
        return bool(detect_format(url) or format)
    file = find_file(url)
    return file is not None and not file.is_directory


def _iter_dataset_rows(version: Version) -> Iterator[LabeledRow]:
    first_row = 0
    for block_index in range(len(version.index.block_row_counts)):
        for batch in version.read_blocks([block_index]):
            for row_index in range(batch.num_rows):
                yield f"row {first_row + row_index:,}", batch.slice(row_index, 1)
            first_row += batch.num_rows


def _iter_shard_rows(shard: Shard, key_split: Literal["first", "last"] | None) -> Iterator[LabeledRow]:
    unit = get_format(shard.format).position_unit
    try:
        with closing(read_shard(ShardBytes(shard), ReadOptions(key_split))) as reader:
            for rows in reader:
                row_indices = {int(position): row_index for row_index, position in enumerate(rows.positions)}
                rejects = {reject.position: reject for reject in rows.rejects}
                for position in sorted(row_indices.keys() | rejects.keys()):
                    label = f"{unit} {position:,}"
                    if position in rejects:
                        yield label, rejects[position]
                    else:
                        yield label, rows.batch.slice(row_indices[position], 1)
    except BadShardError as error:
        raise BadShardError(f"Cannot read {shard.url}: {error}") from None
