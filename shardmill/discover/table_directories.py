"""Reject the Parquet files of a table that are listed without its log. They also hold deleted rows."""

import os
import re
from collections.abc import Collection, Iterable
from itertools import compress
from typing import NamedTuple

from shardmill.discover.formats import TABLE_FORMATS
from shardmill.errors import AmbiguousSourceError, StorageError
from shardmill.storage.file import StorageOptions
from shardmill.storage.listing import resolve_links, walk_directory
from shardmill.storage.urls import get_origin, is_http, is_local, redact_url
from shardmill.threads import map_concurrently


class _TableLayout(NamedTuple):
    """A table format. Its log directory contains a file whose name matches `log_file_pattern`."""

    name: str
    advice: str
    log_file_pattern: str = r"(?s).*"


_INGEST_ADVICE = "Use exactly that directory as a source of `shardmill ingest`, which reads its log."
_EXPORT_ADVICE = "Read its live rows with {}, write them to a new directory as Parquet, and use that instead."
_UNSUPPORTED_LAYOUTS = {
    ".hoodie": _TableLayout("Hudi", _EXPORT_ADVICE.format('Spark\'s read.format("hudi")')),
    "metadata": _TableLayout(
        "Iceberg",
        _EXPORT_ADVICE.format("PyIceberg's table.scan()"),
        r"(v\d+|\d{5,}-[0-9a-f-]+)(\.gz)?\.metadata\.json(\.gz)?|snap-\d+-.*\.avro",
    ),
}
_LAYOUT_BY_LOG_DIRECTORY = _UNSUPPORTED_LAYOUTS | {
    input_format.table_marker: _TableLayout(input_format.parquet_table_name, _INGEST_ADVICE)
    for input_format in TABLE_FORMATS
    if input_format.table_marker and input_format.parquet_table_name
}


def validate_no_table_directories(
    parquet_urls: Collection[str],
    listed_urls: Iterable[str],
    base_urls: Iterable[str],
    options: StorageOptions | None,
) -> None:
    """Check that no ancestor of a Parquet file, or of the target of its link, has a table's log.

    Args:
        parquet_urls: The access URLs of the Parquet shards.
        listed_urls: Those of all entries that were listed below `base_urls`. They show which directories
            there have a log. Any other ancestor costs a request.
        base_urls: Those of the base directories of the sources.
        options: The storage options.

    Raises:
        AmbiguousSourceError: If one has.
    """
    parquet_urls = [url for url in parquet_urls if not is_http(url)]
    if not parquet_urls:
        return
    ancestors = _list_ancestors(parquet_urls)
    possible_links = {url if os.path.islink(url) else url.rpartition("/")[0] or "/" for url in parquet_urls}
    target_ancestors = (
        _list_ancestors(f"{resolve_links(url, options)}/" for url in possible_links) - ancestors
    )
    unlisted_directories = target_ancestors | _list_ancestors(f"{url}/" for url in base_urls)
    listed_paths = _list_ancestors(f"{url}/" for url in listed_urls)
    candidates = sorted(
        (directory, log_name)
        for directory in ancestors | target_ancestors
        for log_name in _LAYOUT_BY_LOG_DIRECTORY
        if directory in unlisted_directories or f"{directory}/{log_name}" in listed_paths
    )

    def is_table(candidate: tuple[str, str]) -> bool:
        directory, log_name = candidate
        log_url = f"{directory}/{log_name}"
        pattern = _LAYOUT_BY_LOG_DIRECTORY[log_name].log_file_pattern
        try:
            entries = walk_directory(log_url, options, should_enter=lambda parts: False)
            return any(re.fullmatch(pattern, parts[-1]) for parts, _ in entries)
        except StorageError:
            if log_url in listed_paths:
                raise
            return False  # The credentials may cover only the source.

    for directory, log_name in compress(candidates, map_concurrently(is_table, candidates)):
        layout = _LAYOUT_BY_LOG_DIRECTORY[log_name]
        raise AmbiguousSourceError(
            f"{redact_url(directory)} is a table in the {layout.name} format, whose files also hold deleted "
            f"and replaced rows. {layout.advice}"
        )


def _list_ancestors(access_urls: Iterable[str]) -> set[str]:
    """Return all ancestor directories, up to the bucket or to the child of the local root."""
    ancestors: set[str] = set()
    for url in access_urls:
        min_length = 1 if is_local(url) else len(get_origin(url))
        directory = url.rpartition("/")[0]
        while len(directory) >= min_length and directory not in ancestors:
            ancestors.add(directory)
            directory = directory.rpartition("/")[0]
    return ancestors
