"""`shardmill report`: one HTML page about a dataset."""

from pathlib import Path

import click

from shardmill.cli.options import version_option
from shardmill.cli.terminal import print_lines
from shardmill.errors import StorageError
lazy from shardmill.format.version import Version
lazy from shardmill.inspect.page import render_page


@click.command("report")
@click.argument("dataset")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write. By default NAME-report.html, after the dataset.",
)
@version_option
def command(dataset: str, output: Path | None, version: str | None) -> None:
    """Write a self-contained HTML page: columns, histograms, sample rows, rejects and growth."""
    dataset_version = Version.open(dataset, version)
    html = render_page(dataset_version)
    output = output or Path(f"{dataset_version.store.url.rpartition('/')[2]}-report.html")
    try:
        output.write_text(html, "utf-8")
    except OSError as error:
        raise StorageError(f"Cannot write {output}: {error.strerror}. Choose a file with --output.") from None
    print_lines(f"Wrote {output}")
