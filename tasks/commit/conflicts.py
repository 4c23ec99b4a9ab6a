"""Decide whether a run is still valid on a version that a concurrent writer has committed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from shardmill.errors import CorruptionError, NotFoundError
from shardmill.format.root import Root
from shardmill.format.root_lookup import find_newest_root
from shardmill.storage.retry import Backoff
from shardmill.storage.store import Store
from shardmill.table.commit import CONFLICT_TIMEOUT, CommitFailedError
from shardmill.table.pending_version import PendingVersion
from shardmill.table.records import Catalog, ShardRecord
from shardmill.table.segments import ChangeSet, get_group_chunks
from shardmill.tasks.commit.outcome import ConversionOutcome
from shardmill.tasks.conversion.base_version import BaseVersion

MIN_ATTEMPT_COUNT = 20
"""A run makes this many attempts even if they take longer than `CONFLICT_TIMEOUT`."""


class CommitConflictError(CommitFailedError):
    """A concurrent writer invalidated the run. Nothing was published, and all stages must run again."""


def retry_on_conflict[T](function: Callable[[], T]) -> T:
    """Call `function` until it raises no `CommitConflictError`, with random backoff.

    Each conflict means that another writer has committed, so a finite set of writers all succeed.

    Args:
        function: Runs all stages, starting with the plan.

    Returns:
        The result of `function`.

    Raises:
        CommitFailedError: If conflicts persist for both `MIN_ATTEMPT_COUNT` attempts and `CONFLICT_TIMEOUT`.
    """
    backoff: Backoff | None = None
    attempt_count = 0
    while True:
        attempt_count += 1
        try:
            return function()
        except CommitConflictError as error:
            backoff = backoff or Backoff()  # The timeout excludes the first attempt, which converts.
            if not backoff.wait(CONFLICT_TIMEOUT) and attempt_count >= MIN_ATTEMPT_COUNT:
                raise CommitFailedError(
                    f"{error} All {attempt_count} attempts conflicted, so reduce the number of writers."
                ) from None


@contextmanager
def detect_garbage_collection(store: Store, base: BaseVersion) -> Iterator[None]:
    """Treat a missing file as a conflict if garbage collection may have deleted it.

    Args:
        store: The dataset's store.
        base: The version that the run started from.

    Raises:
        CommitConflictError: If a file is missing, and the cutoff has advanced since `base`.
    """
    try:
        yield
    except CorruptionError, NotFoundError:
        newest_root = find_newest_root(store)
        if newest_root is None or newest_root.cutoff == base.cutoff:
            raise
        raise _create_conflict_error(store, "deleted files that this run needs") from None


def rebase_outcome(
    catalog: Catalog, base: BaseVersion, outcome: ConversionOutcome, newest_root: Root | None
) -> BaseVersion:
    """Move a run to the newest version, if planning and converting on it would have the same outcome.

    Args:
        catalog: Reads the dataset's records.
        base: A version for which `outcome` is valid.
        outcome: The converted plan.
        newest_root: The root of the newest version.

    Returns:
        The run's new base.

    Raises:
        CommitConflictError: If `outcome` is not valid for `newest_root`.
    """
    if newest_root == base.root:
        return base
    new_base = replace(base, root=newest_root)
    cause = _find_plan_conflict(new_base, catalog.read_version_records(newest_root), outcome)
    if cause:
        raise _create_conflict_error(catalog.store, cause)
    return new_base


def validate_deduplication(
    catalog: Catalog, base: BaseVersion, outcome: ConversionOutcome, changes: ChangeSet, new_base: BaseVersion
) -> None:
    """Check that de-duplicating against a newer version would have the same result. It reads no rows.

    Args:
        catalog: Reads the dataset's records.
        base: The version that rows were compared with.
        outcome: The input of de-duplication.
        changes: Its result.
        new_base: The newer version.

    Raises:
        CommitConflictError: If `changes` is not valid for `new_base`.
    """
    store = catalog.store
    changed_urls = _find_changed_urls(
        catalog.read_version_records(base.root), catalog.read_version_records(new_base.root)
    )
    if changed_urls and base.settings.unique:
        raise _create_conflict_error(store, "changed the shards that unique was checked against")
    if _count_deletions(new_base) != _count_deletions(base):
        raise _create_conflict_error(store, "deleted values that the new rows may contain")
    # A compaction can move rows without changing a record, so the chunks are compared too.
    if not changed_urls.isdisjoint(changes.urls) or (
        _list_replaced_groups(catalog, base, changes) != _list_replaced_groups(catalog, new_base, changes)
    ):
        raise _create_conflict_error(store, "rewrote chunks that this run replaces")
    if new_base.cutoff != base.cutoff and changes != outcome.changes:
        raise _create_conflict_error(store, "may have deleted files that de-duplication wrote")


def _find_plan_conflict(
    base: BaseVersion, records: Mapping[str, ShardRecord], outcome: ConversionOutcome
) -> str | None:
    """Return why `outcome` is not valid for `base`, whose shards are `records`, or None if it is."""
    plan = outcome.plan
    changed_urls = _find_changed_urls(plan.recorded, records)
    if not changed_urls.isdisjoint(outcome.changes.urls):
        return "changed shards that this run changes"
    # A rebuild must cover all shards. Another run's file sets may contain our samples, or number our classes.
    if changed_urls and (base.settings.rebuild or plan.sample_plan):
        return "changed the dataset's shards"
    read_versions = {entry.dataset: entry.version for entry in (base.root.lineage if base.root else ())}
    for upstream in plan.upstream_datasets:
        if upstream.root.version < read_versions.get(upstream.root.dataset, 0):
            return "read a later upstream version, which may lack rows that this run adds"
    # Equal content under another URL may be one of our shards, renamed between the two listings.
    new_hashes = {shard.record.content_hash for shard in outcome.changes.new_shards.values()}
    if any(records[url].content_hash in new_hashes for url in changed_urls if url in records):
        return "added a shard with the same content as one of this run's"
    if not base.has_compatible_settings or not all(map(base.can_reuse, outcome.results)):
        return "changed the settings, columns or cutoff that the conversion depends on"
    return None


def _find_changed_urls(
    old_records: Mapping[str, ShardRecord], new_records: Mapping[str, ShardRecord]
) -> set[str]:
    return {url for url in {*old_records, *new_records} if old_records.get(url) != new_records.get(url)}


def _count_deletions(base: BaseVersion) -> int:
    """A root's list of deletions is append-only, so its length identifies it."""
    return len(base.root.deletions) if base.root else 0


def _list_replaced_groups(
    catalog: Catalog, base: BaseVersion, changes: ChangeSet
) -> list[tuple[list[str], list[str]]]:
    """Return the shard keys and chunk ids of each group of `base` in which `changes` replaces rows."""
    shard_keys = {*changes.new_shards, *changes.removed_keys}
    groups = PendingVersion(catalog, base.root, ChangeSet()).read_shard_groups(shard_keys)
    return [(list(group), [chunk.id for chunk in get_group_chunks(group)]) for group in groups]


def _create_conflict_error(store: Store, cause: str) -> CommitConflictError:
    return CommitConflictError(
        f"Nothing was published to {store.url}: a concurrent writer {cause}. Run all stages again."
    )
