"""Drop the duplicate and deleted rows of a pending version.

Duplicates are found first, among all rows. So a deleted row still excludes its later duplicates, and the
result is the same whether the deletion was committed before or after the run.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from shardmill.errors import ShardmillError
from shardmill.format.root import Deletion
from shardmill.phrases import format_count, format_list
from shardmill.table.pending_version import PendingVersion
from shardmill.table.records import ShardRecord
from shardmill.table.segments import ChangeSet, StoredShard
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.dedup.deletions import clear_rejects, read_deleted_hashes
from shardmill.tasks.dedup.hash_file_table import HashRanges
from shardmill.tasks.dedup.row_finder import RowFinder
from shardmill.tasks.dedup.unique import DuplicateFinder, Duplicates
from shardmill.tasks.executors.executor import Executor
from shardmill.tasks.rewrite.masks import RowMasks
from shardmill.tasks.rewrite.rewriter import ChunkRewriter
from shardmill.tasks.rewrite.shard_groups import GroupRewrite, plan_group_rewrites


@dataclass(frozen=True)
class DeduplicationResult:
    """The changes to commit.

    Attributes:
        changes: The changes, without duplicate and deleted rows.
        converted_keys: The shards that were converted or reconverted, in row order. The other shards of
            `changes.new_shards` contain only rows that are already published.
        lost_value_count: The number of values that were lost, because a shard could not be reconverted.
    """

    changes: ChangeSet
    converted_keys: Sequence[str] = ()
    lost_value_count: int = 0


@dataclass(frozen=True)
class Deduplicator:
    """The deduplicate stage.

    Attributes:
        executor: Runs the parallel work.
        rewriter: Rewrites chunks.
        row_finder: Finds rows by value.
        reconvert_shards: Converts those recorded shards whose sources are unchanged, and returns them by URL.
        reproduces_rows: Whether each converted shard has exactly the rows of its previous conversion.
    """

    executor: Executor
    rewriter: ChunkRewriter
    row_finder: RowFinder
    reconvert_shards: Callable[[Sequence[ShardRecord]], dict[str, StoredShard]]
    reproduces_rows: bool

    def drop_duplicate_and_deleted_rows(
        self, pending: PendingVersion, settings: Settings, deletions: Sequence[Deletion]
    ) -> DeduplicationResult:
        """Apply `unique` and the dataset's deletions.

        Args:
            pending: The base version with the converted shards. It is updated in place.
            settings: The run's settings.
            deletions: The deletions of the base version.

        Returns:
            The final changes.

        Raises:
            DuplicateError: If a value repeats, and `unique` has no `keep`.
            ShardmillError: If more than `max_lost_values` values would be lost.
        """
        unique = settings.unique
        converted_keys = set(pending.changes.new_shards)
        self._split_shared_chunks(pending, converted_keys | pending.changes.removed_keys)
        duplicates = Duplicates()
        lost_value_count = 0
        if unique and unique.keep:
            duplicates, converted_keys, lost_value_count = self._find_duplicates(
                pending, unique.column, converted_keys, settings.max_lost_values
            )
            for shard_key, value_hashes in duplicates.demoted_hashes.items():
                groups = pending.read_shard_groups([shard_key])
                self.row_finder.mark_matches(groups, unique.column, value_hashes, duplicates.masks)
        self._drop_rows(pending, converted_keys, duplicates, deletions)
        if unique and not unique.keep and converted_keys:
            DuplicateFinder(pending, unique.column, self.executor).validate_unique()
        ordered_keys = [shard_key for shard_key in pending.records if shard_key in converted_keys]
        return DeduplicationResult(pending.changes, ordered_keys, lost_value_count)

    def _split_shared_chunks(self, pending: PendingVersion, removed_keys: Collection[str]) -> None:
        """Write new chunks for the shards that share a chunk with one whose old rows are removed."""
        records = pending.records
        rewrites: list[GroupRewrite] = []
        for group in pending.read_shard_groups(removed_keys, from_base=True):
            kept_shards = {
                shard_key: StoredShard(records[shard_key], shard.chunks)
                for shard_key, shard in group.items()
                if shard_key not in removed_keys
            }
            if any(group[shard_key].record.row_count for shard_key in kept_shards):
                rewrites += plan_group_rewrites(group | kept_shards, removed_keys=removed_keys)
        pending.put_shards(self.rewriter.write_groups(rewrites))

    def _find_duplicates(
        self, pending: PendingVersion, column: str, converted_keys: set[str], max_lost_values: int
    ) -> tuple[Duplicates, set[str], int]:
        """Find duplicates, and reconvert each shard whose dropped duplicate has become the first occurrence.

        Returns:
            The duplicates, `converted_keys` plus the reconverted shards, and the number of lost values.
        """
        finder = DuplicateFinder(pending, column, self.executor)
        finder.hash_shards(converted_keys)
        lost_counts: dict[str, int] = {}
        while True:
            duplicates = finder.find_duplicates(self._get_old_hash_ranges(pending, column, converted_keys))
            promoted_counts = duplicates.promoted_counts
            if not promoted_counts:
                return duplicates, converted_keys, sum(lost_counts.values())
            shards = self._reconvert_by_key(pending, promoted_counts)
            lost_counts |= {key: count for key, count in promoted_counts.items() if key not in shards}
            _validate_lost_values(column, lost_counts, max_lost_values)
            rewrites = [
                rewrite
                for group in pending.read_shard_groups(shards)
                for rewrite in plan_group_rewrites(group, removed_keys=shards)
            ]
            pending.put_shards(self.rewriter.write_groups(rewrites))
            pending.put_shards(shards)
            converted_keys = converted_keys | shards.keys()
            finder.hash_shards(
                {*shards, *lost_counts}
            )  # Without its source, a shard has only its stored rows.

    def _reconvert_by_key(
        self, pending: PendingVersion, shard_keys: Collection[str]
    ) -> dict[str, StoredShard]:
        records = pending.records
        shards_by_url = self.reconvert_shards([records[shard_key] for shard_key in shard_keys])
        return {
            key: shards_by_url[records[key].url] for key in shard_keys if records[key].url in shards_by_url
        }

    def _get_old_hash_ranges(
        self, pending: PendingVersion, column: str, converted_keys: Collection[str]
    ) -> HashRanges:
        records = pending.records
        if all(shard_key in converted_keys for shard_key in records):
            return {}
        old_ranges = {}
        for shard_key, old_record in pending.base_records.items():
            if old_record.hashed_column != column:
                continue
            # The same rows have the same hashes, and the old hash file may be the one that is damaged.
            is_reproduced = (
                self.reproduces_rows and shard_key in converted_keys and _has_all_hashes(old_record)
            )
            old_ranges[shard_key] = (records[shard_key] if is_reproduced else old_record).hash_ranges
        return old_ranges

    def _drop_rows(
        self,
        pending: PendingVersion,
        converted_keys: Collection[str],
        duplicates: Duplicates,
        deletions: Sequence[Deletion],
    ) -> None:
        deleted_hashes = read_deleted_hashes(pending.store, deletions) if converted_keys else {}
        if not duplicates.masks and not deleted_hashes:
            return
        deleted_masks = RowMasks()
        for column, value_hashes in deleted_hashes.items():
            groups = pending.read_shard_groups(converted_keys)
            self.row_finder.mark_matches(groups, column, value_hashes, deleted_masks)
        changes = pending.changes
        affected_keys = {*duplicates.demoted_hashes, *changes.new_shards, *changes.updated_records}
        rewrites: list[GroupRewrite] = []
        for group in pending.read_shard_groups(affected_keys):
            rewrites += plan_group_rewrites(
                group, duplicate_masks=duplicates.masks, deleted_masks=deleted_masks
            )
        pending.put_shards(self.rewriter.write_groups(rewrites))
        clear_rejects(pending, converted_keys, deleted_hashes, self.executor)


def _has_all_hashes(record: ShardRecord) -> bool:
    return sum(part.row_count for part in record.hash_ranges) == record.converted_row_count


def _validate_lost_values(column: str, lost_counts: dict[str, int], max_lost_values: int) -> None:
    lost_count = sum(lost_counts.values())
    if lost_count > max_lost_values:
        raise ShardmillError(
            f'Nothing was published: {format_count(lost_count, "value")} of "{column}" would be lost. The '
            "rows that contain them are replaced or pruned, and their later duplicates were dropped from "
            f"{format_list(lost_counts)}, which is missing or has changed. Restore it, or name it as a "
            f"source. To continue without the values, pass --max-lost-values {lost_count}"
        )
