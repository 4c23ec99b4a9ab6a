"""Select the shards among the matched files, and determine their formats."""

import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

from shardmill.discover import side_files
from shardmill.discover.discovery import Discovery
from shardmill.discover.formats import FormatName, detect_format, get_file_name, is_opt_in_format
from shardmill.discover.matches import Match, may_be_directory
from shardmill.discover.shard import Shard
from shardmill.errors import AmbiguousSourceError, StorageError
from shardmill.storage.file import File
from shardmill.storage.urls import is_http
from shardmill.threads import map_concurrently

_PROBED_FILE_COUNT = 8
"""How many files of one extension are checked for the signature of the requested format."""


class Candidate(NamedTuple):
    """A file that may be a shard.

    Attributes:
        file: The file.
        is_requested: Whether a source names the file itself, or ends in its extension.
    """

    file: File
    is_requested: bool


def find_candidates(matches: Sequence[Match], discovery: Discovery) -> dict[str, Candidate]:
    """Collect the matched files that may be shards.

    Args:
        matches: The matches of all sources.
        discovery: Receives the URLs of the excluded files.

    Returns:
        The candidates by URL.

    Raises:
        AmbiguousSourceError: If an HTTP URL is listed with two different credentials.
        StorageError: If a dangling link may have pointed to a directory.
    """
    candidates: dict[str, Candidate] = {}
    for match in matches:
        for parts, file in match.files:
            if file.is_directory or side_files.is_hidden(parts) or side_files.is_never_data(file.url):
                continue
            if discovery.is_excluded(file.url, parts):
                discovery.excluded.add(file.url)
                continue
            if file.is_dangling and may_be_directory(file):
                raise StorageError(
                    f"{file.url} is a link to a directory or file that does not exist, so shards may be "
                    "missing. Restore its target, or delete the link."
                )
            is_requested = match.is_file or match.member.endswith(_get_extension(file.url))
            previous = candidates.get(file.url)
            if previous:
                if is_http(file.url) and previous.file.access_url != file.access_url:
                    raise AmbiguousSourceError(
                        f"{file.url} is named twice, with different signatures or logins. Name it once."
                    )
                is_requested |= previous.is_requested
            candidates[file.url] = Candidate(file, is_requested)
    discovery.excluded -= candidates.keys()
    return candidates


def select_shards(
    candidates: Mapping[str, Candidate],
    requested_format: FormatName | None,
    recorded_formats: Mapping[str, FormatName | None],
) -> dict[str, Shard]:
    """Turn each candidate that has a format into a shard.

    Args:
        candidates: The result of `find_candidates`.
        requested_format: The format of the files whose names imply none. "reader" applies to all files.
        recorded_formats: The formats under which files were ingested before, by URL.

    Returns:
        The shards by URL.
    """
    if requested_format == "reader":
        return {
            url: Shard(candidate.file, requested_format)
            for url, candidate in candidates.items()
            if not (is_opt_in_format(detect_format(url)) and side_files.is_auxiliary_file(url))
        }
    format_by_url = {url: detect_format(url) or recorded_formats.get(url) for url in candidates}
    likely_files, other_files_by_extension = _group_unidentified_files(candidates, format_by_url)
    if requested_format:
        files = likely_files + _select_by_extension(other_files_by_extension, format_by_url, requested_format)
        format_by_url |= {file.url: requested_format for file in files}
    else:  # Hive, Trino and Athena write Parquet files without an extension.
        is_parquet = map_concurrently(partial(side_files.has_format_signature, "parquet"), likely_files)
        format_by_url |= {file.url: "parquet" for file in compress(likely_files, is_parquet)}
    return {
        url: Shard(candidates[url].file, format_name)
        for url, format_name in format_by_url.items()
        if format_name
    }


def _group_unidentified_files(
    candidates: Mapping[str, Candidate], format_by_url: Mapping[str, FormatName | None]
) -> tuple[list[File], dict[str, list[File]]]:
    """Return the files without a format that are requested or have no extension, and then the others."""
    likely_files = []
    other_files_by_extension = defaultdict(list)
    for url, (file, is_requested) in candidates.items():
        if format_by_url[url]:
            continue
        if is_requested or side_files.has_no_extension(url):
            likely_files.append(file)
        else:
            other_files_by_extension[_get_extension(url)].append(file)
    return likely_files, other_files_by_extension


def _select_by_extension(
    files_by_extension: Mapping[str, list[File]],
    format_by_url: Mapping[str, FormatName | None],
    format_name: FormatName,
) -> list[File]:
    """Select all files of each extension under which some file has the format.

    So a logo is ignored, but a corrupt file among valid ones is read, and rejected.
    """
    known_extensions = {_get_extension(url) for url, name in format_by_url.items() if name == format_name}
    has_signature = partial(side_files.has_format_signature, format_name)
    selected_files = []
    for extension, files in files_by_extension.items():
        if extension in known_extensions or any(map(has_signature, files[:_PROBED_FILE_COUNT])):
            selected_files += files
    return selected_files


def _get_extension(url: str) -> str:
    return posixpath.splitext(get_file_name(url))[1]
