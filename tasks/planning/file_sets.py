"""Plan the ingestion of media files. Each sample is compared like a shard, and conversion is by file set.

New samples form new sets. A set with a changed or pruned sample is converted again, and keeps its position.
The driver decodes only the samples of such sets, and those that could be one of them under another name.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import override

import msgspec
import numpy as np

from shardmill.discover.discovery import Discovery
from shardmill.discover.media_files.file_sets import (
    MediaSample,
    MetadataRow,
    create_file_set,
    create_set_url,
    get_first_file_url,
)
from shardmill.discover.media_files.metadata import read_metadata, resolve_references
from shardmill.discover.media_files.metadata_tables import MetadataTables
from shardmill.discover.shard import Shard
from shardmill.errors import AmbiguousSourceError, NotFoundError
from shardmill.format.csv.options import CsvOptions
from shardmill.format.csv.schemas import merge_schemas
from shardmill.offsets import group_by_size
from shardmill.sizes import MiB
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.listing import stat_file
from shardmill.table.records import SampleRecord, ShardRecord, encode_samples, parse_samples
from shardmill.tasks.planning.compare import HashShards, Plan, make_plan
from shardmill.tasks.planning.listed_samples import ListedSamples
from shardmill.tasks.planning.sample_index import RecordedSamples, UrlSet
from shardmill.threads import map_concurrently

MAX_SET_BYTES = 48 * MiB
"""Less than the chunk size, so that a set's last sample does not start a very small chunk."""
MAX_SET_SAMPLES = 8192


@dataclass
class FileSetDiscovery(Discovery):
    """A discovery whose shards are file sets, and whose queries also accept the URLs of samples.

    Attributes:
        sample_discovery: The same listing, with one shard for each sample that was compared.
        other_sample_urls: The URLs of the other listed samples.
    """

    sample_discovery: Discovery = field(default_factory=Discovery)
    other_sample_urls: UrlSet = field(default_factory=UrlSet)

    @override
    def is_listed(self, url: str) -> bool:
        return url in self.shards or url in self.other_sample_urls or self.sample_discovery.is_listed(url)

    @override
    def is_missing(self, url: str) -> bool:
        if self.is_listed(url):
            return False
        first_url = get_first_file_url(url)
        return first_url in self.other_sample_urls or self.sample_discovery.is_in_scope(first_url)


