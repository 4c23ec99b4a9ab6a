"""`shardmill info`: what a dataset holds."""

from collections.abc import Iterator

import click

from shardmill.cli.options import json_option, version_option
from shardmill.cli.terminal import print_json, print_lines, print_table
lazy from shardmill.format.display import escape_control_characters
lazy from shardmill.format.version import Version
lazy from shardmill.inspect.overview import COLUMN_TABLE_HEADERS, Overview
lazy from shardmill.phrases import format_count, format_list
lazy from shardmill.sizes import format_size


@click.command("info")
@click.argument("dataset")
@version_option
@json_option
def command(dataset: str, version: str | None, as_json: bool) -> None:
    """Show a dataset's columns, size and versions. No chunk is read."""
    overview = Overview.from_version(Version.open(dataset, version))
    if as_json:
        print_json(overview.to_dict())
        return
    lines = [
        escape_control_characters(f"  {name:<9} {text}") for name, text in _list_fields(overview) if text
    ]
    print_lines(overview.dataset, *lines, "")
    print_table(COLUMN_TABLE_HEADERS, overview.format_column_table(), right_aligned=("nulls",))


def _list_fields(overview: Overview) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each line of the summary."""
    yield "version", f"{overview.version} of {overview.newest_version}, published {overview.created_text}"
    yield "tags", format_list(f"{tag} = {version}" for tag, version in overview.tags.items())
    yield "rows", f"{overview.rows:,} from {format_count(overview.sources, 'source')}"
    layout = f"{format_count(overview.chunks, 'chunk')} of {format_count(overview.blocks, 'block')}"
    yield (
        "size",
        f"{format_size(overview.size)} in {layout}, {format_size(overview.size_in_memory)} in memory",
    )
    yield "classes", format_list(overview.classes)
    yield "rejected", _format_rejects(overview)
    if overview.rows_dropped:
        yield "dropped", f"{format_count(overview.rows_dropped, 'row')}, by the transform"
    if overview.rows_duplicate:
        yield "copies", f"{format_count(overview.rows_duplicate, 'row')}, dropped as duplicates"
    if overview.rows_deleted:
        yield "deleted", format_count(overview.rows_deleted, "row")
    for token_column in overview.tokens:
        yield "tokens", str(token_column)
    for line in overview.format_lineage():
        yield "from", line


def _format_rejects(overview: Overview) -> str:
    description = format_count(overview.rows_rejected, "row")
    if overview.shards_rejected:
        description += f" and {format_count(overview.shards_rejected, 'shard')}"
    if overview.rejected_shards:
        description += f": {format_list(overview.rejected_shards)}"
    if overview.rows_rejected or overview.rejected_shards:
        description += " (see shardmill rejects)"
    return description
