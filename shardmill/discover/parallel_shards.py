"""Reject shards that hold different fields of the same samples, as Lhotse's Shar and Dolma's attributes do.

Concatenating such *parallel* shards would give each sample twice, with null in half of its fields.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import xxhash

from shardmill.discover.formats import get_file_name
from shardmill.errors import AmbiguousSourceError
from shardmill.phrases import format_list

KEY_COLUMNS = (
    "__key__", "id", "key", "uid", "uuid", "guid", "_id", "ID", "Id", "doc_id", "sample_id", "utt_id",
)  # fmt: skip
SIGNATURE_ROW_COUNT = 4
"""Several keys are compared, since one of the shards may lack the first sample."""

_MAX_FIELD_COUNT = 100
_SHAR_NAME = re.compile(r"([a-z_]+)\.\d{6}\.tar")


class ShardSignature(NamedTuple):
    """Identifies the first samples of a shard, and its fields.

    Attributes:
        keys: A digest of the key of each of the first rows, separated by spaces.
        fields: The names of the other columns.
    """

    keys: str = ""
    fields: tuple[str, ...] = ()


ShardSummary = tuple[str, int, ShardSignature]
"""A shard's URL, row count and signature."""

_ShardIndex = dict[frozenset[str], dict[int, str]]
"""A shard's URL, by its fields and then by its row count."""


def compute_signature(*rows: Mapping[str, Any]) -> ShardSignature:
    """Compute the signature of a shard.

    Args:
        *rows: Its first `SIGNATURE_ROW_COUNT` rows.

    Returns:
        The signature. It is empty if the first row has none of `KEY_COLUMNS`, or has too many fields.
    """
    if not rows or len(rows[0]) > _MAX_FIELD_COUNT:
        return ShardSignature()
    key_column = next((name for name in KEY_COLUMNS if type(rows[0].get(name)) in (str, int)), None)
    if key_column is None:
        return ShardSignature()
    # The numeric keys of a tar are padded with zeros.
    keys = (str(row[key_column]).lstrip("0") for row in rows if row.get(key_column) is not None)
    digests = " ".join(xxhash.xxh3_64_hexdigest(key.encode()) for key in keys)
    return ShardSignature(digests, tuple(name for name in rows[0] if name != key_column))


def validate_no_parallel_shards(
    recorded_shards: Iterable[ShardSummary], new_shards: Iterable[ShardSummary]
) -> None:
    """Check each new shard against the recorded ones, and against the new ones before it.

    Args:
        recorded_shards: The shards that stay in the dataset. They are not compared with each other.
        new_shards: The shards to add.

    Raises:
        AmbiguousSourceError: If two shards share a key and have similar row counts, and each has a field
            that the other lacks.
    """
    index_by_key: dict[str, _ShardIndex] = defaultdict(lambda: defaultdict(dict))
    for url, row_count, signature in recorded_shards:
        fields = _get_fields(url, signature)
        for key in signature.keys.split():
            index_by_key[key][fields].setdefault(row_count, url)
    for url, row_count, signature in new_shards:
        fields = _get_fields(url, signature)
        for key in signature.keys.split():
            for other_fields, other_url in _iter_complementary_shards(index_by_key[key], fields, row_count):
                raise AmbiguousSourceError(
                    f"{other_url} and {url} look like parallel shards: they begin with the same keys, but "
                    f"one has {format_list(sorted(other_fields - fields))} and the other "
                    f"{format_list(sorted(fields - other_fields))}. Each sample would appear twice, half "
                    "empty. Join them by key first, or ingest them into separate datasets. If they hold "
                    "different samples, set parallel_shards: append."
                )
            index_by_key[key][fields].setdefault(row_count, url)


def find_parallel_candidates(
    shards: Iterable[ShardSummary], other_shards: Iterable[ShardSummary]
) -> set[str]:
    """Find the shards whose keys must be read, because fields and row counts alone do not rule them out.

    Args:
        shards: Shards whose signatures have no keys.
        other_shards: The shards to which they might be parallel.

    Returns:
        URLs of `shards`.
    """
    index: _ShardIndex = defaultdict(dict)
    for url, row_count, signature in other_shards:
        index[_get_fields(url, signature)][row_count] = url
    return {
        url
        for url, row_count, signature in shards
        if any(_iter_complementary_shards(index, _get_fields(url, signature), row_count))
    }


def _get_fields(url: str, signature: ShardSignature) -> frozenset[str]:
    """Shar distinguishes two audio fields only by the names of their tars, so that name counts as a field."""
    shar_match = _SHAR_NAME.fullmatch(get_file_name(url))
    names = [*signature.fields, shar_match[1]] if shar_match else signature.fields
    return frozenset(names).difference(KEY_COLUMNS)


def _iter_complementary_shards(
    index: _ShardIndex, fields: frozenset[str], row_count: int
) -> Iterator[tuple[frozenset[str], str]]:
    """Yield the fields and URL of each shard of a similar row count with complementary fields."""
    for other_fields, url_by_row_count in index.items():
        if fields <= other_fields or other_fields <= fields:
            continue
        for other_row_count, url in url_by_row_count.items():
            if abs(other_row_count - row_count) <= 1 + row_count // 10:
                yield other_fields, url