@dataclass
class FileSetPlanner:
    """Derives the plan for file sets from a plan for their samples.

    Attributes:
        shard_records: The base version's records, by URL.
        recorded_samples: The samples of those that are file sets.
        storage_options: The options for reading the sources.
        csv_options: The `csv` setting.
        csv_schema: The schema with which this run has parsed `metadata.csv`.
    """

    shard_records: Mapping[str, ShardRecord]
    recorded_samples: RecordedSamples
    storage_options: StorageOptions | None
    csv_options: CsvOptions
    csv_schema: bytes

    def create_plan(
        self,
        discovery: Discovery,
        samples: ListedSamples,
        hash_shards: HashShards,
        find_deleted_urls: Callable[[Sequence[str]], Collection[str]],
        *,
        prune: bool,
        force: bool,
    ) -> tuple[Discovery, Plan]:
        """Compare the listed samples with the recorded ones.

        Args:
            discovery: The listing of the sources.
            samples: The samples in that listing.
            hash_shards: Computes content hashes.
            find_deleted_urls: Returns those of some URLs outside the listing that do not exist.
            prune: Whether to remove recorded samples that have vanished.
            force: Whether to convert unchanged samples too.

        Returns:
            A discovery and a plan whose shards are file sets.

        Raises:
            AmbiguousSourceError: If a set must be converted again, but a file of it is missing.
        """
        selection = self.recorded_samples.select_samples(samples.summaries, force=force)
        records_by_set = {
            url: parse_samples(self.shard_records[url])
            for url in self.recorded_samples.set_urls
            if url not in selection.unchanged_set_urls
        }
        sample_records = [record for records in records_by_set.values() for record in records]
        compared_indices = np.flatnonzero(selection.needs_comparison)
        compared_samples = samples.decode_samples(compared_indices)
        listed_samples = {
            sample.url: sample for sample in _align_with_records(compared_samples, sample_records, prune)
        }

        def hash_samples(shards: Sequence[Shard]) -> Mapping[str, str]:
            file_sets = [
                create_file_set(shard.url, [listed_samples[shard.url]], self.storage_options)
                for shard in shards
            ]
            return hash_shards(file_sets)

        sample_shards = {url: self._to_shard(sample) for url, sample in listed_samples.items()}
        sample_discovery = replace(discovery, shards=sample_shards, media_directories=[])
        records = {record.url: record for record in map(_to_shard_record, sample_records)}
        sample_plan = make_plan(
            sample_discovery, records, hash_samples, find_deleted_urls, prune=prune, force=force
        )

        plan = Plan(self.shard_records, sample_plan=sample_plan)
        used_urls = set(self.shard_records)
        pruned_urls = set(sample_plan.to_prune)
        listed_set_urls = set(selection.unchanged_set_urls)
        for set_url, set_records in records_by_set.items():
            self._plan_recorded_set(plan, set_url, set_records, listed_samples, pruned_urls, used_urls)
            if any(record.url in listed_samples for record in set_records):
                listed_set_urls.add(set_url)
        new_urls = sample_plan.to_convert.keys() - records.keys()
        is_new = selection.is_new.copy()
        is_new[compared_indices] = [sample.url in new_urls for sample in compared_samples]
        self._plan_new_sets(plan, samples, np.flatnonzero(is_new), used_urls)

        set_discovery = FileSetDiscovery(
            _collect_listed_sets(plan, listed_set_urls),
            discovery.ignored,
            discovery.excluded,
            deferred=discovery.deferred,
            sample_discovery=sample_discovery,
            other_sample_urls=UrlSet(selection.unchanged_summaries, samples.summaries[selection.is_new]),
        )
        return set_discovery, plan

    def _to_shard(self, sample: MediaSample) -> Shard:
        file = File(
            sample.url, sample.access_urls[0], sample.size, sample.change_token, options=self.storage_options
        )
        return Shard(file, "media", sample.partition)

    def _create_set(self, url: str, samples: Sequence[MediaSample]) -> Shard:
        return replace(create_file_set(url, samples, self.storage_options), csv_schema=self.csv_schema)

    def _plan_new_sets(
        self, plan: Plan, samples: ListedSamples, indices: np.ndarray, used_urls: set[str]
    ) -> None:
        groups = group_by_size(samples.summaries["size"][indices].tolist(), MAX_SET_BYTES, MAX_SET_SAMPLES)
        for shard, sample_urls in samples.create_sets(indices, list(map(len, groups)), self.storage_options):
            set_url = create_set_url(shard.url, used_urls)
            used_urls.add(set_url)
            file = replace(shard.file, url=set_url, access_url=set_url)
            plan.to_convert[set_url] = replace(shard, file=file, csv_schema=self.csv_schema)
            plan.added_sample_urls += sample_urls

    def _plan_recorded_set(
        self,
        plan: Plan,
        set_url: str,
        all_records: list[SampleRecord],
        listed_samples: Mapping[str, MediaSample],
        pruned_urls: set[str],
        used_urls: set[str],
    ) -> None:
        """Add the action for one recorded set to `plan`: prune it, update its record, or convert it."""
        sample_plan = plan.sample_plan
        assert sample_plan
        records = [record for record in all_records if record.url not in pruned_urls]
        if not records:
            plan.to_prune.append(set_url)
            return
        changed_urls = [
            record.url
            for record in all_records
            if record.url in sample_plan.to_convert or record.url in pruned_urls
        ]
        if not changed_urls and not any(record.url in sample_plan.updated_records for record in records):
            return

        samples = [_find_current_sample(record, sample_plan, listed_samples) for record in records]
        first_url = (samples[0] or records[0]).url
        new_set_url = set_url
        if first_url != get_first_file_url(set_url):
            new_set_url = create_set_url(first_url, used_urls)
            used_urls.add(new_set_url)

        if not changed_urls:
            updated_records = [
                SampleRecord.from_sample(sample, record.content_hash) if sample else record
                for record, sample in zip(records, samples, strict=True)
            ]
            plan.updated_records[set_url] = msgspec.structs.replace(
                self.shard_records[set_url], url=new_set_url, samples=encode_samples(updated_records)
            )
            return
        unlisted_records = [record for record, sample in zip(records, samples, strict=True) if not sample]
        restored_samples = iter(self._restore_unlisted(set_url, unlisted_records, changed_urls[0]))
        all_samples = [sample or next(restored_samples) for sample in samples]
        plan.to_convert[set_url] = self._create_set(new_set_url, all_samples)

    def _restore_unlisted(
        self, set_url: str, records: list[SampleRecord], changed_url: str
    ) -> list[MediaSample]:
        csv_schema = self.shard_records[set_url].csv_schema
        try:
            return restore_samples(records, self.storage_options, self.csv_options, csv_schema)
        except NotFoundError as error:
            raise AmbiguousSourceError(
                f"{changed_url} has changed or is pruned, so the files that share its chunk must be read "
                f"again. {error} Restore that file, remove its row by ingesting its directory with --prune, "
                "or skip the change with --exclude."
            ) from None


