"""`shardmill gc`: delete the files that no retained version needs."""

from dataclasses import asdict

import click

from shardmill.cli.options import json_option
from shardmill.cli.terminal import print_json, print_lines
from shardmill.storage.store import Store
from shardmill.table.gc import DEFAULT_RETENTION, collect_garbage


@click.command("gc")
@click.argument("dataset")
@click.option(
    "--retention",
    default=DEFAULT_RETENTION,
    show_default=True,
    metavar="TIME",
    help="Keep versions superseded within this time, such as 12h, 7d or 0. Exceed your longest training job.",
)
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and change nothing.")
@json_option
def command(dataset: str, retention: str, dry_run: bool, as_json: bool) -> None:
    """Delete the files that only expired versions need.

    The newest version and tagged ones are always kept, and so is any file that shardmill did not write.
    """
    report = collect_garbage(Store(dataset), retention, dry_run=dry_run)
    if as_json:
        print_json(asdict(report))
    else:
        print_lines(*(report.files if dry_run else ()), *report.format_lines())
    report.raise_if_failed()
