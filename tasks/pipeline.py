"""The stages of a run, in order: plan, convert, deduplicate, validate, commit.

Only the commit changes what readers see. If a concurrent writer invalidates a run, a stage raises
`CommitConflictError`. All stages then run again on the new version, and reuse the conversion checkpoints.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from shardmill.discover.discovery import Discovery
from shardmill.errors import CorruptionError, ShardmillError, StorageError, UsageError
from shardmill.format.root_lookup import find_newest_root
from shardmill.storage.file import StorageOptions
from shardmill.storage.store import Store
from shardmill.storage.urls import is_http, redact_url
from shardmill.table.pending_version import PendingVersion
from shardmill.table.records import Catalog, ShardRecord
from shardmill.table.rejects import update_unpublished_rejects
from shardmill.table.segments import ChangeSet, StoredShard
from shardmill.tasks.commit import report_builder
from shardmill.tasks.commit.conflicts import detect_garbage_collection, rebase_outcome, retry_on_conflict
from shardmill.tasks.commit.metadata import build_metadata
from shardmill.tasks.commit.outcome import ConversionOutcome, build_outcome, merge_results
from shardmill.tasks.commit.publishing import find_superseded_files, publish_version
from shardmill.tasks.commit.validation import validate_outcome
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.conversion.base_version import BaseVersion
from shardmill.tasks.conversion.converter import Converter
from shardmill.tasks.dedup.deduplicator import DeduplicationResult, Deduplicator
from shardmill.tasks.dedup.row_finder import RowFinder
from shardmill.tasks.executors.auto_executor import AutoExecutor
from shardmill.tasks.executors.executor import Executor
from shardmill.tasks.planning.recorded_sources import RecordedSources
from shardmill.tasks.progress import Observer
from shardmill.tasks.report import Report, RunFailedError
from shardmill.tasks.rewrite.rewriter import ChunkRewriter
from shardmill.tasks.runs import ConvertedRun, DeduplicatedRun, PlannedRun, ValidatedRun
from shardmill.tasks.strategy import IngestStrategy, RunContext, RunStrategy
from shardmill.tasks.transforms.fingerprint import build_stored_settings


def ingest(
    settings: Settings,
    *,
    executor: Executor | None = None,
    observer: Observer | None = None,
    options: StorageOptions | None = None,
    source_options: StorageOptions | None = None,
) -> Report:
    """Bring a dataset up to date with its sources.

    Args:
        settings: The sources, the dataset and the conversion settings.
        executor: Runs the parallel work, and is left open. By default, one is created from `settings`.
        observer: Receives stages, progress and warnings.
        options: The fsspec options of the dataset.
        source_options: The fsspec options of the sources. Defaults to `options`.

    Returns:
        The report of the run.

    Raises:
        RunFailedError: If the data exceeds a limit or violates a rule.
        UsageError: If a setting is invalid.
        StorageError: If a file cannot be read or written, or the commit fails.
    """
    observer = observer or Observer()
    with ExitStack() as stack:
        if executor is None:
            executor = stack.enter_context(
                AutoExecutor(
                    settings.workers,
                    settings.scheduler,
                    settings.cluster,
                    settings.cluster_options,
                    observer,
                    runs_user_code=settings.calls_user_function,
                )
            )
        return Pipeline(settings, Store(settings.dataset, options), executor, observer, source_options).run()


class Pipeline:
    """The stages of one run. Each takes the previous stage's result, and does not modify it.

    The instance holds only caches, such as checkpoints and rewritten chunks, so reuse it after a conflict.
    It is not thread-safe. Any stage can raise `CommitConflictError`: start again from `plan` then.

    Args:
        settings: The sources, the dataset and the conversion settings.
        store: The dataset's store.
        executor: Runs the parallel work. The caller closes it.
        observer: Receives stages, progress and warnings.
        source_options: The fsspec options of the sources. Defaults to those of `store`.
        strategy: Selects and converts the shards. Defaults to `IngestStrategy`.

    Raises:
        UsageError: If the dataset has an HTTP URL, which is read-only.
    """

    def __init__(
        self,
        settings: Settings,
        store: Store,
        executor: Executor,
        observer: Observer,
        source_options: StorageOptions | None = None,
        strategy: RunStrategy | None = None,
    ) -> None:
        if is_http(settings.dataset):
            raise UsageError(
                f"Cannot write to {redact_url(settings.dataset)}: HTTP is read-only. "
                "Set dataset to a directory or a bucket."
            )
        self._settings = settings
        self._store = store
        self._observer = observer
        self._strategy = strategy or IngestStrategy()
        self._catalog = Catalog(store)
        self._converter = Converter(store, settings, executor, observer)
        self._rewriter = ChunkRewriter(store, executor)
        self._row_finder = RowFinder(store, executor)
        if source_options is None:
            source_options = store.options
        self._context = RunContext(settings, self._catalog, self._converter, executor, source_options)
        self._start_time = time.monotonic()

    def run(self) -> Report:
        """Run all stages through `Observer.run_stage`, and again after each conflict.

        Returns:
            The final report.

        Raises:
            CommitFailedError: If conflicts persist. The errors of the stages propagate too.
        """
        return retry_on_conflict(self._run_stages)

    def plan(self) -> PlannedRun:
        """Compare the sources with the newest version.

        Returns:
            The shards to convert, rename and prune.

        Raises:
            DatasetError: If the dataset was converted with different settings.
        """
        base = BaseVersion(find_newest_root(self._store), self._settings, self._stored_settings)
        if base.root:
            base.root.validate_features(self._store.url, "write")
        with detect_garbage_collection(self._store, base):
            discovery, plan = self._strategy.plan_shards(self._context, base)
        report = report_builder.build_plan_report(self._store.url, base, discovery, plan)
        return PlannedRun(base, discovery, plan, self._add_elapsed_time(report))

    def convert(self, planned: PlannedRun) -> ConvertedRun:
        """Convert the planned shards that have no checkpoint, and enforce the limits on lost rows.

        The limits are enforced here so that a run that exceeds them rewrites no chunks.

        Args:
            planned: The result of `plan`.

        Returns:
            The converted shards. A dry run has none.

        Raises:
            RunFailedError: If too many rows or shards were rejected or dropped.
            UsageError: If a setting names a column that no row has.
        """
        if self._settings.dry_run:
            return ConvertedRun(planned, ConversionOutcome(planned.plan), (), planned.report)
        self._converter.new_results.clear()
        with detect_garbage_collection(self._store, planned.base):
            results = self._strategy.convert_shards(self._context, planned.base, planned.plan)
        outcome = build_outcome(planned.plan, results, self._settings.prune)
        report = report_builder.add_conversion(
            planned.report, planned.discovery, outcome, self._converter.converted_sizes
        )
        new_results = tuple(self._converter.new_results)
        converted = ConvertedRun(planned, outcome, new_results, self._add_elapsed_time(report))
        with self._handle_failure(converted):
            validate_outcome(planned.base, outcome, self._store)
        return converted

    def deduplicate(self, converted: ConvertedRun) -> DeduplicatedRun:
        """Drop duplicate and deleted rows, relative to the newest version.

        Args:
            converted: The result of `convert`.

        Returns:
            The final changes to the dataset's shards.

        Raises:
            RunFailedError: If `unique` is violated, or more than `max_lost_values` would be lost.
        """
        planned = converted.planned
        outcome = converted.outcome
        if not outcome.has_changes:
            return DeduplicatedRun(
                converted, planned.base, DeduplicationResult(ChangeSet()), converted.report
            )
        with self._handle_failure(converted):
            # Conversion can take hours, and de-duplication against an outdated version would be discarded.
            base = rebase_outcome(self._catalog, planned.base, outcome, find_newest_root(self._store))
            self._rewriter.discard_expired(base.root)
            deduplicator = Deduplicator(
                self._context.executor,
                self._rewriter,
                self._row_finder,
                partial(self._reconvert_shards, base, planned.discovery),
                self._strategy.reproduces_rows,
            )
            result = deduplicator.drop_duplicate_and_deleted_rows(
                PendingVersion(self._catalog, base.root, outcome.changes),
                base.settings,
                base.root.deletions if base.root else [],
            )
        report = replace(converted.report, values_lost=result.lost_value_count)
        return DeduplicatedRun(converted, base, result, self._add_elapsed_time(report))

    def validate(self, deduplicated: DeduplicatedRun) -> ValidatedRun:
        """Compute and check the schema and the other metadata of the next version.

        Args:
            deduplicated: The result of `deduplicate`.

        Returns:
            A run that is ready to commit, whose schema and new rows can be inspected.

        Raises:
            RunFailedError: If the shards' column types have no union.
            UsageError: If a key column is missing, or upstream datasets use different tokenizers.
        """
        converted = deduplicated.converted
        if not converted.outcome.has_changes:
            return ValidatedRun(deduplicated, None, self._store, deduplicated.report)
        base = deduplicated.base
        changes = deduplicated.result.changes
        with self._handle_failure(converted):
            metadata = build_metadata(
                self._catalog, base, converted.outcome, changes, self._strategy.reproduces_rows
            )
        report = report_builder.add_metadata(deduplicated.report, converted.outcome, changes, metadata)
        return ValidatedRun(deduplicated, metadata, self._store, self._add_elapsed_time(report))

    def commit(self, validated: ValidatedRun) -> Report:
        """Publish the next version. It adds no rows other than those of `validated.read_new_rows()`.

        Args:
            validated: The result of `validate`.

        Returns:
            The final report. A dry run, or a run without changes, publishes nothing.

        Raises:
            CommitConflictError: If a concurrent writer has invalidated the run.
            OutcomeUnknownError: If the store stopped responding during the commit.
        """
        report = validated.report
        if self._settings.dry_run:
            return report
        converted = validated.deduplicated.converted
        outcome = converted.outcome
        if validated.metadata is not None:
            changes = validated.deduplicated.result.changes
            superseded = find_superseded_files(
                converted.planned.base.root, converted.new_results, outcome.changes, changes
            )
            with self._handle_failure(converted):
                root, metadata = publish_version(
                    self._catalog, self._strategy.operation, outcome, changes, validated.metadata, superseded
                )
            if metadata is not validated.metadata:
                report = report_builder.add_metadata(report, outcome, changes, metadata)
            report = replace(report, published=True, version=root.version, rows=root.row_count)
        discovery = converted.planned.discovery
        with suppress(StorageError):  # The version is already committed, and gc deletes the leftover files.
            rejects = outcome.list_unpublished_rejects(is_committed=True)
            update_unpublished_rejects(self._store, rejects, discovery.is_in_scope)
            if report.published:
                self._converter.checkpoints.delete_published(discovery.is_listed)
        return self._add_elapsed_time(report)

    @cached_property
    def _stored_settings(self) -> dict[str, Any]:
        """Cached, because it reads the transform's code and the tokenizer."""
        return build_stored_settings(self._settings)

    def _run_stages(self) -> Report:
        run_stage = self._observer.run_stage
        planned = run_stage("plan", self.plan)
        if self._settings.dry_run:
            return planned.report
        converted = run_stage("convert", partial(self.convert, planned))
        deduplicated = run_stage("deduplicate", partial(self.deduplicate, converted))
        validated = run_stage("validate", partial(self.validate, deduplicated))
        return run_stage("commit", partial(self.commit, validated))

    def _add_elapsed_time(self, report: Report) -> Report:
        return replace(report, seconds=round(time.monotonic() - self._start_time, 3))

    @contextmanager
    def _handle_failure(self, converted: ConvertedRun) -> Iterator[None]:
        """If the data fails a check, record the run's rejects and attach its report to the error."""
        planned = converted.planned
        try:
            with detect_garbage_collection(self._store, planned.base):
                yield
        except CorruptionError, StorageError:
            raise
        except ShardmillError as error:
            rejects = converted.outcome.list_unpublished_rejects(is_committed=False)
            update_unpublished_rejects(self._store, rejects, planned.discovery.is_in_scope)
            if isinstance(error, UsageError):
                raise
            raise RunFailedError(str(error), self._add_elapsed_time(converted.report)) from None

    def _reconvert_shards(
        self, base: BaseVersion, discovery: Discovery, records: Sequence[ShardRecord]
    ) -> dict[str, StoredShard]:
        """Convert those recorded shards whose sources are unchanged, and return them by URL."""
        # An earlier run accepted their rejected rows, so no limit applies.
        settings = base.settings.model_copy(update={"max_rejected_rows": "100%"})
        sources = RecordedSources(
            self._converter.hash_shards, self._context.source_options, discovery.shards, settings.csv
        )
        shards = list(sources.locate_unchanged(records).values())
        results_by_url = self._converter.convert_shards(replace(base, settings=settings), shards)
        return {
            url: merge_results(results)
            for url, results in results_by_url.items()
            if not any(result.checkpoint.failure for result in results)
        }
