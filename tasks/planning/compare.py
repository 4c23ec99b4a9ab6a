"""Compare the listed shards with those that a version records, and decide what to do with each.

Size and change token decide most cases without opening a file. A shard that could be a recorded one under a
new change token or URL is hashed, and is converted unless the hash matches.
"""

import posixpath
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from shardmill.discover.discovery import Discovery
from shardmill.discover.formats import is_table_format
from shardmill.discover.shard import NO_PARTITION, Shard
from shardmill.errors import AmbiguousSourceError
from shardmill.phrases import format_list
from shardmill.storage.listing import is_same_file
from shardmill.storage.urls import split_query
from shardmill.table.records import ShardRecord
from shardmill.tasks.readers.dataset import UpstreamDataset

HashShards = Callable[[Sequence[Shard]], Mapping[str, str]]
"""Returns content hashes by URL, omitting the files that cannot be read."""
FindDeleted = Callable[[Sequence[str]], Collection[str]]
"""Returns those of some URLs that do not exist."""


@dataclass
class Plan:
    """The changes that bring a version up to date with its sources.

    A *shard key* identifies a shard's position in the row order: it is the URL under which the shard is
    recorded, or its own URL if it is new.

    Attributes:
        recorded: The version's records, by shard key.
        to_convert: The new and changed shards, by shard key.
        updated_records: The new records of shards that were only touched or renamed, by shard key.
        to_prune: The keys of the missing shards whose rows are removed.
        vanished: The keys of the missing shards whose rows stay.
        missing_by_hash: The keys of the missing shards that no file has claimed, by content hash.
        sample_plan: If the shards are sets of media files, the plan for the samples that were compared.
        added_sample_urls: With `sample_plan`, the URLs of all new samples.
        classes: The class names of the next version.
        upstream_datasets: The sources that are datasets.
    """

    recorded: Mapping[str, ShardRecord]
    to_convert: dict[str, Shard] = field(default_factory=dict)
    updated_records: dict[str, ShardRecord] = field(default_factory=dict)
    to_prune: list[str] = field(default_factory=list)
    vanished: list[str] = field(default_factory=list)
    missing_by_hash: dict[str, deque[str]] = field(default_factory=dict)
    sample_plan: Plan | None = None
    added_sample_urls: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    upstream_datasets: list[UpstreamDataset] = field(default_factory=list)

    def claim_missing_record(self, content_hash: str) -> ShardRecord | None:
        """Match a new file with the recorded shard that it was before it moved.

        Args:
            content_hash: The hash of the file.

        Returns:
            A missing shard's record, which is removed from `missing_by_hash`, or None.
        """
        shard_keys = self.missing_by_hash.get(content_hash)
        return self.recorded[shard_keys.popleft()] if shard_keys else None

    @property
    def renames(self) -> dict[str, str]:
        """The new URLs by shard key. A different query alone, such as a new token, is not a rename."""
        return {
            shard_key: record.url
            for shard_key, record in self.updated_records.items()
            if _strip_query(shard_key) != _strip_query(record.url)
        }

    def list_actions(self) -> dict[str, list[str]]:
        """Return the affected URLs by action, as the report shows them."""
        if self.sample_plan:
            return self.sample_plan.list_actions() | {"add": self.added_sample_urls}
        return {
            "add": [shard.url for key, shard in self.to_convert.items() if key not in self.recorded],
            "replace": [shard.url for key, shard in self.to_convert.items() if key in self.recorded],
            "rename": [f"{old_url} -> {new_url}" for old_url, new_url in self.renames.items()],
            "prune": self.to_prune,
            "vanished": self.vanished,
        }


def make_plan(
    discovery: Discovery,
    recorded: Mapping[str, ShardRecord],
    hash_shards: HashShards,
    find_deleted: FindDeleted,
    *,
    prune: bool = False,
    force: bool = False,
) -> Plan:
    """Decide which shards to add, replace, rename and prune.

    Args:
        discovery: The listing of the sources.
        recorded: The version's records, by URL.
        hash_shards: Called once, with the shards that may have recorded content.
        find_deleted: Called once, with the recorded URLs outside the listing whose files may have moved.
        prune: Whether to remove the rows of missing shards.
        force: Whether to convert unchanged shards too, for a rebuild.

    Returns:
        The plan.

    Raises:
        AmbiguousSourceError: If a recorded URL is listed with both another query and other content.
    """
    if not recorded:
        return Plan(recorded, to_convert=dict(discovery.shards))
    unmatched_shards = _find_unmatched_shards(discovery, recorded, force)
    missing_urls = [url for url in recorded if discovery.is_missing(url)]
    requeried_urls, movable_urls = _classify_unlisted_records(discovery, recorded, unmatched_shards)
    claimable_urls = {*missing_urls, *requeried_urls, *find_deleted(movable_urls)}
    claimable_sizes = {recorded[url].size for url in claimable_urls}

    def may_have_recorded_content(shard: Shard) -> bool:
        if shard.url in recorded:
            return not force and shard.file.size == recorded[shard.url].size
        return shard.file.size in claimable_sizes

    plan = Plan(recorded)
    for url, record in recorded.items():
        if url in claimable_urls:
            plan.missing_by_hash.setdefault(record.content_hash, deque()).append(url)
    hash_by_url = hash_shards(list(filter(may_have_recorded_content, unmatched_shards)))
    for shard in unmatched_shards:
        _plan_shard(plan, shard, hash_by_url.get(shard.url, ""), force)
    requeried_urls = [url for url in requeried_urls if not discovery.is_excluded(url, ())]
    if force:  # A rebuild lists every source, so a query that it omits is missing.
        missing_urls += requeried_urls
    else:
        _validate_new_queries(plan, requeried_urls)
    _plan_missing_shards(plan, missing_urls, discovery, prune)
    return plan


