"""Check the outcome of a conversion: its row accounting, and the limits on rejected and dropped rows."""

from collections.abc import Iterable

from shardmill.discover.parallel_shards import ShardSignature, ShardSummary, validate_no_parallel_shards
from shardmill.errors import ShardmillError
from shardmill.phrases import format_count, format_list
from shardmill.storage.store import Store
from shardmill.storage.urls import normalize_url
from shardmill.table.records import ShardRecord
from shardmill.tasks.commit.format_1 import read_format_1_summaries
from shardmill.tasks.commit.outcome import ConversionOutcome
from shardmill.tasks.config.settings import Settings, resolve_row_limit
from shardmill.tasks.conversion.base_version import BaseVersion
from shardmill.tasks.conversion.jobs import MAX_EXAMPLE_COUNT
from shardmill.tasks.validation.column_names import validate_column_names


def validate_outcome(base: BaseVersion, outcome: ConversionOutcome, store: Store) -> None:
    """Check that every row is accounted for, and that the lost rows are within the run's limits.

    Args:
        base: The version that was planned on, with the run's settings.
        outcome: The converted plan.
        store: The dataset's store.

    Raises:
        ShardmillError: If a limit is exceeded, shards are parallel, or a rebuild would keep old rows.
        UsageError: If a setting names a column that no row has.
    """
    settings = base.settings
    for shard in outcome.changes.new_shards.values():
        _validate_row_counts(shard.record)
    seen_columns = {name for result in outcome.results for name in result.checkpoint.seen_columns}
    if seen_columns:
        validate_column_names(settings, seen_columns, base.existing_columns)
    lines = [*_describe_rejected_shards(settings, outcome), *_describe_rejected_rows(settings, outcome)]
    if lines:
        hint = f"See them all with: shardmill rejects {normalize_url(settings.dataset)}"
        raise ShardmillError("\n".join(["Nothing was published.", *lines, hint]))
    _validate_dropped_rows(settings, outcome)
    if settings.parallel_shards == "refuse" and outcome.changes.new_shards:
        _validate_parallel_shards(base, outcome, store)
    if settings.rebuild:
        _validate_rebuild(outcome)


def _validate_row_counts(record: ShardRecord) -> None:
    if not record.is_balanced:
        raise ShardmillError(
            f"{record.url}: {record.read_count:,} rows were read and {record.added_count:,} added, but "
            f"{record.row_count:,} written, {record.rejected_count:,} rejected and "
            f"{record.dropped_count:,} dropped. Nothing was published. This is a bug in shardmill: please "
            "report it."
        )


def _describe_rejected_shards(settings: Settings, outcome: ConversionOutcome) -> list[str]:
    """Return the lines of the error message, or none if `max_rejected_shards` is met."""
    rejected_count = len(outcome.failures)
    limit = settings.max_rejected_shards
    if rejected_count <= limit:
        return []
    return [
        f"{format_count(rejected_count, 'shard')} rejected, and the limit is {limit:,}:",
        *(f"  {url}: {cause}" for url, cause in list(outcome.failures.items())[:MAX_EXAMPLE_COUNT]),
        "Fix the files, name them in --exclude, or go on without them: "
        f"--max-rejected-shards {rejected_count}",
    ]


def _describe_rejected_rows(settings: Settings, outcome: ConversionOutcome) -> list[str]:
    """Return the lines of the error message, or none if `max_rejected_rows` is met."""
    rejected_count = outcome.rejected_count
    limit = settings.max_rejected_rows
    if rejected_count <= resolve_row_limit(limit, outcome.read_count):
        return []
    examples = [example for result in outcome.results for example in result.checkpoint.reject_examples]
    example_lines = [f"  {example}" for example in examples[:MAX_EXAMPLE_COUNT]]
    rows_text = format_count(rejected_count, "row")
    if any(result.checkpoint.is_stopped for result in outcome.results):
        return [
            f"At least {rows_text} rejected, and the limit is {limit}, so the transform was not run on the "
            "rest:",
            *example_lines,
            "Fix the transform or the rows, or raise --max-rejected-rows, which also accepts a percentage.",
        ]
    return [
        f"{rows_text} of {outcome.read_count:,} rejected, and the limit is {limit}:",
        *example_lines,
        f"Fix the rows, or go on without them: --max-rejected-rows {rejected_count}",
    ]


def _validate_dropped_rows(settings: Settings, outcome: ConversionOutcome) -> None:
    limit = settings.max_dropped_rows
    dropped_count = outcome.dropped_count
    if limit is None and dropped_count and not outcome.row_count:
        raise ShardmillError(
            f"Nothing was published: the transform dropped every row, {dropped_count:,} in all. Check "
            "whether a field that it reads has been renamed. If this is intended, pass "
            "--max-dropped-rows 100%"
        )
    if limit is not None and dropped_count > resolve_row_limit(limit, outcome.read_count):
        raise ShardmillError(
            f"Nothing was published: the transform dropped {format_count(dropped_count, 'row')} of "
            f"{outcome.read_count:,}, and the limit is {limit}. Check the sources. If this is intended, "
            f"pass --max-dropped-rows {dropped_count}"
        )


def _validate_parallel_shards(base: BaseVersion, outcome: ConversionOutcome, store: Store) -> None:
    changes = outcome.changes
    outdated_keys = {*changes.new_shards, *changes.removed_keys, *outcome.plan.vanished}
    kept_records = [record for url, record in outcome.plan.recorded.items() if url not in outdated_keys]
    old_summaries = _summarize_shards(kept_records)
    new_summaries = _summarize_shards(shard.record for shard in changes.new_shards.values())
    if base.root:
        old_summaries += read_format_1_summaries(store, base.root, kept_records, new_summaries)
    validate_no_parallel_shards(old_summaries, new_summaries)


def _summarize_shards(records: Iterable[ShardRecord]) -> list[ShardSummary]:
    return [
        (record.url, record.read_count, ShardSignature(record.first_key, record.fields)) for record in records
    ]


def _validate_rebuild(outcome: ConversionOutcome) -> None:
    plan = outcome.plan
    replaced_urls = {shard.url for shard_key, shard in plan.to_convert.items() if shard_key in plan.recorded}
    causes = {**outcome.failures, **dict.fromkeys(outcome.emptied, "it has no rows now. Add --prune.")}
    unreplaced = [f"{url}: {cause}" for url, cause in causes.items() if url in replaced_urls]
    if unreplaced:
        raise ShardmillError(f"Nothing was published, as old rows would stay. {format_list(unreplaced)}")
