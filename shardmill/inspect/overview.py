"""A version's exact summary, from its root, manifests and reject records. No chunk is read."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import msgspec
import pyarrow.compute as pc

from shardmill.errors import StorageError
from shardmill.format.columns import ElementSpec
from shardmill.format.manifest import read_manifest
from shardmill.format.root_lookup import find_root
from shardmill.format.types import format_type
from shardmill.format.version import Version
from shardmill.format.vocabulary import Vocabulary
from shardmill.inspect.profile import FieldProfile, compute_profiles
from shardmill.storage.urls import is_http
from shardmill.table.rejects import read_rejected_shards

COLUMN_TABLE_HEADERS = ("column", "type", "in a batch", "nulls", "range")

_ROW_COUNT_COLUMNS = ["rejected", "dropped", "duplicates", "deleted"]


@dataclass(frozen=True)
class TokenColumn:
    """A column of token ids. The field names are keys of `shardmill info --json`.

    Attributes:
        column: The column's name.
        tokenizer: The tokenizer that produced it.
        count: The number of tokens, or None if the statistics lack it.
        labels: The name of its column of labels, if it has one.
    """

    column: str
    tokenizer: str
    count: int | None
    labels: str | None

    def __str__(self) -> str:
        count = "" if self.count is None else f"{self.count:,} "
        labels = f', with labels in "{self.labels}"' if self.labels else ""
        return f'{count}in "{self.column}", by {self.tokenizer}{labels}'


@dataclass(frozen=True)
class Overview:
    """The summary of one version. The field names are keys of `shardmill info --json`.

    Attributes:
        dataset: The dataset's public URL.
        version: The version number.
        newest_version: The number of the dataset's newest version.
        tags: The version number of each tag.
        created: When the version was committed, in ISO 8601.
        rows: The row count.
        size: The bytes that are stored in chunks.
        size_in_memory: The bytes of all blocks when they are decompressed.
        sources: The number of recorded shards.
        chunks: The chunk count.
        blocks: The block count.
        rows_rejected: The number of the recorded shards' rows that were rejected.
        shards_rejected: The number of shards that were rejected entirely.
        rejected_shards: The cause for each of those. Empty for an earlier version, and for a store that
            cannot be listed.
        rows_dropped: The number of rows that the transform dropped.
        rows_duplicate: The number of rows that were dropped as duplicates.
        rows_deleted: The number of rows that were deleted.
        settings: The stored ingestion settings.
        columns: The type of each column.
        fields: The statistics of each column and struct field.
        tokens: The columns of token ids.
        classes: The class names.
        lineage: The upstream datasets, each with its own lineage.
    """

    dataset: str
    version: int
    newest_version: int
    tags: dict[str, int]
    created: str
    rows: int
    size: int
    size_in_memory: int
    sources: int
    chunks: int
    blocks: int
    rows_rejected: int
    shards_rejected: int
    rejected_shards: dict[str, str]
    rows_dropped: int
    rows_duplicate: int
    rows_deleted: int
    settings: dict[str, Any]
    columns: dict[str, str]
    fields: list[FieldProfile]
    tokens: list[TokenColumn]
    classes: list[str]
    lineage: list[dict[str, Any]]

    @classmethod
    def from_version(cls, version: Version) -> Overview:
        """Summarize a version.

        Args:
            version: The open version.

        Returns:
            Its summary.

        Raises:
            StorageError: If a root or a manifest cannot be read.
        """
        root = version.root
        newest_root = find_root(version.store)
        row_counts = _sum_source_row_counts(version)
        fields = compute_profiles(version)
        shards_rejected, rejected_shards = _find_rejected_shards(version, newest_root.version)
        return cls(
            dataset=version.store.url,
            version=root.version,
            newest_version=newest_root.version,
            tags=newest_root.tags,
            created=root.created,
            rows=root.row_count,
            size=sum(segment.size for segment in root.segments),
            size_in_memory=int(version.index.block_nbytes.sum()),
            sources=sum(segment.source_count for segment in root.segments),
            chunks=sum(segment.chunk_count for segment in root.segments),
            blocks=sum(segment.block_count for segment in root.segments),
            rows_rejected=row_counts["rejected"],
            shards_rejected=shards_rejected,
            rejected_shards=rejected_shards,
            rows_dropped=row_counts["dropped"],
            rows_duplicate=row_counts["duplicates"],
            rows_deleted=row_counts["deleted"],
            settings=root.settings,
            columns={field.name: format_type(field.type) for field in version.columns.schema},
            fields=fields,
            tokens=_list_token_columns(root.settings, fields),
            classes=root.classes,
            lineage=msgspec.to_builtins(root.lineage),
        )

    def to_dict(self) -> dict[str, Any]:
        """Convert the summary to built-in types.

        Returns:
            The document that `shardmill info --json` prints.
        """
        return asdict(self)

    @property
    def created_text(self) -> str:
        """The commit time to the minute, such as "2026-01-31 09:30 UTC"."""
        return f"{self.created[:16].replace('T', ' ')} UTC"

    def format_lineage(self) -> list[str]:
        """Format the tree of upstream datasets.

        Returns:
            One line for each, indented by its depth.
        """
        return list(_iter_lineage_lines(self.lineage, depth=0))

    def format_column_table(self) -> Iterator[tuple[str, str, str, str, str]]:
        """Format the statistics as a table.

        Yields:
            The cells under `COLUMN_TABLE_HEADERS` for each column and struct field.
        """
        for field in self.fields:
            type_name = "struct" if field.type.startswith("struct") else field.type
            null_count = _format_null_count(field.nulls, self.rows)
            yield field.name, type_name, _format_element_spec(field.form), null_count, field.format_range()


def _sum_source_row_counts(version: Version) -> Counter[str]:
    """Sum each of `_ROW_COUNT_COLUMNS` over the `sources` manifests."""
    totals = Counter[str]()
    for segment in version.root.segments:
        manifest = read_manifest(version.store, segment, "sources", _ROW_COUNT_COLUMNS)
        for name in manifest.column_names:
            totals[name] += pc.sum(manifest[name], min_count=0).as_py()
    return totals


def _list_token_columns(settings: dict[str, Any], fields: list[FieldProfile]) -> list[TokenColumn]:
    lengths = {field.name: field.length for field in fields}
    return [
        TokenColumn(column, tokenizer, lengths[column], labels if labels in lengths else None)
        for column, tokenizer, _, labels in Vocabulary.list_from_settings(settings)
        if column in lengths
    ]


def _find_rejected_shards(version: Version, newest_version: int) -> tuple[int, dict[str, str]]:
    """Return their count and causes. A root records only the count that its own run rejected."""
    if version.root.version == newest_version and not is_http(version.store.url):
        with suppress(StorageError):  # A reader may lack the permission to list.
            causes = read_rejected_shards(version.store)
            return len(causes), causes
    return version.root.summary.get("shards_rejected", 0), {}


def _iter_lineage_lines(lineage: list[dict[str, Any]], depth: int) -> Iterator[str]:
    for upstream in lineage:
        yield f"{'  ' * depth}{upstream['url']}, version {upstream['version']}"
        yield from _iter_lineage_lines(upstream["lineage"], depth + 1)


def _format_element_spec(element_spec: ElementSpec) -> str:
    if isinstance(element_spec, list):
        dimensions = ["batch", *map(str, element_spec)]
        return f"tensor [{', '.join(dimensions)}]"
    return "list" if element_spec is None else "dict"


def _format_null_count(null_count: int, row_count: int) -> str:
    """Add the percentage, unless rounding would make it a misleading 0% or 100%."""
    if not null_count:
        return "0"
    percentage = f"{null_count / row_count:.1%}"
    if null_count != row_count and percentage in ("0.0%", "100.0%"):
        return f"{null_count:,}"
    return f"{null_count:,} ({percentage})"
