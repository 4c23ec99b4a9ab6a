"""`shardmill rejects`: what ingestion rejected, grouped by reason."""

import base64
import io
import json
import tarfile
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import click

from shardmill.cli.terminal import print_lines
from shardmill.sizes import format_size
lazy from shardmill.format.display import escape_control_characters
lazy from shardmill.format.root_lookup import find_newest_root, find_root
lazy from shardmill.phrases import format_count
lazy from shardmill.storage.store import Store
lazy from shardmill.table.rejects import read_rejects

type _RejectRow = dict[str, Any]

_MAX_RAW_CHARACTERS = 160


@click.command("rejects")
@click.argument("dataset")
@click.option(
    "--limit", type=click.IntRange(0), default=5, metavar="N", help="Examples for each reason. Default: 5."
)
@click.option("--json", "as_json", is_flag=True, help="Print every reject, with its raw bytes, as JSON.")
def command(dataset: str, limit: int, as_json: bool) -> None:
    """Show the rows and shards that ingestion rejected, and why. It also works after a failed run."""
    store = Store(dataset)
    root = find_newest_root(store)
    if root is None and not store.list("rejects"):  # A failed first run leaves rejects, but no root.
        root = find_root(store)  # Raises the error for a missing dataset.
    rejects = read_rejects(store, root)
    if as_json:
        _print_json(rejects)
    else:
        _print_groups(rejects, limit)


def _print_json(rejects: Iterable[_RejectRow]) -> None:
    """Stream a JSON array, since there may be millions of rejects."""
    separator = "["
    for reject in rejects:
        raw = reject["raw"] or b""
        raw_fields = {"raw": _format_raw_bytes(raw, "replace"), "raw_base64": base64.b64encode(raw).decode()}
        click.echo(f"{separator}\n  {json.dumps(reject | raw_fields)}", nl=False)
        separator = ","
    click.echo("[]" if separator == "[" else "\n]")


def _print_groups(rejects: Iterable[_RejectRow], limit: int) -> None:
    counts = Counter[tuple[str, str]]()
    examples: dict[tuple[str, str], list[str]] = {}
    for reject in rejects:
        group = ("shard", "") if reject["position"] is None else ("row", reject["reason"])
        counts[group] += 1
        lines = examples.setdefault(group, [])
        if counts[group] <= limit:
            lines += _format_reject(reject)
    for (noun, reason), count in counts.most_common():
        title = format_count(count, noun) + (f": {reason}" if reason else " rejected whole")
        lines = [title, *examples[noun, reason]]
        if 0 < limit < count:
            lines.append(f"  and {count - limit:,} more")
        print_lines(*map(escape_control_characters, lines))
    if not counts:
        print_lines("Nothing was rejected.")


def _format_reject(reject: _RejectRow) -> list[str]:
    if reject["position"] is None:
        return [f"  {reject['source']}: {reject['reason']}"]
    state = "" if reject["published"] else " (run not published)"
    raw = _format_raw_bytes(reject["raw"], "backslashreplace").rstrip("\r\n")
    return [
        f"  {reject['source']}, position {reject['position']:,}{state}: {reject['detail']}",
        f"    {raw[:_MAX_RAW_CHARACTERS]}{'…' if len(raw) > _MAX_RAW_CHARACTERS else ''}",
    ]


def _format_raw_bytes(raw: bytes, errors: str) -> str:
    """Decode a row's bytes or, for a tar sample, list its key and members."""
    with suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(raw), mode="r:") as archive:
        members = archive.getmembers()
        if members:
            key = min((member.name.rpartition(".")[0] for member in members), key=len)
            return f"sample {key}: " + ", ".join(
                f"{member.name} ({format_size(member.size)})" for member in members
            )
    return raw.decode(errors=errors)
