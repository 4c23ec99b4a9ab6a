"""How one dataset's selection is counted."""

import os
from dataclasses import dataclass, field

from shardmill.loaders.sources.count_runner import CountRunner
from shardmill.storage.file import StorageOptions
from shardmill.storage.store import Store
from shardmill.storage.urls import get_protocol, is_http


@dataclass(frozen=True)
class CountOptions:
    """Where prepared counts are stored, and where a scan runs if there are none."""

    store: Store | None = None
    """The `counts_dir` option. It takes precedence over the dataset's own directory."""
    runner: CountRunner = field(default_factory=CountRunner)


def open_counts_dir(
    counts_dir: str | os.PathLike[str] | None, dataset_url: str, storage_options: StorageOptions | None
) -> Store | None:
    """Return the store of the `counts_dir` option, if that is set.

    Args:
        counts_dir: A local path or a URL.
        dataset_url: The dataset's path or URL.
        storage_options: The dataset's. They may hold credentials, so they apply only to a `counts_dir` with
            the same protocol, and never to another HTTP server.
    """
    if counts_dir is None:
        return None
    url = os.fspath(counts_dir)
    shares_options = get_protocol(url) == get_protocol(dataset_url) and not is_http(url)
    return Store(url, storage_options if shares_options else None)
