"""Join a metadata table to media files, in the layout of Hugging Face's ImageFolder and AudioFolder.

`file_name` is the path of a row's sample. `mask_file_name` is the path of a file whose content becomes the
column `mask`, and `mask_file_names` is a list of such paths.
"""

import json
import pickle
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from shardmill.discover.dependencies import resolve_access_url
from shardmill.discover.media_files.file_sets import FileReference, MetadataRow, ValuePath
from shardmill.discover.media_files.metadata_tables import MetadataTables, create_table_error, is_path_column
from shardmill.errors import AmbiguousSourceError
from shardmill.phrases import format_list
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.listing import find_file
from shardmill.threads import map_concurrently

_FILE_NAME = "file_name"
_DEFAULT_COLUMNS = {"file_name": "file", "file_names": "files"}


def read_metadata(tables: MetadataTables, file: File, *, is_optional: bool = False) -> dict[str, MetadataRow]:
    """Read one metadata table.

    Args:
        tables: The reader.
        file: One of the files of `tables`.
        is_optional: Whether a table whose first row has no path is ignored.

    Returns:
        The rows by the URL of their sample, which is `file_name` or else the first referenced path.

    Raises:
        ShardmillError: If a row is malformed or has no path, or if two rows describe one sample.
    """
    directory_url = file.url.rpartition("/")[0]
    rows: dict[str, MetadataRow] = {}
    for location, raw_row in tables.read_rows(file):
        row = raw_row if isinstance(raw_row, dict) else {}
        column_names = list(row)
        file_name = row.pop(_find_file_name_key(row), None)
        try:
            paths = list(_extract_paths(row, ()))
        except ValueError as error:
            raise create_table_error(file, location, str(error)) from None
        has_file_name = isinstance(file_name, str)
        if not has_file_name and not paths:
            if is_optional and not rows:
                break
            raise create_table_error(file, location, _describe_missing_path(column_names))
        relative_path = _normalize_path(file_name) if has_file_name else paths[0][1]
        sample_url = f"{directory_url}/{relative_path}"
        if sample_url in rows:
            raise AmbiguousSourceError(
                f"{file.url}, {location}: {relative_path!r} has a row already, but each file is one sample. "
                "Merge the rows into one, with lists as values."
            )
        rows[sample_url] = MetadataRow(
            table_url=file.url,
            json_values=json.dumps(row, default=_encode_for_digest),
            pickled_values=pickle.dumps(row) if file.url.endswith(".parquet") else b"",
            references=[
                FileReference(value_path, f"{directory_url}/{path}", resolve_access_url(file, path))
                for value_path, path in paths
            ],
            has_file_name=has_file_name,
            has_label="label" in row or "cls" in row,
        )
    return rows


def resolve_references(
    rows: Iterable[MetadataRow], listed_files: Mapping[str, File], options: StorageOptions | None
) -> None:
    """Set the size, change token and modification time of each reference whose file exists.

    Args:
        rows: The rows whose references are updated in place.
        listed_files: The known files by URL. Each other file costs one request.
        options: The options for those requests.
    """
    references = [reference for row in rows for reference in row.references]
    access_urls = {
        reference.url: reference.access_url for reference in references if reference.url not in listed_files
    }
    files = map_concurrently(lambda access_url: find_file(access_url, options), access_urls.values())
    unlisted_files = dict(zip(access_urls, files, strict=True))
    for reference in references:
        file = listed_files.get(reference.url) or unlisted_files[reference.url]
        if file and not file.is_directory and not file.is_dangling:
            reference.size = file.size or 0
            reference.change_token = file.change_token
            reference.modified = file.modified_time


def _find_file_name_key(row: Mapping[str, Any]) -> str:
    """Return the key of `row` that is `file_name` in any letter case."""
    if _FILE_NAME in row:
        return _FILE_NAME
    return next((key for key in row if key.lower() == _FILE_NAME), _FILE_NAME)


def _extract_paths(value: Any, value_path: ValuePath) -> Iterator[tuple[ValuePath, str]]:
    """Rename the path columns in `value` in place, at any depth, and yield each path with its location."""
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        for index, item in enumerate(value):
            yield from _extract_paths(item, (*value_path, index))
    if not isinstance(value, dict):
        return
    for key, item in list(value.items()):
        if not is_path_column(key):
            if isinstance(item, dict | list):
                yield from _extract_paths(item, (*value_path, key))
            continue
        column_name = _DEFAULT_COLUMNS.get(key) or key.rpartition("_file_name")[0]
        if column_name in value:
            raise ValueError(f'"{key}" gives the column "{column_name}", which already exists. Rename one')
        value[column_name] = value.pop(key)
        expects_list = key.endswith("s")
        if expects_list and isinstance(item, list):
            for index, path in enumerate(item):
                if not _is_empty(path):
                    yield (
                        (*value_path, column_name, index),
                        _validate_path(key, path, has_expected_shape=True),
                    )
        elif _is_empty(item):
            value[column_name] = None
        else:
            yield (*value_path, column_name), _validate_path(key, item, has_expected_shape=not expects_list)


def _is_empty(path: Any) -> bool:
    return path is None or path == ""


def _validate_path(key: str, path: Any, has_expected_shape: bool) -> str:
    if not isinstance(path, str) or not has_expected_shape:
        expected = "a list of paths" if key.endswith("s") else "a path"
        raise ValueError(f'"{key}" is {path!r:.80}, but must be {expected}. Correct it, or rename the column')
    normalized_path = _normalize_path(path)
    if f"{normalized_path}/".startswith(("/", "../")) or "://" in path or "\0" in path:
        raise ValueError(f'"{key}" is {path!r:.200}, but must be a path below the directory of the table')
    return normalized_path


def _normalize_path(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def _describe_missing_path(column_names: list[str]) -> str:
    if _FILE_NAME in map(str.lower, column_names):
        return f'its "{_FILE_NAME}" is empty or not text'
    cause = f'it has no "{_FILE_NAME}"'
    return f"{cause}, only {format_list(map(repr, column_names))}" if column_names else cause


def _encode_for_digest(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.number) else str(value)
