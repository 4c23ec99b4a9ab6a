"""Build a run's report, stage by stage. Each function returns a new report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow.compute as pc

from shardmill.discover.discovery import Discovery
from shardmill.format.columns import Columns
from shardmill.format.manifest import parse_columns
from shardmill.format.types import format_type, list_json_fields
from shardmill.table.chunk_entries import iter_chunk_tables
from shardmill.table.records import ShardRecord
from shardmill.table.segments import ChangeSet, StoredShard, list_chunks
from shardmill.tasks.commit.metadata import VersionMetadata
from shardmill.tasks.commit.outcome import ConversionOutcome
from shardmill.tasks.conversion.base_version import BaseVersion
from shardmill.tasks.planning.compare import Plan
from shardmill.tasks.report import Report
from shardmill.tasks.validation.schema_changes import find_schema_changes


def build_plan_report(dataset_url: str, base: BaseVersion, discovery: Discovery, plan: Plan) -> Report:
    """Build the report of the plan stage.

    Args:
        dataset_url: The dataset's URL, without credentials.
        base: The version that was planned on.
        discovery: The listing of the sources.
        plan: The plan.

    Returns:
        The report, which is final for a dry run.
    """
    return Report(
        dataset=dataset_url,
        version=base.root.version if base.root else None,
        dry_run=base.settings.dry_run,
        rows=base.root.row_count if base.root else 0,
        shards_skipped=len(discovery.shards) - len(plan.to_convert),
        plan=plan.list_actions() | {"emptied": [], "exclude": sorted(discovery.excluded)},
        ignored=sorted(discovery.ignored),
        waiting=discovery.deferred,
    )


def add_conversion(
    report: Report, discovery: Discovery, outcome: ConversionOutcome, converted_sizes: Mapping[str, int]
) -> Report:
    """Add the counts of the convert stage.

    Args:
        report: The report of the plan stage.
        discovery: The listing of the sources.
        outcome: The converted plan.
        converted_sizes: The size of each shard that the run has read itself, by URL.

    Returns:
        The extended report.
    """
    converted_urls = (converted_sizes.keys() & discovery.shards.keys()) - outcome.failures.keys()
    new_shards = outcome.changes.new_shards.values()
    checkpoints = [result.checkpoint for result in outcome.results if result.checkpoint.skipped_count]
    actions = report.plan | {
        "vanished": [url for url in report.plan["vanished"] if url not in outcome.changes.removed_keys],
        "replace": sorted(set(report.plan["replace"]) - set(outcome.emptied)),
        "emptied": list(outcome.emptied),
    }
    return replace(
        report,
        shards_converted=len(converted_urls),
        shards_rejected=len(outcome.failures),
        shards_skipped=len(discovery.shards) - len(converted_urls) - len(outcome.failures),
        shards_resumed=sum(shard.record.url not in converted_urls for shard in new_shards),
        bytes_read=sum(converted_sizes.values()),
        rows_rejected=outcome.rejected_count,
        rows_dropped=outcome.dropped_count,
        rejects_by_reason=outcome.reason_counts,
        rejected_shards=dict(outcome.failures),
        members_skipped=sum(checkpoint.skipped_count for checkpoint in checkpoints),
        skipped_members={
            checkpoint.record.url: list(checkpoint.skipped_examples) for checkpoint in checkpoints
        },
        plan=actions,
    )


def add_metadata(
    report: Report, outcome: ConversionOutcome, changes: ChangeSet, metadata: VersionMetadata
) -> Report:
    """Add the row counts and the schema changes of the next version.

    Args:
        report: The report so far.
        outcome: The converted plan.
        changes: The changes after de-duplication.
        metadata: The metadata of the next version.

    Returns:
        The extended report.
    """
    columns = metadata.columns
    old_columns = metadata.base.existing_columns or Columns.merge([])
    new_columns: dict[str, str] = {}
    changed_columns: dict[str, str] = {}
    for change in find_schema_changes(old_columns, columns):
        if change.change_type == "new":
            new_columns[change.column] = format_type(columns.schema.field(change.column).type)
        else:
            changed_columns[change.column] = change.description
    converted_shards = [changes.new_shards[shard_key] for shard_key in outcome.changes.new_shards]
    return replace(
        report,
        rows_added=metadata.summary["rows_added"],
        rows_removed=metadata.summary["rows_removed"],
        rows_duplicate=metadata.summary["rows_duplicate"],
        rows_deleted=metadata.summary["rows_deleted"],
        new_columns=new_columns,
        changed_columns=changed_columns,
        removed_columns=[name for name in old_columns.schema.names if name not in columns.element_specs],
        json_columns=list_json_fields(columns.schema),
        missing_fields=_count_missing_values(converted_shards, columns),
        duplicates=_find_identical_sources(outcome.plan.recorded, outcome.changes),
    )


def _count_missing_values(shards: Sequence[StoredShard], columns: Columns) -> dict[str, int]:
    """Return, for each column, the number of rows of `shards` in which it is absent or null."""
    chunks = list_chunks(shards)
    row_counts = Counter[str]()
    for chunk in chunks:
        row_counts[chunk.columns] += chunk.row_count
    missing_counts = Counter[str]()
    for stored, row_count in row_counts.items():
        absent_names = columns.element_specs.keys() - parse_columns(stored).element_specs.keys()
        missing_counts.update(dict.fromkeys(absent_names, row_count))
    for table in iter_chunk_tables(chunks):
        statistics = table["statistics"].combine_chunks().flatten()
        is_top_level = pc.equal(pc.list_value_length(statistics.field("field")), 0)
        statistics = statistics.filter(pc.and_(pc.greater(statistics.field("nulls"), 0), is_top_level))
        names = statistics.field("column").to_pylist()
        for name, null_count in zip(names, statistics.field("nulls").to_pylist(), strict=True):
            missing_counts[name] += null_count
    return {name: missing_counts[name] for name in columns.schema.names if missing_counts[name]}


def _find_identical_sources(old_records: Mapping[str, ShardRecord], changes: ChangeSet) -> list[list[str]]:
    """Return the groups of sources with equal content to which `changes` adds a source."""
    new_records = {shard_key: shard.record for shard_key, shard in changes.new_shards.items()}
    urls_by_hash: dict[str, list[str]] = {
        record.content_hash: [] for record in new_records.values() if record.read_count
    }
    for shard_key, record in {**old_records, **changes.updated_records, **new_records}.items():
        if record.content_hash in urls_by_hash and shard_key not in changes.removed_keys:
            urls_by_hash[record.content_hash].append(record.url)
    return [urls for urls in urls_by_hash.values() if len(urls) > 1]
