"""Detect whether paths refer to a dataset or to Parquet files, and open the matching source."""

from collections.abc import Sequence

from shardmill.discover.formats import FormatName, detect_format, get_file_name
from shardmill.discover.sources import discover_shards
from shardmill.errors import NotFoundError, UsageError
from shardmill.format.version import Version
from shardmill.loaders.sources.block_source import BlockSource
from shardmill.loaders.sources.chunks import ChunkSource
from shardmill.loaders.sources.parquet import ParquetSource
from shardmill.phrases import format_list
from shardmill.storage.file import StorageOptions
from shardmill.storage.urls import is_http, normalize_url


def open_source(
    paths: Sequence[str],
    version: int | str | None,
    storage_options: StorageOptions | None,
    file_format: FormatName | None,
) -> BlockSource:
    """Open a single path as a dataset if it is one. Otherwise discover Parquet files, as ingestion does.

    Args:
        paths: Local paths, URLs or patterns.
        version: A number, a tag or `"latest"`. None is the newest.
        storage_options: For fsspec.
        file_format: The format of files whose names do not show it.

    Returns:
        A `ChunkSource` or a `ParquetSource`.

    Raises:
        NotFoundError: If `paths` match neither a dataset nor any file.
        UsageError: If a file is not Parquet, or `version` is set for Parquet files.
    """
    first_path = paths[0]
    dataset_error = None
    if len(paths) == 1 and not (is_http(first_path) and (detect_format(first_path) or file_format)):
        try:
            return ChunkSource(Version.open(first_path, version, storage_options))
        except NotFoundError as error:
            dataset_error = error
    try:
        discovered = discover_shards(paths, storage_options, format=file_format)
    except NotFoundError as error:
        is_pattern = detect_format(first_path) or any(character in first_path for character in "*{")
        if dataset_error is None or is_pattern:
            raise error from None
        raise dataset_error from None
    shards = list(discovered.shards.values())
    display_url = format_list(map(normalize_url, paths))
    ingest_hint = (
        f"Convert them to a dataset first: shardmill ingest '{normalize_url(first_path)}' --to DATASET"
    )
    if discovered.media_directories:
        raise UsageError(f"{display_url} contains media files. {ingest_hint}")
    raw_shards = [shard for shard in shards if shard.format != "parquet"]
    if raw_shards:
        message = f"{display_url} contains raw shards, such as {get_file_name(raw_shards[0].url)}. "
        if len(raw_shards) < len(shards):
            message += "To read only the Parquet files, use a pattern such as '**/*.parquet'. "
        raise UsageError(message + ingest_hint)
    if version not in (None, "latest"):
        raise UsageError(f"version is {version!r}, but {display_url} contains unversioned Parquet files.")
    return ParquetSource(display_url, shards)
