"""`shardmill delete`: remove rows by the values of a column."""

from dataclasses import asdict

import click

from shardmill.cli.options import json_option, scheduler_option, workers_option
from shardmill.cli.terminal import print_json, print_lines
lazy from shardmill.storage.store import Store
lazy from shardmill.tasks.executors.auto_executor import AutoExecutor
lazy from shardmill.tasks.maintenance.delete import delete_rows, read_values


@click.command("delete")
@click.argument("dataset")
@click.option("--column", required=True, metavar="NAME", help="A column or field of text or integers.")
@click.option("--values", required=True, metavar="FILE", help="A UTF-8 file with one value per line.")
@click.option("--dry-run", is_flag=True, help="Count the rows, and change nothing.")
@workers_option
@scheduler_option
@json_option
def command(
    dataset: str,
    column: str,
    values: str,
    dry_run: bool,
    workers: int | None,
    scheduler: str | None,
    as_json: bool,
) -> None:
    """Remove the rows that have certain values, and keep them out of every later version.

    Earlier versions keep the rows until `shardmill gc` expires them.
    """
    with AutoExecutor(workers, scheduler, runs_user_code=False) as executor:
        report = delete_rows(Store(dataset), column, read_values(values), executor, dry_run=dry_run)
    if as_json:
        print_json(asdict(report))
    else:
        print_lines(*report.lines())
