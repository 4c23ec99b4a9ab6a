"""List the sources, make the requests that `compare.make_plan` needs, and reject invalid runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

from shardmill.discover.discovery import Discovery
from shardmill.discover.formats import FormatName, is_table_format
from shardmill.discover.media_files import grouping
from shardmill.discover.media_files.metadata_join import join_metadata
from shardmill.discover.media_files.samples import create_sample_specs
from shardmill.discover.patterns import build_exclude_predicate
from shardmill.discover.readiness import ReadinessFilter
from shardmill.discover.shard import get_table_prefix
from shardmill.discover.sources import discover_shards
from shardmill.discover.task_mapper import TaskMapper
from shardmill.durations import parse_duration
from shardmill.errors import DatasetError, ShardmillError, UsageError
from shardmill.format.root import Root, find_class_conflict
from shardmill.format.root_lookup import find_root
from shardmill.garbage_collector import pause_garbage_collector
from shardmill.phrases import format_list
from shardmill.storage.file import StorageOptions
from shardmill.storage.listing import find_file
from shardmill.storage.store import Store
from shardmill.storage.urls import get_origin, is_http, normalize_url
from shardmill.table.records import ShardRecord
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.executors.executor import Executor
from shardmill.tasks.planning.compare import FindDeleted, HashShards, Plan, make_plan
from shardmill.tasks.planning.csv_types import find_established_types
from shardmill.tasks.planning.dependencies import plan_dependencies
from shardmill.tasks.planning.file_sets import FileSetPlanner
from shardmill.tasks.planning.listed_samples import ListedSamples
from shardmill.tasks.planning.sample_index import RecordedSamples
from shardmill.tasks.planning.tables import open_tables
from shardmill.tasks.planning.worker_mapper import WorkerMapper
from shardmill.tasks.readers.base import Table
from shardmill.tasks.readers.csv import add_text_columns
from shardmill.tasks.readers.dataset import UpstreamDataset
from shardmill.threads import map_concurrently


@pause_garbage_collector()
def plan_ingest(
    settings: Settings,
    recorded: Mapping[str, ShardRecord],
    root: Root | None,
    hash_shards: HashShards,
    source_options: StorageOptions | None,
    dataset_options: StorageOptions | None,
    executor: Executor,
) -> tuple[Discovery, Plan]:
    """List the sources, and compare them with the shards that a version records.

    Args:
        settings: The settings of the run.
        recorded: The version's records by URL. They are read before the listing, so none is newer than it.
        root: The version's root, or None for a new dataset.
        hash_shards: Computes the content hashes of shards that may be unchanged.
        source_options: The storage options of the sources.
        dataset_options: The storage options of the dataset that `classes_from` names.
        executor: Lists and plans media files, if there are many.

    Returns:
        The listing, and the changes that bring the dataset up to date.

    Raises:
        AmbiguousSourceError: If reading the sources as listed would give wrong rows.
        ClusterError: If its workers cannot access a source.
        DatasetError: If `rebuild` is set, and the sources omit a recorded shard.
        NotFoundError: If a source has no shards.
        UsageError: If a table is combined with media files or a reader, or class numbers conflict.
    """
    mapper = WorkerMapper(executor)
    planner = _Planner(settings, recorded, root, hash_shards, source_options, dataset_options, mapper)
    discovery, plan = planner.create_plan()
    if settings.rebuild:
        _validate_rebuild(plan, recorded, settings.dataset)
    return discovery, plan


@dataclass
class _Planner:
    settings: Settings
    recorded: Mapping[str, ShardRecord]
    root: Root | None
    hash_shards: HashShards
    source_options: StorageOptions | None
    dataset_options: StorageOptions | None
    mapper: TaskMapper

    def __post_init__(self) -> None:
        records = self.recorded.items()
        self._file_records = {url: record for url, record in records if not record.samples}
        self._recorded_samples = RecordedSamples(self.recorded, self.mapper)

    def create_plan(self) -> tuple[Discovery, Plan]:
        settings = self.settings
        # The dataset's own directory may also hold raw files. It is not its own upstream.
        dataset_url = normalize_url(settings.dataset)
        other_sources = [source for source in settings.sources if normalize_url(source) != dataset_url]
        tables = open_tables(other_sources, self.source_options)
        discovery = self._discover_files([source for source in settings.sources if source not in tables])

        settle_seconds = parse_duration(settings.settle, "settle")
        readiness = ReadinessFilter(settle_seconds, settings.marker, discovery.patterns, self.source_options)
        readiness.defer_unready_shards(
            discovery, {url: (record.size, record.change_token) for url, record in self._file_records.items()}
        )

        for table in tables.values():
            self._add_table_shards(table, discovery)
        upstream_datasets = [table for table in tables.values() if isinstance(table, UpstreamDataset)]
        classes = self.root.classes if self.root else []
        for upstream in upstream_datasets:
            discovery.table_prefixes += self._list_recorded_prefixes(upstream)
            classes = _merge_classes(classes, upstream.root.classes, upstream.url)

        if discovery.media_directories:
            discovery, plan = self._plan_media_files(discovery, readiness, classes)
        else:
            plan = self._plan_shards(discovery)
            plan.classes = classes
        plan.upstream_datasets = upstream_datasets
        return discovery, plan

    def _discover_files(self, sources: Sequence[str]) -> Discovery:
        settings = self.settings
        if not sources:
            return Discovery(is_excluded=build_exclude_predicate(settings.exclude))
        recorded_formats: dict[str, FormatName | None] = {
            url: record.format
            for url, record in self._file_records.items()
            if not is_table_format(record.format)
        }
        recorded_formats |= dict.fromkeys(self._recorded_samples.set_urls, "media")
        return discover_shards(
            sources,
            self.source_options,
            dataset=settings.dataset,
            exclude=settings.exclude,
            format="reader" if settings.reader else settings.format,
            recorded_formats=recorded_formats,
            recorded_samples=self._recorded_samples.urls,
            key_split=settings.key_split,
            mapper=self.mapper,
        )

    def _add_table_shards(self, table: Table, discovery: Discovery) -> None:
        if discovery.media_directories or self.settings.reader:
            raise UsageError(
                f"{table.url} is a dataset or a table, which cannot be read together with media files, or "
                "with a reader. Ingest it into a separate dataset."
            )
        discovery.table_prefixes += (get_table_prefix(table.url),)
        for shard in table.list_shards():
            if discovery.is_excluded(shard.url, ()):
                discovery.excluded.add(shard.url)
            else:
                discovery.shards[shard.url] = shard

    def _list_recorded_prefixes(self, upstream: UpstreamDataset) -> tuple[str, ...]:
        """Return the prefixes of earlier locations of `upstream`, so that those shards count as moved."""
        lineage = self.root.lineage if self.root else ()
        return tuple(
            get_table_prefix(entry.url) for entry in lineage if entry.dataset == upstream.root.dataset
        )

    def _plan_shards(self, discovery: Discovery) -> Plan:
        plan = make_plan(
            discovery,
            self._file_records,
            self.hash_shards,
            self._bind_find_deleted(discovery),
            prune=self.settings.prune,
            force=self.settings.rebuild,
        )
        plan = replace(plan, recorded=self.recorded)
        plan_dependencies(plan, discovery.shards, self.settings.prune)
        return plan

    def _plan_media_files(
        self, discovery: Discovery, readiness: ReadinessFilter, classes: Sequence[str]
    ) -> tuple[Discovery, Plan]:
        settings = self.settings
        directories = discovery.media_directories
        established_types = find_established_types(settings, self.root, self.recorded.values())
        csv_options = add_text_columns(settings.csv, established_types)
        metadata = join_metadata(directories, csv_options, established_types)
        discovery.ignored -= {reference.url for row in metadata.rows.values() for reference in row.references}
        if settings.parallel_shards == "refuse":
            grouping.validate_no_parallel_directories(directories)
        classes = list(classes)  # `create_sample_specs` appends the new ones.
        if settings.classes_from:
            store = Store(settings.classes_from, self.dataset_options)
            classes = _merge_classes(classes, find_root(store).classes, store.url)
        specs = create_sample_specs(directories, classes, metadata.rows)
        samples = ListedSamples(specs, readiness, self.mapper)
        discovery.deferred |= samples.deferred
        set_planner = FileSetPlanner(
            self.recorded, self._recorded_samples, self.source_options, csv_options, metadata.csv_schema
        )
        set_discovery, plan = set_planner.create_plan(
            discovery,
            samples,
            self.hash_shards,
            self._bind_find_deleted(discovery),
            prune=settings.prune,
            force=settings.rebuild,
        )
        plan.classes = classes
        return set_discovery, plan

    def _bind_find_deleted(self, discovery: Discovery) -> FindDeleted:
        urls = (*discovery.shards, *(directory.url for directory in discovery.media_directories))
        return partial(_find_deleted, set(map(get_origin, urls)), self.source_options)


def _validate_rebuild(plan: Plan, recorded: Collection[str], dataset: str) -> None:
    omitted_urls = set(recorded).difference(plan.to_convert, plan.to_prune)
    if omitted_urls:
        raise DatasetError(
            f"A rebuild converts every source of {normalize_url(dataset)}, but this run leaves out "
            f"{format_list(sorted(omitted_urls))}. Add them to the sources, or add --prune if they have "
            "been deleted."
        )


def _merge_classes(classes: Sequence[str], other_classes: Sequence[str], other_url: str) -> list[str]:
    conflict = find_class_conflict(classes, other_classes)
    if conflict:
        class_index, name, other_name = conflict
        raise UsageError(
            f"cls {class_index} is {name!r} here, but {other_name!r} in {other_url}, and a class never "
            "changes its number. Ingest into a new dataset."
        )
    return [*classes, *other_classes[len(classes) :]]


def _find_deleted(
    listed_origins: Collection[str], options: StorageOptions | None, urls: Sequence[str]
) -> list[str]:
    """Return those of `urls` that do not exist.

    A store that this run does not list may be permanently unreachable. Its files then count as existing.
    """

    def is_deleted(url: str) -> bool:
        try:
            # Two requests, since one spurious "not found" would let a copy replace its original.
            return not (find_file(url, options) or find_file(url, options))
        except ShardmillError:
            if get_origin(url) in listed_origins and not is_http(url):
                raise
            return False

    return list(compress(urls, map_concurrently(is_deleted, urls)))
