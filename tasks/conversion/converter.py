"""Split shards into jobs, run those that no checkpoint covers on the executor, and gather the results."""

import math
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from shardmill.discover.media_files.file_sets import get_first_file_url
from shardmill.discover.shard import Shard
from shardmill.errors import BadShardError, UsageError
from shardmill.format.root import DATASET_FORMAT
from shardmill.sizes import MiB
from shardmill.storage.store import Store
from shardmill.storage.urls import normalize_url
from shardmill.table.commit import CLOCK_FILE, read_store_time, validate_put_if_absent
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.conversion.base_version import BaseVersion
from shardmill.tasks.conversion.checkpoints import (
    CheckpointConditions,
    CheckpointIndex,
    ConversionCheckpoint,
    ConversionResult,
    create_empty_record,
    write_checkpoints,
)
from shardmill.tasks.conversion.job_groups import estimate_cost, group_jobs, split_group
from shardmill.tasks.conversion.jobs import (
    ConversionContext,
    ConversionJob,
    convert_group,
    create_failed_result,
    hash_group,
)
from shardmill.tasks.conversion.progress_tracker import ProgressTracker
from shardmill.tasks.executors.executor import Executor, WorkerKilledError
from shardmill.tasks.progress import Observer
from shardmill.tasks.readers.reading import load_reader
from shardmill.tasks.transforms.tokens.encoder import EngineMismatchError
from shardmill.tasks.transforms.tokens.files import get_downloads
from shardmill.tasks.validation.column_names import validate_column_names
from shardmill.threads import map_concurrently

SPAN_BYTES = 128 * MiB
"""A larger shard is split, if its format allows. It is fixed, so chunks do not depend on `workers`."""

_MAX_PENDING_SPLITS = 256

_MOUNT_DEPTH = 4
"""Files whose directories share this many leading path components are assumed to be on one mount."""
_MAX_MOUNT_SAMPLE_COUNT = 16

_CRASH_FAILURE = (
    "it repeatedly crashed its worker, or exhausted the worker's memory. Check the file and the transform."
)


