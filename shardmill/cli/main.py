"""The command group. A subcommand's module is imported only when it runs, so that `--help` is instant.

Exit status 0 means success, 1 that the data or the run failed, and 2 a usage error.
"""

import atexit
import gc
import importlib
from typing import Any, override

import click

import shardmill
from shardmill.cli.terminal import print_error
from shardmill.errors import ShardmillError, UsageError, needs_extra

COMMANDS = {
    "ingest": "Convert raw shards and publish them as a new version of a dataset.",
    "info": "Show a dataset's columns, size and versions.",
    "head": "Show the first rows of a dataset or a shard.",
    "rejects": "Show the rows and shards that ingestion rejected, and why.",
    "report": "Write an HTML page about a dataset.",
    "verify": "Check every checksum and count, and repair what is damaged.",
    "delete": "Remove the rows that have certain values, permanently.",
    "compact": "Merge the small chunks of many appends.",
    "history": "List a dataset's versions.",
    "tag": "Name a version, so that gc keeps it.",
    "gc": "Delete the files that no retained version needs.",
    "cache": "Show or clear the loader's disk cache.",
    "serve": "Run pipelines on their schedules, as Prefect deployments.",
}


class LazyGroup(click.Group):
    """Imports the module `shardmill.cli.NAME` when the command NAME runs."""

    @override
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    @override
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"shardmill.cli.{cmd_name}").command
        return command

    @override
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    @override
    def invoke(self, ctx: click.Context) -> Any:
        """Run the command, and convert a `ShardmillError` into a message and an exit status."""
        try:
            with needs_extra("flows"):
                return super().invoke(ctx)
        except ShardmillError as error:
            print_error(f"Error: {error}")
            ctx.exit(2 if isinstance(error, UsageError) else 1)


def _print_version(context: click.Context, _: click.Parameter, is_requested: bool) -> None:
    """`click.version_option` needs the version at import, which would run git for every command."""
    if is_requested:
        click.echo(f"shardmill, version {shardmill.__version__}")
        context.exit()


# The placeholders give click the names to suggest for a misspelt command.
@click.group(
    "shardmill",
    cls=LazyGroup,
    commands=[click.Command(name) for name in COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the version and exit.",
)
def main() -> None:
    """Turn raw shards into validated chunk datasets, ready to stream into PyTorch."""
    atexit.register(gc.freeze)  # Otherwise the final garbage collection takes 0.2 s to scan every module.
