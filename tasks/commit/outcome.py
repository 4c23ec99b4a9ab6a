"""The outcome of converting a plan: a change set, and the shards that it leaves out."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from shardmill.table.records import ShardRecord
from shardmill.table.rejects import UnpublishedRejects
from shardmill.table.segments import ChangeSet, StoredShard
from shardmill.tasks.conversion.checkpoints import ConversionResult
from shardmill.tasks.planning.compare import Plan
from shardmill.tasks.readers.shard_bytes import sum_hashes

_ADDITIVE_FIELDS = ("read_count", "row_count", "rejected_count", "dropped_count", "added_count")


@dataclass(frozen=True)
class ConversionOutcome:
    """The converted shards of a plan, before de-duplication.

    Attributes:
        plan: The plan that was converted.
        changes: The shards to add, replace, rename and remove.
        results: The job results of the shards that were not rejected.
        failures: The cause for each rejected shard, by URL.
        emptied: The shards that have no rows now, by URL. Their old rows stay until they are pruned.
        has_changes: Whether a new version is needed. New change tokens alone do not need one.
    """

    plan: Plan
    changes: ChangeSet = field(default_factory=ChangeSet)
    results: Sequence[ConversionResult] = ()
    failures: Mapping[str, str] = field(default_factory=dict)
    emptied: Mapping[str, ShardRecord] = field(default_factory=dict)
    has_changes: bool = False

    @property
    def read_count(self) -> int:
        """The number of rows that were read from the sources."""
        return sum(result.checkpoint.record.read_count for result in self.results)

    @property
    def row_count(self) -> int:
        """The number of rows that were written."""
        return sum(result.checkpoint.record.row_count for result in self.results)

    @property
    def rejected_count(self) -> int:
        """The number of rejected rows."""
        return sum(result.checkpoint.record.rejected_count for result in self.results)

    @property
    def dropped_count(self) -> int:
        """The number of rows that the transform dropped."""
        return sum(result.checkpoint.record.dropped_count for result in self.results)

    @property
    def reason_counts(self) -> dict[str, int]:
        """The number of rejected rows for each reason, most frequent first."""
        counts = Counter[str]()
        for result in self.results:
            counts.update(result.checkpoint.reason_counts)
        return dict(counts.most_common())

    def list_unpublished_rejects(self, is_committed: bool) -> list[UnpublishedRejects]:
        """List the rejects that no version references.

        Args:
            is_committed: Whether `changes` was committed, so that a version references its rejected rows.

        Returns:
            An entry for each rejected shard, and for each unpublished shard with rejected rows.
        """
        records = list(self.emptied.values())
        if not is_committed:
            records += [shard.record for shard in self.changes.new_shards.values()]
        entries = [UnpublishedRejects(url, failure) for url, failure in self.failures.items()]
        for record in records:
            if record.quarantine_files:
                entries.append(UnpublishedRejects(record.url, None, record.quarantine_files))
        return entries


def build_outcome(
    plan: Plan, results_by_url: Mapping[str, list[ConversionResult]], prune: bool
) -> ConversionOutcome:
    """Combine a plan with the results of its jobs.

    Args:
        plan: The plan. It is not modified.
        results_by_url: For each shard of `plan.to_convert`, the results of its jobs in row order.
        prune: Whether a shard without rows replaces its old rows.

    Returns:
        The outcome.
    """
    # Claiming a record removes it from this mapping.
    missing_by_hash = {content_hash: deque(urls) for content_hash, urls in plan.missing_by_hash.items()}
    plan = replace(plan, missing_by_hash=missing_by_hash)
    changes = ChangeSet(updated_records=plan.updated_records, removed_keys=set(plan.to_prune))
    accepted_results: list[ConversionResult] = []
    failures: dict[str, str] = {}
    emptied: dict[str, ShardRecord] = {}
    for shard_key, shard in plan.to_convert.items():
        results = results_by_url[shard.url]
        # A stopped job counts as rejected rows, so that `max_rejected_shards` cannot allow it.
        failure = find_failure([result for result in results if not result.checkpoint.is_stopped])
        if failure:
            failures[shard.url] = failure
            continue
        accepted_results += results
        stored_shard = merge_results(results)
        old_record = plan.recorded.get(shard_key)
        had_rows = old_record is not None and old_record.converted_row_count > 0
        if had_rows and not (stored_shard.record.row_count or prune or shard.table_entry):
            emptied[shard.url] = stored_shard.record
            continue
        changes.new_shards[shard_key] = stored_shard
        if shard_key == shard.url:
            # A file that was moved onto another shard's URL replaces that shard, and its old entry goes.
            moved_record = plan.claim_missing_record(stored_shard.record.content_hash)
            if moved_record:
                changes.removed_keys.add(moved_record.url)
    has_changes = bool(changes.new_shards or changes.removed_keys or plan.renames)
    return ConversionOutcome(plan, changes, accepted_results, failures, emptied, has_changes)


def find_failure(results: Sequence[ConversionResult]) -> str | None:
    """Find out whether a shard was rejected.

    Args:
        results: The results of the shard's jobs.

    Returns:
        The first failure's cause, or None if all jobs succeeded.
    """
    return next((result.checkpoint.failure for result in results if result.checkpoint.failure), None)


def merge_results(results: Sequence[ConversionResult]) -> StoredShard:
    """Merge the results of one shard's jobs.

    Args:
        results: At least one result, in row order.

    Returns:
        The complete shard.
    """
    records = [result.checkpoint.record for result in results]
    if len(results) == 1:
        return StoredShard(records[0], results[0].chunks)
    totals = {name: sum(getattr(record, name) for record in records) for name in _ADDITIVE_FIELDS}
    merged_record = msgspec.structs.replace(
        records[0],
        content_hash=sum_hashes(record.content_hash for record in records),
        quarantine_files=tuple(name for record in records for name in record.quarantine_files),
        **totals,
    )
    return StoredShard(merged_record, tuple(chunk for result in results for chunk in result.chunks))
