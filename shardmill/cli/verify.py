"""`shardmill verify`: check every checksum and count, and optionally repair damaged files."""

import click

from shardmill.cli.options import json_option, scheduler_option, workers_option
from shardmill.cli.terminal import print_json, print_lines
lazy from shardmill.errors import needs_extra


@click.command("verify")
@click.argument("dataset")
@click.option("--repair", is_flag=True, help="Convert the sources of damaged files again.")
@click.option(
    "--transform",
    metavar="MODULE:FUNCTION",
    help="The dataset's transform, which a repair runs only if named.",
)
@click.option(
    "--reader", metavar="MODULE:FUNCTION", help="The dataset's reader, which a repair runs only if named."
)
@click.option("--version", metavar="N|TAG", help="The version to check. By default, the newest.")
@workers_option
@scheduler_option
@json_option
def command(
    dataset: str,
    repair: bool,
    transform: str | None,
    reader: str | None,
    version: str | None,
    workers: int | None,
    scheduler: str | None,
    as_json: bool,
) -> None:
    """Check every checksum and count of a dataset.

    Exits with 1 if a file is damaged or missing, and was not repaired.
    """
    with needs_extra("flows"):
        from shardmill.tasks.config.transform import Transform
        from shardmill.tasks.executors.auto_executor import AutoExecutor
        from shardmill.tasks.maintenance.verify import verify_dataset

    transform_settings = Transform.parse({"function": transform}, "--transform") if transform else None
    with AutoExecutor(workers=workers, scheduler=scheduler) as executor:
        report = verify_dataset(
            dataset, executor, version=version, repair=repair, transform=transform_settings, reader=reader
        )
    if as_json:
        print_json(report.as_dict())
    else:
        print_lines(*report.lines())
    report.raise_if_damaged()
