"""Plan the rewrite of a shard group without some of its shards and rows. This performs no I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import msgspec
import numpy as np

from shardmill.format.block import compute_digest
from shardmill.offsets import compute_prefix_sums
from shardmill.table.chunk_entries import ChunkEntry
from shardmill.table.records import ShardRecord
from shardmill.table.segments import ShardGroup, StoredShard, get_group_chunks
from shardmill.tasks.rewrite.chunks import ChunkSelection, RewriteJob
from shardmill.tasks.rewrite.format_1 import get_padding_row_count
from shardmill.tasks.rewrite.masks import Mask, PackedMask, pack_mask, unpack_mask


@dataclass(frozen=True)
class GroupRewrite:
    """Adjacent shards that become one shard group.

    Attributes:
        records: Their new records, by shard key.
        parts: Their rows in order: unchanged chunks, and jobs that write new ones.
    """

    records: dict[str, ShardRecord]
    parts: list[ChunkEntry | RewriteJob]


def plan_group_rewrites(
    group: ShardGroup,
    *,
    removed_keys: Collection[str] = (),
    duplicate_masks: Mapping[str, PackedMask] = {},
    deleted_masks: Mapping[str, PackedMask] = {},
) -> Iterator[GroupRewrite]:
    """Plan the removal of shards and rows from a group.

    Args:
        group: The shards that share chunks.
        removed_keys: The shards to remove.
        duplicate_masks: The rows to drop as duplicates, by chunk id.
        deleted_masks: The rows to drop as deleted, by chunk id.

    Yields:
        A rewrite for each sequence of adjacent shards that remain, or nothing if the group is unaffected.
    """
    chunks = get_group_chunks(group)
    has_marked_rows = any(chunk.id in duplicate_masks or chunk.id in deleted_masks for chunk in chunks)
    if not has_marked_rows and not any(shard_key in removed_keys for shard_key in group):
        return
    is_duplicate = _concatenate_masks(chunks, duplicate_masks)
    is_dropped = is_duplicate | _concatenate_masks(chunks, deleted_masks)
    row_offsets = compute_prefix_sums([shard.record.row_count for shard in group.values()]).tolist()
    row_slices = {key: slice(*bounds) for key, bounds in zip(group, pairwise(row_offsets), strict=True)}
    for is_removed, shard_keys in groupby(group, removed_keys.__contains__):
        if is_removed:
            continue
        records = {}
        is_kept = np.zeros(row_offsets[-1], bool)
        for shard_key in shard_keys:
            rows = row_slices[shard_key]
            records[shard_key] = _update_counts(group[shard_key], is_duplicate[rows], is_dropped[rows])
            is_kept[rows] = ~is_dropped[rows]
        padding_row_count = get_padding_row_count(records.values())
        yield GroupRewrite(records, list(_iter_parts(chunks, is_kept, padding_row_count)))


def _concatenate_masks(chunks: Sequence[ChunkEntry], masks: Mapping[str, PackedMask]) -> Mask:
    chunk_masks = [unpack_mask(masks.get(chunk.id), chunk.row_count) for chunk in chunks]
    return np.concatenate([np.empty(0, bool), *chunk_masks])


def _update_counts(shard: StoredShard, is_duplicate: Mask, is_dropped: Mask) -> ShardRecord:
    """Return the shard's record after the drop. A row that is also deleted counts as a duplicate."""
    record = shard.record
    duplicate_count = int(is_duplicate.sum())
    dropped_count = int(is_dropped.sum())
    revision = compute_digest([record.revision, pack_mask(is_dropped)]) if dropped_count else record.revision
    return msgspec.structs.replace(
        record,
        row_count=record.row_count - dropped_count,
        duplicate_count=record.duplicate_count + duplicate_count,
        deleted_count=record.deleted_count + dropped_count - duplicate_count,
        conversion=shard.conversion,
        revision=revision,
    )


def _iter_parts(
    chunks: Sequence[ChunkEntry], is_kept: Mask, padding_row_count: int
) -> Iterator[ChunkEntry | RewriteJob]:
    row_offsets = compute_prefix_sums([chunk.row_count for chunk in chunks])
    for chunk, (start, stop) in zip(chunks, pairwise(row_offsets), strict=True):
        if is_kept[start : stop + padding_row_count].all():
            yield chunk
        elif is_kept[start:stop].any():
            yield RewriteJob([ChunkSelection(chunk, pack_mask(is_kept[start:stop]))])
