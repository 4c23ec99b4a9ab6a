"""The report of a run: the flow's result, the `--json` document, and the summary in the terminal."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.phrases import format_count, format_list
from shardmill.sizes import format_size


@dataclass
class Report:
    """The result of a run. The field names are part of the documented interface.

    Attributes:
        dataset: The dataset's URL.
        version: The dataset's newest version when the run ended, or None if it has none.
        published: Whether the run committed that version.
        dry_run: Whether the run only planned.
        rows: The number of rows in the entire dataset.
        rows_added: The rows that the run added.
        rows_removed: The rows of replaced and pruned shards, and stored rows that became duplicates.
        rows_rejected: The rows that failed a check.
        rows_dropped: The rows that the user's transform dropped.
        rows_duplicate: The rows that were dropped as later duplicates of a unique value.
        rows_deleted: The rows that were dropped because their value had been deleted.
        values_lost: The unique values that were lost, because a source could not be converted again.
        shards_converted: The shards that the run read.
        shards_skipped: The listed shards that needed no conversion, including the resumed ones.
        shards_resumed: The shards that an earlier run converted, but did not publish.
        shards_rejected: The shards that could not be read completely.
        bytes_read: The stored size of the shards that the run read.
        seconds: The duration of the run.
        plan: The sources to add, replace, rename and prune, and the excluded, emptied and vanished ones.
        rejects_by_reason: The number of rejected rows for each reason.
        rejected_shards: The cause for each rejected shard.
        new_columns: The type of each new column.
        changed_columns: A description of the change to each changed column.
        removed_columns: The columns whose last value was removed.
        json_columns: The columns and fields that are stored as JSON.
        missing_fields: For each column, the number of added rows without a value.
        waiting: The cause for each file that is deferred to a later run.
        ignored: The files that are not data.
        members_skipped: The number of tar members that belong to no sample.
        skipped_members: The first few of those in each shard.
        duplicates: The groups of sources with equal content.
        error: The message of a failed run.
    """

    dataset: str
    version: int | None = None
    published: bool = False
    dry_run: bool = False
    rows: int = 0
    rows_added: int = 0
    rows_removed: int = 0
    rows_rejected: int = 0
    rows_dropped: int = 0
    rows_duplicate: int = 0
    rows_deleted: int = 0
    values_lost: int = 0
    shards_converted: int = 0
    shards_skipped: int = 0
    shards_resumed: int = 0
    shards_rejected: int = 0
    bytes_read: int = 0
    seconds: float = 0.0
    plan: dict[str, list[str]] = field(default_factory=dict)
    rejects_by_reason: dict[str, int] = field(default_factory=dict)
    rejected_shards: dict[str, str] = field(default_factory=dict)
    new_columns: dict[str, str] = field(default_factory=dict)
    changed_columns: dict[str, str] = field(default_factory=dict)
    removed_columns: list[str] = field(default_factory=list)
    json_columns: list[str] = field(default_factory=list)
    missing_fields: dict[str, int] = field(default_factory=dict)
    waiting: dict[str, str] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    members_skipped: int = 0
    skipped_members: dict[str, list[str]] = field(default_factory=dict)
    duplicates: list[list[str]] = field(default_factory=list)
    error: str | None = None

    def as_dict(self) -> dict[str, Any]:
        """Convert the report for `--json`.

        Returns:
            The fields.
        """
        return asdict(self)

    def lines(self) -> list[str]:
        """Format the report for a terminal or a log.

        Returns:
            The lines of text.
        """
        details = self._format_plan() if self.dry_run else self._format_counts()
        return [self._format_headline(), *(f"  {line}" for line in (*details, *self._format_notes()))]

    def _format_headline(self) -> str:
        if self.dry_run:
            return f"Dry run for {self.dataset}: nothing was written."
        if self.published:
            return f"Published version {self.version} of {self.dataset}: {format_count(self.rows, 'row')}."
        if self.version is None:
            return f"Nothing was published to {self.dataset}."
        return f"Nothing was published. {self.dataset} stays at version {self.version}."

    def _format_plan(self) -> Iterator[str]:
        for action in ("add", "replace", "rename", "prune"):
            yield from (f"{action:8}{url}" for url in self.plan.get(action, []))
        yield f"{format_count(self.shards_skipped, 'shard')} would be skipped."

    def _format_counts(self) -> Iterator[str]:
        row_counts = {
            "added": self.rows_added,
            "removed": self.rows_removed,
            "rejected": self.rows_rejected,
            "dropped by the transform": self.rows_dropped,
            "dropped as duplicates": self.rows_duplicate,
            "left out as deleted": self.rows_deleted,
            "lost with a source that is gone": self.values_lost,
        }
        shard_counts = {
            f"converted ({format_size(self.bytes_read)} in {self.seconds:.1f} s)": self.shards_converted,
            "kept from an earlier run": self.shards_resumed,
            "skipped": self.shards_skipped - self.shards_resumed,
            "rejected": self.shards_rejected,
        }
        if self.published:
            shard_counts |= {f"{action}d": len(self.plan.get(action, [])) for action in ("rename", "prune")}
        for title, counts in (("Rows", row_counts), ("Shards", shard_counts)):
            parts = [f"{count:,} {label}" for label, count in counts.items() if count]
            if parts:
                yield f"{title}: {', '.join(parts)}"
        if self.rows_rejected or self.shards_rejected:
            yield f"See what was rejected with: shardmill rejects {self.dataset}"

    def _format_notes(self) -> Iterator[str]:
        notes = {
            "Rejected rows": [f"{reason} ({rows:,})" for reason, rows in self.rejects_by_reason.items()],
            "Rejected shards": list(self.rejected_shards),
            "New columns": [f"{name} ({data_type})" for name, data_type in self.new_columns.items()],
            "Changed columns": [f"{name} {change}" for name, change in self.changed_columns.items()],
            "Removed columns": self.removed_columns,
            "Stored as JSON": self.json_columns,
            "Rows without a value": [f"{name} ({rows:,})" for name, rows in self.missing_fields.items()],
            "Identical files, all ingested": [" = ".join(group[:3]) for group in self.duplicates],
            "Waiting": [f"{url} ({cause})" for url, cause in self.waiting.items()],
            "Ignored, as not data": self.ignored,
            f"{format_count(self.members_skipped, 'tar member')} in no sample, such as": [
                f"{name} in {url}" for url, names in self.skipped_members.items() for name in names
            ][:3],
            "Excluded": self.plan.get("exclude", []),
            "Vanished, but kept without --prune": self.plan.get("vanished", []),
            "Empty now, but their rows are kept without --prune": self.plan.get("emptied", []),
        }
        return (f"{title}: {format_list(items)}" for title, items in notes.items() if items)


class RunFailedError(ShardmillError):
    """The data exceeded a limit or violated a rule, so nothing was published.

    Args:
        message: The cause and the fix. It is also stored as `report.error`.
        report: The report of the failed run.
    """

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report
        report.error = message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.report)