class Converter:
    """Converts and hashes shards for one run. It keeps the results, so that a retry repeats no valid work.

    Args:
        store: The dataset's store.
        settings: The run's settings.
        executor: Runs the jobs.
        observer: Receives progress and warnings.

    Attributes:
        checkpoints: The results of earlier runs, once loaded, and those of this one.
        converted_sizes: The size of each shard that this run has converted itself, by URL.
        new_results: The results of the jobs that this run has executed.
    """

    def __init__(self, store: Store, settings: Settings, executor: Executor, observer: Observer) -> None:
        self.checkpoints = CheckpointIndex(store)
        self.converted_sizes: dict[str, int] = {}
        self.new_results: list[ConversionResult] = []
        self._store = store
        self._settings = settings
        self._executor = executor
        self._observer = observer
        self._uses_second_engine = bool(settings.tokenize)

    def convert_shards(self, base: BaseVersion, shards: Sequence[Shard]) -> dict[str, list[ConversionResult]]:
        """Convert the shards that have no reusable checkpoint.

        Args:
            base: The version that the results will be added to.
            shards: The shards to return results for.

        Returns:
            For each shard's URL, the results of its jobs in row order. A rejected shard has a `failure`.

        Raises:
            ClusterError: If the workers cannot run the jobs.
            StorageError: If a source cannot be read, or the dataset cannot be written.
        """
        jobs = _create_jobs(shards)
        self.checkpoints.drop_incomplete(shards)
        try:
            self._run_missing_jobs(base, jobs)
        except EngineMismatchError as error:
            # The shards whose own samples matched are unreliable too.
            self._observer.warn(f"{error} Converting again with tokenizers alone, which is slower.")
            self._uses_second_engine = False
            self._run_missing_jobs(base, jobs)
        results_by_url: dict[str, list[ConversionResult]] = {}
        for job in jobs:
            result = self._find_reusable_result(base, job)
            assert result, f"{job} has no checkpoint"
            results_by_url.setdefault(job.shard.url, []).append(result)
        return results_by_url

    def hash_shards(self, shards: Sequence[Shard]) -> dict[str, str]:
        """Compute content hashes. They are checkpointed, so that a touched file is read once, not each run.

        Args:
            shards: The shards to hash.

        Returns:
            The hashes by URL. Unreadable shards are omitted, and conversion reports their errors.
        """
        known_hashes = {}
        for shard in shards:
            content_hash = load_reader(shard.format).get_listed_hash(shard)
            if content_hash is None:
                content_hash = self.checkpoints.get_content_hash(shard)
            if content_hash is not None:
                known_hashes[shard.url] = content_hash
        unhashed_shards = [shard for shard in shards if shard.url not in known_hashes]
        if not unhashed_shards:
            return known_hashes
        new_hashes = self._compute_hashes(unhashed_shards)
        results = [
            _create_hash_result(shard, new_hashes[shard.url])
            for shard in unhashed_shards
            if shard.url in new_hashes and shard.file.change_token
        ]
        if results and not self._settings.dry_run:
            self.checkpoints.add_file(*write_checkpoints(self._store, results))
        return known_hashes | new_hashes

    def _compute_hashes(self, shards: Sequence[Shard]) -> dict[str, str]:
        jobs = [ConversionJob(shard) for shard in shards]
        self._executor.validate_paths_visible(_sample_mount_paths(jobs))
        work_nbytes = sum(map(estimate_cost, jobs))
        groups = group_jobs(jobs, self._executor.get_parallelism(work_nbytes))
        hashes: dict[str, str] = {}
        with suppress(WorkerKilledError):
            for _, group_hashes in self._executor.map_unordered(
                hash_group, groups, work_nbytes=work_nbytes, split_item=split_group
            ):
                hashes |= group_hashes
        return hashes

    def _find_reusable_result(self, base: BaseVersion, job: ConversionJob) -> ConversionResult | None:
        for result in self.checkpoints.get_results(job.shard):
            conditions = result.checkpoint.conditions
            if conditions and conditions.uses_second_engine and not self._uses_second_engine:
                continue
            if result.checkpoint.row_groups == job.row_groups and base.can_reuse(result):
                return result
        return None

    def _run_missing_jobs(self, base: BaseVersion, all_jobs: list[ConversionJob]) -> None:
        jobs = [job for job in all_jobs if self._find_reusable_result(base, job) is None]
        if not jobs:
            return
        validate_put_if_absent(self._store)
        context = self._create_context(base)
        self._executor.validate_paths_visible([self._store.get_url(CLOCK_FILE), *_sample_mount_paths(jobs)])
        tracker = ProgressTracker(self._observer, jobs)
        work_nbytes = math.inf if context.may_be_slow else sum(map(estimate_cost, jobs))
        groups = group_jobs(jobs, self._executor.get_parallelism(work_nbytes))
        try:
            for group, checkpoint_files in self._executor.map_unordered(
                convert_group,
                groups,
                context,
                work_nbytes=work_nbytes,
                split_item=split_group,
                on_progress=tracker.update_group,
            ):
                results = [result for file in checkpoint_files for result in self.checkpoints.add_file(*file)]
                if not self.new_results and len(groups) > 1:
                    self._warn_of_unseen_columns(base, results)
                self.new_results += results
                tracker.finish_group(group, results)
        except WorkerKilledError as error:
            for group in error.items:
                failures = [create_failed_result(job, context.conditions, _CRASH_FAILURE) for job in group]
                self.checkpoints.add_results(failures)
                tracker.finish_group(group, [])
        self.converted_sizes |= {job.shard.url: job.shard.file.size or 0 for job in jobs}

    def _create_context(self, base: BaseVersion) -> ConversionContext:
        conditions = CheckpointConditions(
            format=DATASET_FORMAT,
            settings_fingerprint=base.fingerprint,
            compression=self._settings.compression,
            schema_digest=base.schema_digest,
            start_time=max(read_store_time(self._store), base.cutoff),
            uses_second_engine=self._uses_second_engine,
        )
        # Workers do not need the sources, which may be numerous and hold signatures.
        settings = base.settings.model_copy(update={"sources": []})
        return ConversionContext(
            self._store, settings, base.existing_columns, base.flat_tensors, conditions, get_downloads()
        )

    def _warn_of_unseen_columns(self, base: BaseVersion, results: list[ConversionResult]) -> None:
        """A later shard may have the column, so a misspelt name becomes an error only after the last one."""
        seen_columns = {name for result in results for name in result.checkpoint.seen_columns}
        try:
            validate_column_names(base.settings, seen_columns, base.existing_columns)
        except UsageError as error:
            self._observer.warn(f"So far, {error} Unless a later shard has it, the run will fail.")


def _create_jobs(shards: Sequence[Shard]) -> list[ConversionJob]:
    large_shards = [shard for shard in shards if (shard.file.size or 0) > SPAN_BYTES]
    job_lists = map_concurrently(_create_span_jobs, large_shards, max_pending=_MAX_PENDING_SPLITS)
    span_jobs = dict(zip(large_shards, job_lists, strict=True))
    return [job for shard in shards for job in span_jobs.get(shard) or [ConversionJob(shard)]]


def _create_span_jobs(shard: Shard) -> list[ConversionJob]:
    try:
        spans = load_reader(shard.format).split_shard(shard, SPAN_BYTES)
    except BadShardError:
        return []  # The worker gets the same error, and rejects the shard.
    return [ConversionJob(shard, span) for span in spans]


def _create_hash_result(shard: Shard, content_hash: str) -> ConversionResult:
    record = msgspec.structs.replace(create_empty_record(shard), content_hash=content_hash)
    return ConversionResult(ConversionCheckpoint(record))


def _sample_mount_paths(jobs: Sequence[ConversionJob]) -> list[str]:
    """Return one file from each of a few top-level directories, to represent its mount."""
    urls_by_directory = {}
    for job in jobs:
        shard = job.shard
        url = normalize_url(shard.file.access_url) if shard.table_entry else get_first_file_url(shard.url)
        directory_components = url.split("/")[:-1]
        urls_by_directory[tuple(directory_components[:_MOUNT_DEPTH])] = url
    return list(urls_by_directory.values())[:_MAX_MOUNT_SAMPLE_COUNT]
