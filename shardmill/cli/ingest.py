"""`shardmill ingest`: run the pipeline, as a Prefect flow if a Prefect API is configured."""

import os
import sys
import tomllib
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

from shardmill.cli.options import (
    format_option,
    key_split_option,
    scheduler_option,
    workers_option,
)
from shardmill.cli.terminal import print_json, print_lines
from shardmill.errors import ShardmillError
from shardmill.tasks.executors.prestart import prestart_fork_server
from shardmill.tasks.report import Report, RunFailedError
lazy from shardmill.cli.progress import show_progress_bar
lazy from shardmill.flows.launch import run_as_flow
lazy from shardmill.format.display import escape_control_characters
lazy from shardmill.processes.hidden_modules import disable_pandas_detection
lazy from shardmill.storage.urls import normalize_url
lazy from shardmill.tasks.config.settings import Settings
lazy from shardmill.tasks.config.yaml_file import read_yaml
lazy from shardmill.tasks.pipeline import ingest


@click.command("ingest")
@click.argument("sources", nargs=-1, metavar="SOURCE...")
@click.option("--to", "dataset", metavar="DATASET", help="The directory or URL to create or append to.")
@click.option("--config", metavar="FILE", help="A YAML file of settings and rules. Options override it.")
@workers_option
@scheduler_option
@click.option("--compression", type=click.Choice(["auto", "zstd", "lz4", "none"]), help="Default: auto.")
@key_split_option
@format_option
@click.option("--classes-from", metavar="DATASET", help="Number class directories as that dataset does.")
@click.option("--max-rejected-rows", metavar="N|P%", help="Rows that this run may reject. Default: 0.")
@click.option(
    "--max-rejected-shards",
    type=click.IntRange(0),
    metavar="N",
    help="Shards that this run may reject. Default: 0.",
)
@click.option(
    "--max-dropped-rows", metavar="N|P%", help="Rows that the transform may drop. Default: not all."
)
@click.option(
    "--max-lost-values",
    type=click.IntRange(0),
    metavar="N",
    help="Unique values that this run may lose. Default: 0.",
)
@click.option("--exclude", metavar="PATTERN", multiple=True, help="Skip matching sources. Repeatable.")
@click.option("--settle", metavar="TIME", help="Defer files younger than this, such as 10m, to a later run.")
@click.option(
    "--marker", metavar="NAME", help="Defer files until their directory has this file, such as _SUCCESS."
)
@click.option(
    "--storage-options", metavar="FILE", help="A YAML or JSON file of fsspec's options, such as keys."
)
@click.option(
    "--source-options", metavar="FILE", help="Such a file for the sources, if their options differ."
)
@click.option("--prune", is_flag=True, default=None, help="Remove the rows of vanished and emptied sources.")
@click.option(
    "--rebuild", is_flag=True, default=None, help="Convert every source again, with these settings."
)
@click.option("--dry-run", is_flag=True, default=None, help="Print the plan, and change nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def command(
    config: str | None,
    as_json: bool,
    storage_options: str | None,
    source_options: str | None,
    **overrides: Any,
) -> None:
    """Convert raw shards and publish them as a new version of a dataset.

    A SOURCE is a file, directory, glob, brace pattern (train-{000..127}.tar) or dataset, local or any fsspec
    URL. Only new and changed sources are converted, and an interrupted run resumes from its checkpoints.
    """
    if config is None and not (overrides["sources"] and overrides["dataset"]):
        raise click.UsageError("Expected at least one SOURCE and --to DATASET, or --config.")

    if not (overrides["scheduler"] or overrides["dry_run"]):
        click.get_current_context().with_resource(prestart_fork_server())
    settings = Settings.load(config, **overrides)
    option_files = {"options": storage_options, "source_options": source_options}
    options = {name: read_yaml(path) for name, path in option_files.items() if path}
    try:
        with redirect_stdout(sys.stderr):  # Importing a transform may print.
            report = _run_ingestion(settings, options)
    except ShardmillError as error:
        if as_json:
            print_json(_get_failure_report(settings, error).as_dict())
        raise
    if as_json:
        print_json(report.as_dict())
    else:
        print_lines(*map(escape_control_characters, report.lines()))


def _get_failure_report(settings: Settings, error: ShardmillError) -> Report:
    if isinstance(error, RunFailedError):
        return error.report
    return Report(normalize_url(settings.dataset), error=str(error))


def _run_ingestion(settings: Settings, options: dict[str, Any]) -> Report:
    with show_progress_bar() as observer:
        if is_prefect_api_configured():
            return run_as_flow(settings, observer=observer, **options)
        if not settings.calls_user_function:
            disable_pandas_detection()
        return ingest(settings, observer=observer, **options)


def is_prefect_api_configured() -> bool:
    """Return whether the environment, a settings file or the active profile sets Prefect's API URL.

    This does not import Prefect, which takes seconds.
    """
    if "PREFECT_API_URL" in os.environ:
        return bool(os.environ["PREFECT_API_URL"])
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    profiles = _read_toml(Path(os.environ.get("PREFECT_PROFILES_PATH", home / "profiles.toml")))
    profile_name = os.environ.get("PREFECT_PROFILE") or _get_nested(profiles, "active")
    return bool(
        _get_nested(_read_toml(Path("prefect.toml")), "api", "url")
        or _get_nested(_read_toml(Path("pyproject.toml")), "tool", "prefect", "api", "url")
        or _get_nested(profiles, "profiles", str(profile_name), "PREFECT_API_URL")
    )


def _read_toml(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError), path.open("rb") as file:
        return tomllib.load(file)
    return {}


def _get_nested(table: Any, *keys: str) -> Any:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table
