"""The history of a dataset, read from its roots. Roots are never deleted, so it includes expired versions."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shardmill.errors import DatasetError
from shardmill.format.root import Root, get_root_path, read_root
from shardmill.format.root_lookup import find_root
from shardmill.storage.store import Store
from shardmill.threads import map_concurrently


@dataclass(frozen=True)
class HistoryEntry:
    """One version of a dataset.

    Attributes:
        version: Its number.
        created: The time of its commit, in ISO 8601.
        operation: The operation that created it.
        rows: Its row count.
        summary: The statistics of that operation.
        tags: The tags that currently point to it.
        expired: Whether garbage collection has expired it.
    """

    version: int
    created: str
    operation: str
    rows: int
    summary: dict[str, Any]
    tags: list[str]
    expired: bool


def read_history(store: Store, limit: int | None = None) -> list[HistoryEntry]:
    """Return a dataset's versions, newest first.

    Args:
        store: The dataset's store.
        limit: The maximum number of versions, or None for all.

    Raises:
        NotFoundError: If `store` holds no dataset.
        DatasetError: If a root is missing.
    """
    newest_root = find_root(store)
    versions = range(newest_root.version, 0, -1)[:limit]
    return [
        HistoryEntry(
            version=root.version,
            created=root.created,
            operation=root.operation,
            rows=root.row_count,
            summary=root.summary,
            tags=sorted(tag for tag, version in newest_root.tags.items() if version == root.version),
            expired=newest_root.has_expired(root.version),
        )
        for root in read_roots(store, versions)
    ]


def read_roots(store: Store, versions: Iterable[int]) -> list[Root]:
    """Return the roots of some versions, in the same order.

    Args:
        store: The dataset's store.
        versions: Versions that are known to have been published.

    Raises:
        DatasetError: If a root is missing.
    """

    def read_existing_root(version: int) -> Root:
        root = read_root(store, version)
        if root is None:
            raise DatasetError(
                f"{store.get_url(get_root_path(version))} is missing, although shardmill never deletes a "
                "root. Restore it from a backup or a copy."
            )
        return root

    return list(map_concurrently(read_existing_root, versions))