def _strip_query(url: str) -> str:
    return split_query(url)[0]


def _is_claimed(plan: Plan, shard_key: str) -> bool:
    return shard_key in plan.to_convert or shard_key in plan.updated_records


def _find_unmatched_shards(
    discovery: Discovery, recorded: Mapping[str, ShardRecord], force: bool
) -> list[Shard]:
    """Return the shards whose size and change token do not show that they are recorded."""
    unlisted_url_by_version = {
        (record.size, record.change_token): url
        for url, record in recorded.items()
        if url not in discovery.shards
    }
    unmatched_shards = []
    for url, shard in discovery.shards.items():
        file_version = (shard.file.size, shard.file.change_token)
        record = recorded.get(url)
        if record:
            is_recorded = (record.size, record.change_token) == file_version and not force
        else:  # It may be recorded under another path, through a symbolic link.
            unlisted_url = unlisted_url_by_version.get(file_version)
            is_recorded = unlisted_url is not None and is_same_file(unlisted_url, shard.file)
        if not (is_recorded and shard.file.change_token):
            unmatched_shards.append(shard)
    return unmatched_shards


def _classify_unlisted_records(
    discovery: Discovery, recorded: Mapping[str, ShardRecord], unmatched_shards: Sequence[Shard]
) -> tuple[list[str], list[str]]:
    """Find the recorded URLs outside the sources' scope that one of `unmatched_shards` could replace.

    Returns:
        Those that are listed under another query, and those without a query that have the size of a shard.
    """
    sizes = {shard.file.size for shard in unmatched_shards}
    paths = {_strip_query(shard.url) for shard in unmatched_shards}
    requeried_urls = []
    movable_urls = []
    for url, record in recorded.items():
        if is_table_format(record.format) or discovery.is_in_scope(url):
            continue
        path = _strip_query(url)
        if path in paths:
            requeried_urls.append(url)
        elif path == url and record.size in sizes:
            movable_urls.append(url)
    return requeried_urls, movable_urls


def _plan_shard(plan: Plan, shard: Shard, content_hash: str, force: bool) -> None:
    """Add `shard` to `to_convert` or `updated_records`. `content_hash` is empty if it was not hashed."""
    record = plan.recorded.get(shard.url) or plan.claim_missing_record(content_hash)
    if record is None:
        plan.to_convert[shard.url] = shard
        return
    if shard.partition == NO_PARTITION:  # Naming a file directly removes no Hive column from its rows.
        shard = replace(shard, partition=record.partition)
    is_unchanged = not force and record.content_hash == content_hash
    if is_unchanged and (shard.url == record.url or shard.partition == record.partition):
        plan.updated_records[record.url] = msgspec.structs.replace(
            record, url=shard.url, change_token=shard.file.change_token, format=shard.format
        )
    else:
        plan.to_convert[record.url] = shard


def _plan_missing_shards(plan: Plan, missing_urls: Sequence[str], discovery: Discovery, prune: bool) -> None:
    """Add each missing shard that no file has claimed to `to_prune` or `vanished`."""
    deferred_directories = {posixpath.dirname(url) for url in discovery.deferred}
    for url in missing_urls:
        if _is_claimed(plan, url):
            continue
        # A table's log removes a shard deliberately. A directory with deferred files may be incomplete.
        is_removed_from_table = is_table_format(plan.recorded[url].format)
        if is_removed_from_table or (prune and posixpath.dirname(url) not in deferred_directories):
            plan.to_prune.append(url)
        else:
            plan.vanished.append(url)


def _validate_new_queries(plan: Plan, requeried_urls: Sequence[str]) -> None:
    """Other content under another query is either another file, or a changed file with a new token."""
    added_paths = {_strip_query(key) for key in plan.to_convert if key not in plan.recorded}
    old_urls = [
        url for url in requeried_urls if not _is_claimed(plan, url) and _strip_query(url) in added_paths
    ]
    if old_urls:
        raise AmbiguousSourceError(
            f"{_strip_query(old_urls[0])} was ingested under another query, with other content. It may be "
            "another file, or a changed one with a new token. To keep the old rows too, add the old URLs to "
            f"the sources or to --exclude: {format_list(old_urls)}. To replace them, pass all of the "
            "dataset's sources, with --rebuild --prune."
        )
