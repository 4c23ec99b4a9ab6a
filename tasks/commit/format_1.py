"""Compute the signatures of shards that were ingested in format 1, which recorded none."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import pyarrow as pa

from shardmill.discover.parallel_shards import (
    KEY_COLUMNS,
    SIGNATURE_ROW_COUNT,
    ShardSignature,
    ShardSummary,
    compute_signature,
    find_parallel_candidates,
)
from shardmill.format.manifest import parse_columns, read_manifest
from shardmill.format.root import Root
from shardmill.format.values import to_rows
from shardmill.format.version import Version
from shardmill.storage.store import Store
from shardmill.storage.urls import redact_url
from shardmill.table.records import ShardRecord


def read_format_1_summaries(
    store: Store, root: Root, records: Sequence[ShardRecord], new_summaries: Sequence[ShardSummary]
) -> list[ShardSummary]:
    """Read the first rows of the format 1 shards that could be parallel to a new shard.

    Args:
        store: The dataset's store.
        root: The version that contains `records`.
        records: The shards that the run keeps. Those of later formats are ignored.
        new_summaries: The shards that the run adds.

    Returns:
        A summary for each candidate that has a key column.
    """
    read_counts = {record.url: record.read_count for record in records if record.format is None}
    if not read_counts:
        return []
    return list(_iter_summaries(Version(store, root), read_counts, new_summaries))


def _iter_summaries(
    version: Version, read_counts: Mapping[str, int], new_summaries: Sequence[ShardSummary]
) -> Iterator[ShardSummary]:
    chunks = pa.concat_tables(
        read_manifest(version.store, segment, "chunks", ["id", "source", "columns"])
        for segment in version.root.segments
    )
    first_chunk_indices: dict[str, int] = {}
    for chunk_index, url in enumerate(chunks["source"].to_pylist()):
        first_chunk_indices.setdefault(redact_url(url), chunk_index)
    parse_names = cache(lambda stored_columns: tuple(parse_columns(stored_columns).element_specs))
    column_names = {
        url: parse_names(chunks["columns"][chunk_index].as_py())
        for url, chunk_index in first_chunk_indices.items()
        if url in read_counts
    }
    old_summaries = [
        (url, read_counts[url], ShardSignature("", names)) for url, names in column_names.items()
    ]
    keyed_summaries = [summary for summary in new_summaries if summary[2].keys]
    for url in sorted(find_parallel_candidates(old_summaries, keyed_summaries)):
        key_names = [name for name in column_names[url] if name in KEY_COLUMNS]
        if not key_names:
            continue
        first_block = version.get_chunk_blocks(first_chunk_indices[url])[:1]
        batch = next(version.read_blocks(first_block, key_names))[:SIGNATURE_ROW_COUNT]
        rows = [dict.fromkeys(column_names[url]) | row for row in to_rows(batch)]
        yield url, read_counts[url], compute_signature(*rows)
