"""`shardmill tag`: list, add, move and delete the names of versions."""

import click

from shardmill.cli.terminal import print_json, print_lines, print_table
lazy from shardmill.format.root_lookup import find_root
lazy from shardmill.storage.store import Store
lazy from shardmill.table.tags import delete_tag, set_tag


@click.command("tag")
@click.argument("dataset")
@click.argument("name", required=False)
@click.argument("version", required=False)
@click.option("--move", is_flag=True, help="Allow NAME to move from another version.")
@click.option("--delete", is_flag=True, help="Remove NAME, so that gc may expire its version.")
@click.option("--json", "as_json", is_flag=True, help="Print the tags as one JSON document.")
def command(
    dataset: str, name: str | None, version: str | None, move: bool, delete: bool, as_json: bool
) -> None:
    """Name a version, so that gc keeps it.

    VERSION is a number or another tag, and by default the newest. With no NAME, list the tags.
    """
    if name is None and (move or delete):
        raise click.UsageError("--move and --delete need the tag's NAME.")
    if delete and (move or version):
        raise click.UsageError("--delete takes only a NAME, without VERSION or --move.")
    store = Store(dataset)
    message = None
    if name is not None and delete:
        delete_tag(store, name)
        message = f'Deleted the tag "{name}".'
    elif name is not None:
        message = f'"{name}" is version {set_tag(store, name, version, move=move)}.'
    tags = dict(sorted(find_root(store).tags.items()))
    if as_json:
        print_json(tags)
    elif message or not tags:
        print_lines(message or f"{store.url} has no tags.")
    else:
        print_table(("tag", "version"), tags.items(), right_aligned=("version",))
