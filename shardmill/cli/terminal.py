"""The commands' output. Names and values come from users' data, so control characters are escaped."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import click
lazy from rich.cells import cell_len

lazy from shardmill.format.display import escape_control_characters


def print_lines(*lines: str) -> None:
    """Print text to standard output.

    Args:
        *lines: The lines, without a final newline.
    """
    click.echo(_escape_lines("\n".join(lines)))


def print_error(text: str) -> None:
    """Print a message to standard error.

    Args:
        text: The message, which may have several lines.
    """
    click.echo(_escape_lines(text), err=True)


def print_json(document: Any) -> None:
    """Print indented JSON to standard output.

    Args:
        document: A JSON-serializable value.
    """
    click.echo(json.dumps(document, indent=2))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], right_aligned: Collection[str] = ()
) -> None:
    """Print a table with aligned columns.

    Args:
        headers: The columns' titles.
        rows: The cells of each row.
        right_aligned: The titles of the columns to align to the right.
    """
    table = [[escape_control_characters(cell) for cell in row] for row in (headers, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = []
        for header, cell, width in zip(headers, row, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if header in right_aligned else cell + padding)
        line = "  ".join(cells).rstrip()
        click.secho(line, bold=True if row is table[0] else None)


def _escape_lines(text: str) -> str:
    return "\n".join(map(escape_control_characters, text.split("\n")))
