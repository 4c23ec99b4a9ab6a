"""`shardmill history`: a dataset's versions."""

from dataclasses import asdict
from typing import Any

import click

from shardmill.cli.options import json_option
from shardmill.cli.terminal import print_json, print_lines, print_table
lazy from shardmill.storage.store import Store
lazy from shardmill.table.history import read_history


@click.command("history")
@click.argument("dataset")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Show only the last N versions.")
@json_option
def command(dataset: str, limit: int | None, as_json: bool) -> None:
    """List a dataset's versions, newest first."""
    changes = read_history(Store(dataset), limit)
    if as_json:
        print_json([asdict(change) for change in changes])
        return
    rows = [
        [
            str(change.version),
            change.created[:19].replace("T", " "),
            change.operation,
            f"{change.rows:,}",
            "(expired)" if change.expired else ", ".join(change.tags),
            _format_summary(change.summary),
        ]
        for change in changes
    ]
    headers = ("version", "time (UTC)", "operation", "rows", "tags", "changes")
    print_table(headers, rows, right_aligned=("version", "rows"))
    if any(change.expired for change in changes):
        print_lines("An expired version cannot be read: `shardmill gc` deleted its files.")


def _format_summary(summary: dict[str, Any]) -> str:
    """Format a root's summary, omitting zero and empty values."""
    return ", ".join(
        f"{key.replace('_', ' ')} {_format_value(value)}" for key, value in summary.items() if value
    )


def _format_value(value: Any) -> str:
    if isinstance(value, list | dict):
        return " ".join(map(str, value)) if len(value) <= 3 else f"{len(value):,}"
    return f"{value:,}" if isinstance(value, int) else str(value)
