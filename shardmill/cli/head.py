"""`shardmill head`: the first rows of a dataset or a shard."""

import shutil
from itertools import islice
from typing import Any

import click
lazy import pyarrow as pa

from shardmill.cli.options import format_option, key_split_option, version_option
from shardmill.cli.terminal import print_lines
lazy from shardmill.format.display import escape_control_characters, format_cell
lazy from shardmill.inspect.head import iter_rows
lazy from shardmill.table.rejects import Reject

_SUFFIX_WIDTH = 28
"""The width of the suffix of a truncated value: "… (12,345 characters)"."""


@click.command("head")
@click.argument("location", metavar="DATASET|SHARD")
@click.option("-n", "--rows", type=click.IntRange(min=1), default=5, show_default=True, help="The row count.")
@click.option("--width", type=click.IntRange(min=10), metavar="N", help="Characters to show of each value.")
@version_option
@key_split_option
@format_option
def command(
    location: str, rows: int, width: int | None, version: str | None, key_split: Any, format: Any
) -> None:
    """Show the first rows of a dataset, or of a raw shard as ingestion reads it."""
    is_empty = True
    for label, row in islice(iter_rows(location, version, key_split, format), rows):
        is_empty = False
        click.secho(label, bold=True)
        if isinstance(row, Reject):
            print_lines(escape_control_characters(f"  rejected: {row.reason}. {row.detail}"))
        else:
            _print_row(row, width)
    if is_empty:
        print_lines("It has no rows.")


def _print_row(row: pa.RecordBatch, value_width: int | None) -> None:
    names = [escape_control_characters(name) for name in row.schema.names]
    name_width = min(30, max(map(len, names), default=0))
    if value_width is None:
        terminal_width = shutil.get_terminal_size((120, 24)).columns
        value_width = max(40, terminal_width - name_width - _SUFFIX_WIDTH)
    values = [format_cell(column, 0, value_width) for column in row.columns]
    print_lines(*(f"  {name:<{name_width}}  {value}" for name, value in zip(names, values, strict=True)))
