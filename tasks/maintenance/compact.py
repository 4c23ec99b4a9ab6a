"""Merge the chunks of small adjacent shards. The rows, their order and their sources do not change."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec
import pyarrow as pa

from shardmill.format.chunk import CHUNK_BYTES, Compression
from shardmill.format.columns import Columns
from shardmill.format.root import Root
from shardmill.format.root_lookup import find_root
from shardmill.phrases import format_count
from shardmill.storage.store import Store
from shardmill.table.commit import commit_update, create_next_root
from shardmill.table.pending_version import PendingVersion
from shardmill.table.records import Catalog
from shardmill.table.segments import ChangeSet, StoredShard, get_group_chunks
from shardmill.tasks.executors.executor import Executor
from shardmill.tasks.maintenance.merge_plan import Merge, plan_merges
from shardmill.tasks.rewrite.chunks import ChunkSelection, RewriteJob
from shardmill.tasks.rewrite.rewriter import ChunkRewriter
from shardmill.tasks.rewrite.shard_groups import GroupRewrite

SMALL_GROUP_BYTES = CHUNK_BYTES // 4
"""A shard group of at least this size already has full blocks, and is not merged."""


@dataclass
class CompactReport:
    """The result of a compaction.

    Attributes:
        dataset: The dataset's URL.
        dry_run: Whether the chunks were only counted.
        version: The dataset's newest version when the compaction ended.
        published: Whether the compaction committed that version.
        chunks_merged: The number of input chunks.
        chunks_written: The number of output chunks. A dry run estimates it from the manifests.
    """

    dataset: str
    dry_run: bool
    version: int
    published: bool = False
    chunks_merged: int = 0
    chunks_written: int = 0

    def lines(self) -> list[str]:
        """Format the report for a terminal or a log.

        Returns:
            The lines of text.
        """
        if not self.chunks_merged:
            return [f"Nothing to compact in {self.dataset}."]
        chunks = f"{format_count(self.chunks_merged, 'chunk')} of {self.dataset}"
        if self.dry_run:
            return [f"Would merge {chunks} into about {self.chunks_written:,}."]
        return [f"Merged {chunks} into {self.chunks_written:,}, as version {self.version}."]


def compact_dataset(store: Store, executor: Executor, *, dry_run: bool = False) -> CompactReport:
    """Merge small chunks, and commit the result as a new version.

    Args:
        store: The dataset's store.
        executor: Rewrites the chunks.
        dry_run: Whether to count only.

    Returns:
        The report. Nothing is published unless the number of chunks decreases.

    Raises:
        NotFoundError: If the dataset does not exist.
    """
    newest_root = find_root(store)
    catalog = Catalog(store)
    rewriter = ChunkRewriter(store, executor)
    report = CompactReport(store.url, dry_run, newest_root.version)

    def build_root(base_root: Root | None) -> Root | None:
        assert base_root is not None
        rewriter.discard_expired(base_root)
        pending = PendingVersion(catalog, base_root, ChangeSet())
        schema = Columns.from_stored(base_root.columns).schema
        merges = [
            merge
            for groups in pending.iter_segment_groups()
            for merge in plan_merges(groups, schema, SMALL_GROUP_BYTES)
        ]
        report.version = base_root.version
        if dry_run:
            report.chunks_merged = sum(merge.chunk_count for merge in merges)
            report.chunks_written = len(merges)
            return None
        compression = base_root.settings.get("compression", "auto")
        shards = rewriter.write_groups(_plan_rewrite(merge, schema, compression) for merge in merges)
        report.chunks_merged, report.chunks_written = _put_reducing_merges(pending, merges, shards)
        if not report.chunks_merged:
            return None
        summary = {"chunks_merged": report.chunks_merged, "chunks_written": report.chunks_written}
        return create_next_root(base_root, "compact", summary, segments=pending.write_segments())

    root = build_root(newest_root) if dry_run else commit_update(store, build_root)
    if root:
        report.version = root.version
        report.published = True
    return report


def _plan_rewrite(merge: Merge, dataset_schema: pa.Schema, compression: Compression) -> GroupRewrite:
    """The merged chunk has the dataset's types, which are those that readers see."""
    chunks = [chunk for group in merge.groups for chunk in get_group_chunks(group)]
    schema = pa.schema([field for field in dataset_schema if field.name in merge.null_nbytes])
    records = {
        shard_key: msgspec.structs.replace(shard.record, conversion=shard.conversion)
        for group in merge.groups
        for shard_key, shard in group.items()
    }
    return GroupRewrite(records, [RewriteJob(list(map(ChunkSelection, chunks)), schema, compression)])


def _put_reducing_merges(
    pending: PendingVersion, merges: Iterable[Merge], shards: Mapping[str, StoredShard]
) -> tuple[int, int]:
    """Apply the merges that reduced their number of chunks. The output of any other is left to gc.

    Returns:
        The number of input chunks, and of output chunks.
    """
    input_count = 0
    output_count = 0
    for merge in merges:
        merged_shards = {shard_key: shards[shard_key] for group in merge.groups for shard_key in group}
        chunk_count = sum(len(shard.chunks) for shard in merged_shards.values())
        if chunk_count < merge.chunk_count:
            pending.put_shards(merged_shards)
            input_count += merge.chunk_count
            output_count += chunk_count
    return input_count, output_count
