"""The 128-bit hashes by which values are compared. They do not depend on the column's type: 1 equals 1.0."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from shardmill.format.fetch import read_chunk
from shardmill.format.manifest import parse_columns
from shardmill.format.types import JSON
from shardmill.format.values import to_values
from shardmill.storage.store import Store
from shardmill.table.chunk_entries import ChunkEntry
from shardmill.table.hash_files import HASH_ENTRY_DTYPE, HashEntries
from shardmill.tasks.validation.fields import get_field, resolve_field_path

_NON_STRING_PREFIX = b"\xff"
"""The first byte of the key of a value that is not a string. It never occurs in UTF-8."""
_NANOSECONDS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def is_key_type(data_type: pa.DataType) -> bool:
    """Check whether rows can be deleted by a column of this type.

    Args:
        data_type: The column's type.

    Returns:
        Whether a line of text can specify its values.
    """
    return data_type in (pa.string(), JSON) or bool(pa.types.is_integer(data_type))


def read_column(store: Store, chunk: ChunkEntry, column: str) -> Iterator[pa.Array]:
    """Read one column or field of a chunk.

    Args:
        store: The dataset's store.
        chunk: The chunk.
        column: The dotted name.

    Yields:
        The values of each block, or nothing if the chunk lacks the column.
    """
    path = resolve_field_path(column, parse_columns(chunk.columns).schema.names)
    if path:
        for batch in read_chunk(store, chunk.read_row(), path[:1]):
            yield get_field(batch, column)


def hash_chunk(store: Store, chunk: ChunkEntry, column: str) -> HashEntries:
    """Hash one column or field of a chunk.

    Args:
        store: The dataset's store.
        chunk: The chunk.
        column: The dotted name.

    Returns:
        An entry for each non-null value, with its row index in the chunk.
    """
    parts = [np.empty(0, HASH_ENTRY_DTYPE)]
    row_offset = 0
    for values in read_column(store, chunk, column):
        entries = hash_keys(_encode_array(values.drop_null()))
        entries["row"] = row_offset + np.flatnonzero(values.is_valid())
        parts.append(entries)
        row_offset += len(values)
    return np.concatenate(parts)


def hash_keys(keys: Iterable[bytes]) -> HashEntries:
    """Hash encoded values.

    Args:
        keys: Results of `encode_key`.

    Returns:
        An entry for each key, whose `row` is 0.
    """
    digests = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, keys)), ">u8")
    entries = np.zeros(len(digests) // 2, HASH_ENTRY_DTYPE)
    entries["high"] = digests[::2]
    entries["low"] = digests[1::2]
    return entries


def encode_key(value: Any) -> bytes:
    """Encode a value for hashing. Stored hashes depend on this encoding, so it must not change.

    Args:
        value: A Python value of a column.

    Returns:
        Bytes that stay the same if the column's type is widened.
    """
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    return _NON_STRING_PREFIX + json.dumps(_canonicalize_value(value), sort_keys=True, default=repr).encode()


def sort_entries(entries: HashEntries) -> HashEntries:
    """Sort entries by the high half of their hashes.

    Args:
        entries: The entries.

    Returns:
        A sorted copy.
    """
    return entries.take(entries["high"].argsort())


def find_ties(sorted_entries: HashEntries) -> NDArray[np.int64]:
    """Find the entries that share the high half of their hash with another.

    Args:
        sorted_entries: A result of `sort_entries`.

    Returns:
        Their indices, ascending.
    """
    highs = sorted_entries["high"]
    equals_next = highs[1:] == highs[:-1]
    return np.flatnonzero(np.append(equals_next, False) | np.append(False, equals_next))


def compare_hashes(left: HashEntries, right: HashEntries) -> NDArray[np.bool_]:
    """Compare entries pairwise.

    Args:
        left: Some entries.
        right: As many other entries.

    Returns:
        For each pair, whether all 128 bits are equal.
    """
    return np.asarray((left["high"] == right["high"]) & (left["low"] == right["low"]))


def mask_members(entries: HashEntries, sorted_entries: HashEntries) -> NDArray[np.bool_]:
    """Test entries for membership in a set of hashes.

    Args:
        entries: The entries to test.
        sorted_entries: The set, as a result of `sort_entries`.

    Returns:
        For each of `entries`, whether the set contains its hash.
    """
    is_member = np.zeros(len(entries), bool)
    sorted_highs = np.ascontiguousarray(sorted_entries["high"])
    entry_indices = np.arange(len(entries))
    probe_indices = sorted_highs.searchsorted(entries["high"])
    while len(entry_indices):  # It repeats only to skip a different hash with the same high half.
        is_in_bounds = probe_indices < len(sorted_highs)
        entry_indices = entry_indices[is_in_bounds]
        probe_indices = probe_indices[is_in_bounds]
        is_high_equal = sorted_highs[probe_indices] == entries["high"][entry_indices]
        is_equal = is_high_equal & (sorted_entries["low"][probe_indices] == entries["low"][entry_indices])
        is_member[entry_indices[is_equal]] = True
        is_collision = is_high_equal & ~is_equal
        entry_indices = entry_indices[is_collision]
        probe_indices = probe_indices[is_collision] + 1
    return is_member


def _encode_array(values: pa.Array) -> Iterable[bytes]:
    data_type = values.type
    if pa.types.is_integer(data_type):
        digits = values.cast(pa.string()).view(pa.binary())
        values = pc.binary_join_element_wise(_NON_STRING_PREFIX, digits, b"")
    if values.type in (pa.string(), pa.binary()):
        return values.view(pa.binary()).to_pylist()  # type: ignore[no-any-return]
    time_unit = getattr(data_type, "unit", None)
    if time_unit:
        ticks = values.view(pa.int64() if data_type.bit_width == 64 else pa.int32())
        return (encode_key(tick * _NANOSECONDS_PER_UNIT[time_unit]) for tick in ticks.to_pylist())
    return map(encode_key, to_values(values))


def _canonicalize_value(value: Any) -> Any:
    """Remove what a wider type would add: a zero fraction, a zero imaginary part, and null fields."""
    if isinstance(value, dict):
        return {name: _canonicalize_value(field) for name, field in value.items() if field is not None}
    if isinstance(value, list):
        return list(map(_canonicalize_value, value))
    if isinstance(value, complex):
        # Adding 0j turns a negative zero into a positive one.
        return value + 0j if value.imag else _canonicalize_value(value.real)
    return int(value) if isinstance(value, float) and value.is_integer() else value
