"""`shardmill cache info|clear`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from shardmill.cli.options import json_option
from shardmill.cli.terminal import print_json, print_lines, print_table
from shardmill.errors import StorageError
from shardmill.sizes import format_size
from shardmill.storage.cache_directory import CacheDirectory, get_default_cache_dir, sum_disk_usage

_cache_dir_argument = click.argument(
    "cache_dir", required=False, type=click.Path(file_okay=False, path_type=Path)
)


@click.group()
def command() -> None:
    """Inspect or clear the loaders' disk cache. CACHE_DIR is ~/.cache/shardmill by default."""


@contextmanager
def _lock_cache(cache_dir: Path | None) -> Iterator[CacheDirectory | None]:
    """Lock and yield the cache directory, or yield None if it does not exist."""
    directory = CacheDirectory(cache_dir or get_default_cache_dir())
    if not Path(directory.path).exists():
        yield None
        return
    try:
        with directory.lock_ledger():
            yield directory
    except OSError as error:
        raise StorageError(f"Cannot use the cache in {directory.path}: {error.strerror or error}.") from None


@command.command("info")
@_cache_dir_argument
@json_option
def show_info(cache_dir: Path | None, as_json: bool) -> None:
    """Show what the cache holds, by dataset id."""
    with _lock_cache(cache_dir) as directory:
        entries = directory.list_entries() if directory else []
        leased_ids = {lease.dataset_id for lease in directory.list_leases()} if directory else set()
    sizes: Counter[str] = Counter()
    for entry in entries:
        sizes[entry.dataset_id] += entry.disk_usage
    path = str(cache_dir or get_default_cache_dir())
    total_nbytes = sum_disk_usage(entries) if entries else 0
    if as_json:
        datasets = [
            {"id": dataset_id, "bytes": nbytes, "in_use": dataset_id in leased_ids}
            for dataset_id, nbytes in sizes.most_common()
        ]
        print_json({"cache_dir": path, "bytes": total_nbytes, "entries": len(entries), "datasets": datasets})
        return
    print_lines(f"{path}: {format_size(total_nbytes)} in {len(entries):,} entries")
    if entries:
        rows = [
            (dataset_id, format_size(nbytes), "yes" if dataset_id in leased_ids else "no")
            for dataset_id, nbytes in sizes.most_common()
        ]
        print_table(("dataset id", "size", "in use"), rows, right_aligned=("size",))


@command.command("clear")
@_cache_dir_argument
def clear_cache(cache_dir: Path | None) -> None:
    """Delete the cached blocks, and nothing else. Running jobs are not interrupted."""
    with _lock_cache(cache_dir) as directory:
        freed_nbytes = directory.clear() if directory else 0
    print_lines(f"Freed {format_size(freed_nbytes)} in {cache_dir or get_default_cache_dir()}.")