def _collect_listed_sets(plan: Plan, listed_set_urls: set[str]) -> dict[str, Shard]:
    """Return the sets to convert, and a placeholder for each retained set that has a listed sample."""
    retained_urls = listed_set_urls.difference(plan.to_convert, plan.to_prune)
    retained_sets = {url: Shard(File(url, url), "media") for url in retained_urls}
    return retained_sets | {shard.url: shard for shard in plan.to_convert.values()}


def restore_samples(
    records: Sequence[SampleRecord],
    options: StorageOptions | None,
    csv_options: CsvOptions,
    csv_schema: bytes,
) -> list[MediaSample]:
    """Rebuild recorded samples from the current state of their files, without a listing.

    Args:
        records: The samples to rebuild.
        options: The options for reading the sources.
        csv_options: The `csv` setting.
        csv_schema: The schema with which their set was converted. If empty, every CSV value is text.

    Returns:
        One sample for each record.

    Raises:
        NotFoundError: If a file or a metadata row is missing.
    """

    @cache
    def read_table(url: str) -> dict[str, MetadataRow]:
        file = stat_file(url, options)
        established_types = merge_schemas([csv_schema]) if csv_schema else None
        return read_metadata(MetadataTables([file], csv_options, established_types), file)

    def stat_files(record: SampleRecord) -> list[File]:
        return [stat_file(record.stem + suffix, options) for suffix in record.suffixes]

    samples = []
    for record, files in zip(records, map_concurrently(stat_files, records), strict=True):
        rows = read_table(record.metadata) if record.metadata else {}
        row = next((rows[file.url] for file in files if file.url in rows), None)
        if record.metadata and not row:
            raise NotFoundError(f"{record.metadata} has no row for {record.url}.")
        if row and row.references:
            resolve_references([row], {}, options)
        samples.append(MediaSample.from_files(record.stem, files, record.partition, row))
    return samples


def _to_shard_record(record: SampleRecord) -> ShardRecord:
    return ShardRecord(record.url, record.size, record.change_token, record.content_hash, record.partition)


def _find_current_sample(
    record: SampleRecord, sample_plan: Plan, listed_samples: Mapping[str, MediaSample]
) -> MediaSample | None:
    """Return the listed sample that corresponds to `record`, following a rename."""
    if record.url in sample_plan.to_convert:
        return listed_samples.get(sample_plan.to_convert[record.url].url)
    sample = listed_samples.get(sample_plan.updated_records.get(record.url, record).url)
    if sample is None:
        return None
    # An unchanged sample keeps its key and class, even if the source is now specified differently.
    return msgspec.structs.replace(sample, partition=record.partition)


def _align_with_records(
    samples: Sequence[MediaSample], records: Sequence[SampleRecord], prune: bool
) -> Iterator[MediaSample]:
    """Yield the samples under their recorded URLs, which stay the same when a sample gains a file.

    Without `prune`, a sample that has lost a file or its metadata is omitted, so that it counts as vanished.
    """
    records_by_stem = {record.stem: record for record in records}
    for sample in samples:
        record = records_by_stem.get(sample.stem)
        if record is None:
            yield sample
        elif prune or not _is_incomplete(sample, record):
            if record.suffixes[0] in sample.suffixes[1:]:
                sample.set_first_file(record.suffixes[0])
            yield sample


def _is_incomplete(sample: MediaSample, record: SampleRecord) -> bool:
    if not set(record.suffixes) <= set(sample.suffixes) or (record.metadata and not sample.metadata_url):
        return True
    return any(reference.size is None for reference in sample.references)
