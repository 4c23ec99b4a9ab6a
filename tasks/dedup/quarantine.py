"""Erase the rejected rows that contain a deleted value. Their positions, reasons and counts are kept.

Only the hashes of the values are known, and a rejected row can be malformed. So every substring that could
be a value is hashed.
"""

import io
import json
import re
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from shardmill.storage.store import Store
from shardmill.table.hash_files import HashEntries
from shardmill.table.rejects import REJECTS_SCHEMA, read_quarantine, write_quarantine
from shardmill.tasks.dedup.keys import encode_key, hash_keys, mask_members

_CLEARED_FIELDS = {"raw": b"", "detail": "It held a deleted value, so its bytes are gone."}
_QUOTED_TEXT = re.compile(rb'"((?:[^"\\]++|\\.)*+)', re.DOTALL)
_INTEGER_PATTERN = rb"(-?\d+)"


class ClearedFile(NamedTuple):
    """The result of `clear_quarantine_file`."""

    path: str
    """The replacement file, or the original if nothing was written."""
    cleared_count: int


def clear_quarantine_file(
    path: str, store: Store, deleted_hashes: Mapping[str, HashEntries], dry_run: bool
) -> ClearedFile:
    """Write a copy of a quarantine file without the deleted values, on a worker.

    Args:
        path: The file's path in the dataset.
        store: The dataset's store.
        deleted_hashes: The sorted hashes of deleted values, by column.
        dry_run: Whether to count only.

    Returns:
        The file to reference, and the number of rows that contained a deleted value.
    """
    rows = read_quarantine(store, path).to_pylist()
    cleared_count = 0
    for row in rows:
        if _has_deleted_value(row["raw"], deleted_hashes):
            row.update(_CLEARED_FIELDS)
            cleared_count += 1
    if cleared_count and not dry_run:
        path = write_quarantine(store, pa.Table.from_pylist(rows, REJECTS_SCHEMA))
    return ClearedFile(path, cleared_count)


def _has_deleted_value(raw: bytes, deleted_hashes: Mapping[str, HashEntries]) -> bool:
    return any(
        mask_members(hash_keys(_iter_candidate_keys(raw, column)), value_hashes).any()
        for column, value_hashes in deleted_hashes.items()
    )


def _iter_candidate_keys(raw: bytes, column: str) -> Iterator[bytes]:
    with suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(raw), mode="r:") as sample:
        for member in sample:
            name = member.name.removeprefix("./")
            yield from (encode_key(name[:index]) for index, character in enumerate(name) if character == ".")
            content = raw[member.offset_data : member.offset_data + member.size]
            yield from (content, content.strip(), *_iter_json_keys(content, column))
    yield from _iter_json_keys(raw, column)


def _iter_json_keys(raw: bytes, column: str) -> Iterator[bytes]:
    for text in _QUOTED_TEXT.findall(raw):
        yield text
        if b"\\" in text:
            with suppress(ValueError):
                yield encode_key(json.loads(b'"%b"' % text, strict=False))
    # Small integers occur in many fields, so other fields are searched only if the row lacks this one.
    field_name = re.escape(column.rpartition(".")[2].encode())
    field_integers = re.findall(rb'"%b"\s*:\s*%b' % (field_name, _INTEGER_PATTERN), raw)
    yield from field_integers or re.findall(rb":\s*" + _INTEGER_PATTERN, raw)
