"""`shardmill compact`: merge small chunks."""

from dataclasses import asdict

import click

from shardmill.cli.options import json_option, scheduler_option, workers_option
from shardmill.cli.terminal import print_json, print_lines
lazy from shardmill.storage.store import Store
lazy from shardmill.tasks.executors.auto_executor import AutoExecutor
lazy from shardmill.tasks.maintenance.compact import compact_dataset


@click.command("compact")
@click.argument("dataset")
@click.option("--dry-run", is_flag=True, help="Count the chunks, and change nothing.")
@workers_option
@scheduler_option
@json_option
def command(dataset: str, dry_run: bool, workers: int | None, scheduler: str | None, as_json: bool) -> None:
    """Merge the small chunks of many appends. The rows keep their order and their sources."""
    with AutoExecutor(workers, scheduler, runs_user_code=False) as executor:
        report = compact_dataset(Store(dataset), executor, dry_run=dry_run)
    if as_json:
        print_json(asdict(report))
    else:
        print_lines(*report.lines())
