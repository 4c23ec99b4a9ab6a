"""Detect the sources that are tables: directories whose log or index lists the live shards."""

from collections.abc import Sequence
from functools import partial

from shardmill.discover.formats import TABLE_FORMATS, detect_format
from shardmill.errors import StorageError
from shardmill.storage.file import StorageOptions
from shardmill.storage.store import Store
from shardmill.storage.urls import is_http
from shardmill.tasks.readers.base import Table, TableReader
from shardmill.tasks.readers.reading import load_reader
from shardmill.threads import map_concurrently

_MAX_CANDIDATE_COUNT = 1000
"""A longer list of sources is a shell's expansion of file names, and probing each would be slow."""


def open_tables(sources: Sequence[str], options: StorageOptions | None) -> dict[str, Table]:
    """Open each source that has the marker of a table format.

    Args:
        sources: Paths, URLs and patterns.
        options: The storage options of the sources.

    Returns:
        The tables by source, in the order of `sources`.
    """
    candidates = [source for source in dict.fromkeys(sources) if _may_be_table(source)]
    if len(candidates) > _MAX_CANDIDATE_COUNT:
        return {}
    tables = map_concurrently(partial(_open_table, options=options), candidates)
    return {source: table for source, table in zip(candidates, tables, strict=True) if table is not None}


def _may_be_table(source: str) -> bool:
    """An HTTP server is not probed, since it may respond to any path."""
    return not (is_http(source) or detect_format(source) or "*" in source or "{" in source)


def _open_table(source: str, options: StorageOptions | None) -> Table | None:
    for input_format in TABLE_FORMATS:
        assert input_format.table_marker
        if not _has_file(source, input_format.table_marker, options):
            continue
        reader = load_reader(input_format.name)
        assert isinstance(reader, TableReader)
        table = reader.open_table(source, options)
        if table is not None:
            return table
    return None


def _has_file(source: str, relative_path: str, options: StorageOptions | None) -> bool:
    try:
        return bool(Store(source, options).stat(relative_path))
    except StorageError:  # Listing the source raises a more specific error.
        return False
