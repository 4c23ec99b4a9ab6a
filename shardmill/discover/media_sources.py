"""Decide whether the sources are media files, or shards with incidental media such as a logo."""

import logging
import posixpath
from collections.abc import Container, Mapping
from dataclasses import replace

from shardmill.discover import side_files
from shardmill.discover.candidates import Candidate, find_candidates, select_shards
from shardmill.discover.discovery import Discovery
from shardmill.discover.file_batches import create_file_batches
from shardmill.discover.formats import FormatName, get_file_name, is_opt_in_format
from shardmill.discover.matches import Match, record_source, validate_utf8_urls
from shardmill.discover.media_files.grouping import (
    KeySplit,
    MediaDirectory,
    group_files,
    validate_splits,
)
from shardmill.discover.media_files.metadata_tables import METADATA_TABLE_NAMES, is_metadata_table
from shardmill.discover.patterns import get_partition_base
from shardmill.discover.splits import is_split_name
from shardmill.discover.task_mapper import TaskMapper
from shardmill.errors import NotFoundError, StorageError
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.listing import PathParts, find_file
from shardmill.storage.urls import get_origin, is_local, join_url, normalize_url, redact_url, split_query

_logger = logging.getLogger("shardmill")


def discover_media_files(
    matches: list[Match],
    discovery: Discovery,
    file_format: FormatName | None,
    recorded_formats: Mapping[str, FormatName | None],
    recorded_samples: Container[str],
    key_split: KeySplit,
    mapper: TaskMapper,
) -> bool:
    """Record the sources in `discovery` as media files, if that is what they are.

    Media is incidental if the sources or the dataset contain shards, unless one of its files is recorded.

    Args:
        matches: The listing of each source.
        discovery: Receives the directories, and the ignored and excluded files.
        file_format: `"media"` if the user has set it, or None to decide from the files.
        recorded_formats: The format of each shard that the dataset records, by URL.
        recorded_samples: The URLs of the samples that it records.
        key_split: The `key_split` setting.
        mapper: Groups the files.

    Returns:
        Whether the sources are media files. If not, `discovery` is unchanged.

    Raises:
        NotFoundError: If they are, but a required source contains none.
        AmbiguousSourceError: If a source contains several splits.
    """
    if not file_format and not any(map(_has_media_file, matches)):
        return False
    listings = (
        (get_partition_base(match.source, match.pattern, match.is_file), match.batches) for match in matches
    )
    directories, excluded_urls = group_files(listings, discovery.is_excluded, key_split, mapper)
    other_files: list[tuple[PathParts, File]] = [
        ((), file) for directory in directories for file in directory.other_files
    ]
    other_batches = list(create_file_batches(other_files))
    other_match = replace(matches[0], is_file=False, member="", batches=other_batches)
    candidates = find_candidates([other_match], Discovery())
    if not file_format:
        is_shard_dataset = bool(recorded_formats) and "media" not in recorded_formats.values()
        if is_shard_dataset or not any(directory.sample_count for directory in directories):
            return False
        may_be_incidental = bool(candidates) and not _has_recorded_sample(directories, recorded_samples)
        if may_be_incidental and _has_shards(candidates, recorded_formats):
            return False

    for match in matches:
        if record_source(match, discovery) and not match.is_file and not _has_media_file(match):
            raise NotFoundError(f"{redact_url(match.member)} matches no image, audio or video file.")
    discovery.media_directories = directories + _find_parent_tables(matches, directories, discovery)
    discovery.excluded = excluded_urls
    discovery.ignored = {file.url for _, file in other_files}
    validate_utf8_urls(
        url
        for match in matches
        for batch in match.batches
        for url in batch.non_utf8_urls
        if url not in discovery.ignored and url not in excluded_urls
    )
    validate_splits(directories)
    return True


def _has_media_file(match: Match) -> bool:
    return any(batch.media_file_count for batch in match.batches)


def _has_shards(
    candidates: Mapping[str, Candidate], recorded_formats: Mapping[str, FormatName | None]
) -> bool:
    shards = select_shards(candidates, None, recorded_formats)
    shards = {url: shard for url, shard in shards.items() if not is_opt_in_format(shard.format)}
    return bool(shards.keys() - side_files.find_description_files(shards.values()))


def _has_recorded_sample(directories: list[MediaDirectory], recorded_samples: Container[str]) -> bool:
    if not recorded_samples:
        return False
    return any(file.url in recorded_samples for directory in directories for file in directory.iter_files())


def _find_parent_tables(
    matches: list[Match], directories: list[MediaDirectory], discovery: Discovery
) -> list[MediaDirectory]:
    """Return the metadata tables above each source that is a split directory and contains no table."""
    table_urls = {file.url for directory in directories for file in directory.metadata_tables}
    table_directory_urls = {directory.url for directory in directories if directory.metadata_tables}
    parents = []
    for match in matches:
        source_url = normalize_url(match.pattern.base).rstrip("/")
        is_directory = not match.is_file and not match.pattern.parts
        if not is_directory or not is_split_name(posixpath.basename(source_url)):
            continue
        batches = [batch for batch in match.batches if batch.directory_url in table_directory_urls]
        if any(file.url in table_urls for batch in batches for _, file in batch.files):
            continue
        access_url = source_url if is_local(source_url) else match.pattern.base
        _, first_file = next(iter(match.batches[0].files))
        tables = [
            file
            for file in _list_parent_tables(access_url, first_file.options)
            if not discovery.is_excluded(file.url, (get_file_name(file.url),)) and is_metadata_table(file)
        ]
        parents.append(MediaDirectory(source_url, source_url, metadata_tables=tables))
    return parents


def _list_parent_tables(access_url: str, options: StorageOptions | None) -> list[File]:
    """Return the tables in the parent directory, and in its parent if it is Hugging Face's `data`."""
    path, query = split_query(access_url)
    parent_paths = [posixpath.dirname(path.rstrip("/"))]
    if posixpath.basename(parent_paths[0]) == "data":
        parent_paths.append(posixpath.dirname(parent_paths[0]))
    if not is_local(path):
        parent_paths = [parent for parent in parent_paths if len(parent) >= len(get_origin(path))]
    parent_urls = [f"{parent}?{query}" if query else parent for parent in parent_paths]
    try:
        files = [
            find_file(join_url(url, name), options) for url in parent_urls for name in METADATA_TABLE_NAMES
        ]
    except StorageError as error:  # The credentials may cover only the source.
        _logger.warning("Metadata tables above %s are ignored. %s", redact_url(access_url), error)
        return []
    return [file for file in files if file and not file.is_directory]
