"""The options that several commands share."""

import click

from shardmill.discover.formats import SELECTABLE_FORMATS

version_option = click.option(
    "--version", metavar="N|TAG", help="The version to show. By default, the newest."
)
key_split_option = click.option(
    "--key-split",
    type=click.Choice(["first", "last"]),
    help="The dot of a tar member's or media file's name that ends its key.",
)
format_option = click.option(
    "--format",
    type=click.Choice(SELECTABLE_FORMATS),
    help="The format of files with an unknown extension. media selects media files, also beside shards.",
)
workers_option = click.option(
    "--workers", type=click.IntRange(1), metavar="N", help="Worker processes. Default: one per core."
)
scheduler_option = click.option("--scheduler", metavar="ADDRESS", help="Use this running Dask scheduler.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
