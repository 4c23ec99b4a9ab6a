"""Compute and check the metadata of the version that a run commits. This reads manifests, but no rows."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardmill.errors import SchemaError, UsageError, format_suggestion
from shardmill.format.columns import Columns
from shardmill.format.manifest import parse_columns
from shardmill.format.root import Features, LineageEntry, Root, find_features
from shardmill.storage.urls import split_query
from shardmill.table.emptied_columns import remove_emptied_columns
from shardmill.table.pending_version import PendingVersion
from shardmill.table.records import Catalog
from shardmill.table.segments import ChangeSet, list_chunks
from shardmill.tasks.commit.outcome import ConversionOutcome
from shardmill.tasks.commit.vocabularies import inherit_vocabularies
from shardmill.tasks.conversion.base_version import BaseVersion
from shardmill.tasks.dedup.keys import is_key_type
from shardmill.tasks.readers.dataset import UpstreamDataset, find_upstream_urls
from shardmill.tasks.validation.fields import get_field_type, iter_field_names, resolve_field_path


@dataclass(frozen=True)
class VersionMetadata:
    """The next version's root, without its segments and cutoff.

    Attributes:
        base: The version that it follows.
        keeps_columns: Whether the columns of `base` were kept, instead of merged with the new chunks'.
        columns: The columns of the next version.
        summary: The counts for `shardmill history`.
        root_fields: The other fields of `Root` that change.
    """

    base: BaseVersion
    keeps_columns: bool
    columns: Columns
    summary: dict[str, Any]
    root_fields: dict[str, Any]


def build_metadata(
    catalog: Catalog, base: BaseVersion, outcome: ConversionOutcome, changes: ChangeSet, keeps_columns: bool
) -> VersionMetadata:
    """Compute the metadata of the version that results from applying `changes` to `base`.

    Args:
        catalog: Reads the dataset's records.
        base: The version to change.
        outcome: The converted plan.
        changes: The changes after de-duplication.
        keeps_columns: Whether to keep the columns of `base`. Format 1 may have chosen a different union for
            the same chunks.

    Returns:
        The metadata.

    Raises:
        SchemaError: If the column types of the new shards and `base` have no union.
        UsageError: If a key column is missing, or upstream datasets use different tokenizers.
    """
    if keeps_columns and base.existing_columns:
        merged_columns = base.existing_columns
    else:
        merged_columns = _merge_columns(base, outcome.changes)
    _validate_key_columns(base, merged_columns)
    pending = PendingVersion(catalog, base.root, changes)
    upstreams = outcome.plan.upstream_datasets
    lineage = _build_lineage(base.root, upstreams, pending)
    root_fields = {
        "features": _find_root_features(base, changes),
        "flat_tensors": base.flat_tensors,
        "settings": inherit_vocabularies(base, upstreams, lineage, merged_columns.schema.names),
        "classes": outcome.plan.classes or (base.root.classes if base.root else []),
        "lineage": lineage,
    }
    if base.root and _has_upstream_deletion(base.root, upstreams):
        root_fields["last_deletion"] = base.root.version + 1
    old_names = base.existing_columns.element_specs if base.existing_columns else {}
    new_names = [name for name in merged_columns.element_specs if name not in old_names]
    summary = _build_summary(outcome, pending) | {"new_columns": new_names}
    columns = _drop_emptied_columns(base, merged_columns, pending)
    return VersionMetadata(base, keeps_columns, columns, summary, root_fields)


def _merge_columns(base: BaseVersion, changes: ChangeSet) -> Columns:
    """Merge in row order, so that the result does not depend on which worker finished first."""
    first_urls: dict[str, str] = {}
    for shard in changes.new_shards.values():
        for chunk in shard.chunks:
            first_urls.setdefault(chunk.columns, shard.record.url)
    distinct_columns = list(first_urls)
    try:
        return base.join_columns(distinct_columns)
    except SchemaError as error:
        conflict_index = bisect_left(
            range(len(distinct_columns)),
            True,
            key=lambda index: not base.can_join_columns(*distinct_columns[: index + 1]),
        )
        url = first_urls[distinct_columns[conflict_index]]
        raise SchemaError(f"The schema of {url} conflicts with the preceding sources: {error}") from None


def _validate_key_columns(base: BaseVersion, columns: Columns) -> None:
    schema = columns.schema
    if not schema.names:
        return
    unique = base.settings.unique
    if unique and resolve_field_path(unique.column, schema.names) is None:
        raise UsageError(
            f'unique names the column "{unique.column}", which no row has. '
            f"{format_suggestion(unique.column, iter_field_names(schema))}"
        )
    for deletion in base.root.deletions if base.root else ():
        if not is_key_type(get_field_type(schema, deletion.column)):
            raise UsageError(
                f'Rows were deleted by their "{deletion.column}", and without that column as a string or '
                "an integer they would be added again. Keep it, or derive another dataset from this one."
            )


def _drop_emptied_columns(base: BaseVersion, merged_columns: Columns, pending: PendingVersion) -> Columns:
    if base.root is None or base.existing_columns is None:
        return merged_columns
    retained_names = list(base.settings.allow)
    if base.settings.unique:
        retained_names.append(base.settings.unique.column)
    key_names = [deletion.column for deletion in base.root.deletions]
    return remove_emptied_columns(base.existing_columns, merged_columns, pending, retained_names, key_names)


def _find_root_features(base: BaseVersion, changes: ChangeSet) -> Features:
    distinct_columns = {chunk.columns for chunk in list_chunks(changes.new_shards.values())}
    features = find_features(parse_columns(stored).schema for stored in distinct_columns)
    if base.root is None or base.existing_columns is None:
        return features
    return base.root.features | features


def _build_lineage(
    base_root: Root | None, upstreams: Sequence[UpstreamDataset], pending: PendingVersion
) -> list[LineageEntry]:
    """Return the upstream datasets that `pending` has shards of, each at the version that was last read."""
    entries = {entry.url: entry for entry in (base_root.lineage if base_root else ())}
    entries |= {upstream.lineage.url: upstream.lineage for upstream in upstreams}
    urls = find_upstream_urls(pending.records.values())
    return [entry for url, entry in entries.items() if split_query(url)[0] in urls]


def _has_upstream_deletion(base_root: Root, upstreams: Sequence[UpstreamDataset]) -> bool:
    """Return whether rows were deleted upstream since `base_root` read it. That counts as a deletion here."""
    read_versions = {entry.dataset: entry.version for entry in base_root.lineage}
    return any(
        upstream.root.last_deletion > read_versions.get(upstream.root.dataset, math.inf)
        for upstream in upstreams
    )


def _build_summary(outcome: ConversionOutcome, pending: PendingVersion) -> dict[str, Any]:
    converted_keys = outcome.changes.new_shards.keys()
    old_records = pending.base_records
    new_records = pending.records
    added_count = duplicate_count = deleted_count = 0
    for shard_key, record in new_records.items():
        if shard_key in converted_keys:
            added_count += record.row_count
            duplicate_count += record.duplicate_count
            deleted_count += record.deleted_count
        else:  # De-duplication can restore or drop rows of a shard that the plan did not convert.
            old_record = old_records[shard_key]
            added_count += max(0, record.row_count - old_record.row_count)
            duplicate_count += max(0, record.duplicate_count - old_record.duplicate_count)
    old_row_count = sum(record.row_count for record in old_records.values())
    new_row_count = sum(record.row_count for record in new_records.values())
    replaced_count = len(converted_keys & outcome.plan.recorded.keys())
    return {
        "rows_added": added_count,
        "rows_removed": old_row_count + added_count - new_row_count,
        "rows_duplicate": duplicate_count,
        "rows_deleted": deleted_count,
        "rows_rejected": outcome.rejected_count,
        "shards_added": len(converted_keys) - replaced_count,
        "shards_replaced": replaced_count,
        "shards_renamed": len(outcome.plan.renames),
        "shards_pruned": len(outcome.changes.removed_keys),
        "shards_rejected": len(outcome.failures),
    }
