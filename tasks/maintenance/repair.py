"""Convert recorded shards again, and publish them only if they reproduce the recorded rows.

The same source and settings can produce different rows: a transform can read a file, and format 1 parsed some
sources differently. So the checksums of the new blocks are compared with the recorded ones.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import override

import msgspec

from shardmill.discover.discovery import Discovery
from shardmill.errors import DatasetError, StorageError, UsageError
from shardmill.format.root import Root
from shardmill.format.root_lookup import find_root
from shardmill.phrases import format_list
from shardmill.storage.file import StorageOptions
from shardmill.storage.store import Store
from shardmill.storage.urls import is_http, split_query
from shardmill.table.pending_version import PendingVersion
from shardmill.table.records import Catalog
from shardmill.table.segments import ChangeSet, StoredShard
from shardmill.tasks.commit.outcome import find_failure, merge_results
from shardmill.tasks.config.media_revision import describe_outdated_media
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.config.transform import Transform
from shardmill.tasks.conversion.base_version import BaseVersion
from shardmill.tasks.conversion.checkpoints import CheckpointIndex, ConversionResult
from shardmill.tasks.executors.executor import Executor
from shardmill.tasks.pipeline import Pipeline
from shardmill.tasks.planning.compare import Plan
from shardmill.tasks.planning.recorded_sources import RecordedSources
from shardmill.tasks.progress import Observer
from shardmill.tasks.report import Report
from shardmill.tasks.strategy import RunContext, RunStrategy


@dataclass(frozen=True)
class RepairOptions:
    """The caller's inputs to a repair. A dataset is untrusted, so only functions that are named here run.

    Attributes:
        transform: The transform that the dataset was converted with.
        reader: The custom reader that it was converted with.
        source_options: The fsspec options of the sources.
    """

    transform: Transform | None = None
    reader: str | None = None
    source_options: StorageOptions | None = None


def repair_sources(
    store: Store, urls: Collection[str], options: RepairOptions, executor: Executor, observer: Observer
) -> Report:
    """Convert shards again with the stored settings, and commit them as a new version.

    Args:
        store: The dataset's store.
        urls: The shards to convert. Shards that share a chunk with one of them are converted too.
        options: The functions that may run, and the sources' options.
        executor: Runs the parallel work.
        observer: Receives stages, progress and warnings.

    Returns:
        The report of the run.

    Raises:
        UsageError: If the dataset's transform or reader is not named in `options`.
        DatasetError: If a source or the code has changed, or the new rows differ from the recorded ones.
        NotFoundError: If a source is missing.
    """
    settings = _restore_settings(store, urls)
    _validate_named_function("reader", settings.reader, options.reader)
    if settings.transform:
        named_function = options.transform.function if options.transform else None
        _validate_named_function("transform", settings.transform.function, named_function)
    if settings.transform and options.transform:
        transform = settings.transform.with_function_of(options.transform)
        settings = settings.model_copy(update={"transform": transform})
    return Pipeline(settings, store, executor, observer, options.source_options, RepairStrategy()).run()


class RepairStrategy(RunStrategy):
    """Converts the recorded shards that `settings.sources` names, and compares them with their records.

    It loads no checkpoints, because one could reference the damaged chunk.
    """

    operation = "repair"
    reproduces_rows = True

    @override
    def plan_shards(self, context: RunContext, base: BaseVersion) -> tuple[Discovery, Plan]:
        assert base.root
        media_cause = describe_outdated_media(base.root.settings)
        if media_cause:
            raise _create_repair_error(media_cause)
        if not base.has_compatible_settings:
            raise _create_repair_error(
                "The code of its reader or transform, a file that it depends on, or its tokenizer has "
                "changed. Restore the original."
            )
        recorded = context.catalog.read_version_records(base.root)
        requested_urls = set(base.settings.sources)
        sources = RecordedSources(
            context.converter.hash_shards, context.source_options, csv_options=base.settings.csv
        )
        try:
            shards = sources.locate_all([record for url, record in recorded.items() if url in requested_urls])
        except (DatasetError, StorageError) as error:
            failed_urls = [url for url in base.settings.sources if url in str(error)]
            redacted_urls = [url for url in failed_urls if is_http(url) or split_query(url)[1]]
            if not redacted_urls:
                raise
            raise _create_repair_error(
                f"{format_list(redacted_urls)} cannot be fetched as it was ingested. It needs a query or a "
                "password, which are never stored, or it has changed or is unreachable."
            ) from None
        return Discovery(shards), Plan(recorded, dict(shards))

    @override
    def convert_shards(
        self, context: RunContext, base: BaseVersion, plan: Plan
    ) -> dict[str, list[ConversionResult]]:
        assert base.root
        converter = context.converter
        old_shards = _read_sharing_shards(context.catalog, base.root, plan.to_convert)
        compares_content = _can_change_values(base)
        unmatched_shards = plan.to_convert
        results: dict[str, list[ConversionResult]] = {}
        # A shard was stored either with its own types or, by an append, cast to the dataset's. Try both.
        empty_base = replace(base, root=msgspec.structs.replace(base.root, segments=[]))
        for candidate_base in (empty_base, base):
            results |= converter.convert_shards(candidate_base, list(unmatched_shards.values()))
            # No later conversion may reuse a result that fails the comparison.
            converter.checkpoints.delete_published(lambda _: True)
            converter.checkpoints = CheckpointIndex(context.catalog.store)
            for url in unmatched_shards:
                failure = find_failure(results[url])
                if failure:
                    raise _create_repair_error(f"`shardmill ingest` would reject {url}: {failure}")
            unmatched_shards = {
                url: shard
                for url, shard in unmatched_shards.items()
                if not _is_reproduced(old_shards[url], merge_results(results[url]), compares_content)
            }
        if unmatched_shards:
            raise _create_repair_error(
                f"Converting {format_list(unmatched_shards)} again does not give the counts, types and "
                "checksums that the dataset records. A transform may return different results now, or an "
                "older release wrote the rows."
            )
        return results


def _restore_settings(store: Store, urls: Collection[str]) -> Settings:
    root = find_root(store)
    shards = _read_sharing_shards(Catalog(store), root, urls)
    stored_settings = dict(root.settings)
    # The root has only the last run's compression, and "auto" chooses differently once a dataset has moved.
    codecs = {shard.conversion.codec for shard in shards.values() if shard.record.converted_row_count}
    if len(codecs) == 1 and all(codecs):
        stored_settings["compression"] = codecs.pop()
    return Settings.restore(
        stored_settings,
        sources=list(shards),
        dataset=store.url,
        parallel_shards="append",
        max_rejected_rows="100%",
        max_dropped_rows="100%",
    )


def _validate_named_function(setting: str, stored_function: object, named_function: object) -> None:
    if stored_function and stored_function != named_function:
        raise UsageError(
            f'Its rows went through the {setting} "{stored_function}", and a repair runs only code that you '
            f"name. If that is your own function, name it with --{setting}."
        )


def _read_sharing_shards(catalog: Catalog, root: Root, urls: Collection[str]) -> dict[str, StoredShard]:
    """Return the shards of `urls`, and those that share a chunk with one of them."""
    return {
        url: shard
        for group in PendingVersion(catalog, root, ChangeSet()).read_shard_groups(urls)
        for url, shard in group.items()
        if url in urls or shard.record.row_count
    }


def _can_change_values(base: BaseVersion) -> bool:
    """If not, different checksums only mean that another release of Arrow wrote the blocks."""
    settings = base.settings
    if any((settings.reader, settings.transform, settings.resize, settings.tokenize, base.flat_tensors)):
        return True
    return any(rule.store for rule in settings.columns.values())


def _is_reproduced(old_shard: StoredShard, new_shard: StoredShard, compares_content: bool) -> bool:
    """The checksums cover the values, and the shape digest their counts, names and types."""
    old_digests = old_shard.conversion
    new_digests = new_shard.conversion
    if old_digests.shape != new_digests.shape:
        return False
    return not compares_content or old_digests.content == new_digests.content


def _create_repair_error(cause: str) -> DatasetError:
    return DatasetError(
        f"{cause}\nNothing was published. To keep the same rows, restore the damaged files from a copy. To "
        "convert every source again, run the dataset's `shardmill ingest` command with --rebuild."
    )
