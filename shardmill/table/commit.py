"""The commit protocol: read the newest root N, and create root N+1 if it is absent.

Every operation, from ingestion to garbage collection, describes its change as a function of the newest root.
A writer that loses the race for N+1 calls its function again on the winner's root, so no lock is needed.

Garbage collection relies on one invariant. A change may reference a file only if its base does too, or if the
file was written at or after `base.cutoff`: compare that with a `read_store_time` from before the write.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import msgspec

from shardmill.errors import DatasetError, StorageError
from shardmill.format.columns import Columns
from shardmill.format.root import DATASET_FORMAT, HINT_FILE, Root, get_root_path, read_root
from shardmill.format.root_lookup import find_newest_root
from shardmill.storage import retry
from shardmill.storage.store import Store
from shardmill.storage.urls import is_local

CLOCK_FILE = "versions/clock"
"""Overwritten to read the store's clock, and to test the store's conditional writes."""

CONFLICT_TIMEOUT = 600.0
"""Seconds for which a writer retries while other writers commit first."""

RootUpdate = Callable[[Root | None], Root | None]
"""Maps the newest root (None if there is no dataset) to the next one, or to None to publish nothing."""


class CommitFailedError(StorageError):
    """The change was not published, and never will be."""


class OutcomeUnknownError(StorageError):
    """The store stopped responding during a commit. The change may be published, so its files must stay."""


def create_next_root(base: Root | None, operation: str, summary: dict[str, Any], **changes: Any) -> Root:
    """Build the root of the next version, without publishing it.

    Args:
        base: The newest root, or None to create a dataset.
        operation: The name of the operation, for the history.
        summary: Its statistics, for the history.
        **changes: The fields of `Root` to replace.

    Returns:
        A root with a new version number and commit id, and otherwise the unchanged fields of `base`.
    """
    fields: dict[str, Any] = {
        "format": DATASET_FORMAT,
        "version": base.version + 1 if base else 1,
        "commit": uuid.uuid4().hex,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "operation": operation,
        "summary": summary,
    }
    if base is None:
        fields |= {"dataset": uuid.uuid4().hex, "columns": Columns.merge([]).to_stored(), "segments": []}
        return Root(**fields | changes)
    return msgspec.structs.replace(base, **fields | changes)


def commit_update(store: Store, update: RootUpdate) -> Root | None:
    """Publish the next version.

    Args:
        store: The dataset's store.
        update: Called with the newest root, and again after each conflict with another writer.

    Returns:
        The published root, or None if `update` returned None.

    Raises:
        CommitFailedError: If the root cannot be written, or conflicts last for `CONFLICT_TIMEOUT` seconds.
        OutcomeUnknownError: If the store stopped responding while the root was being written.
        DatasetError: If the dataset needs a newer release, or the store has no conditional writes.
    """
    for _ in _iter_attempts(CONFLICT_TIMEOUT):
        base = find_newest_root(store)
        if base:
            base.validate_features(store.url, "write")
        try:
            root = update(base)
        except DatasetError:
            if find_newest_root(store) == base:
                raise
            continue  # The base is stale, and garbage collection may have deleted its files.
        if root is None:
            return None
        validate_put_if_absent(store)
        store.sync()  # The files must be durable before the root that references them.
        if _try_create_root(store, root):
            with suppress(StorageError):  # The hint is optional.
                store.write(HINT_FILE, [str(root.version).encode()])
            return root
    raise CommitFailedError(
        f"Nothing was published to {store.url}: commits conflicted with other writers for "
        f"{CONFLICT_TIMEOUT:.0f} s. Run again with fewer concurrent writers."
    )


def read_store_time(store: Store) -> float:
    """Return the current time in seconds. No later file has an earlier `modified_time`.

    Args:
        store: The store whose clock to read, by writing `CLOCK_FILE`.
    """
    store.write(CLOCK_FILE, [b"\n"])
    return store.stat(CLOCK_FILE).modified_time


def validate_put_if_absent(store: Store) -> None:
    """Check that two writers cannot both create the same root.

    Args:
        store: The dataset's store.

    Raises:
        DatasetError: If the store overwrites a file despite the condition.
        StorageError: If the store cannot be written.
    """
    for _ in _iter_attempts(retry.RETRY_TIMEOUT):
        store.write(CLOCK_FILE, [b"\n"])
        try:
            is_overwritten = store.create(CLOCK_FILE, b"\n")
        except StorageError as error:
            if is_local(store.url):
                raise
            last_error = error
            continue
        if is_overwritten:
            raise DatasetError(
                f'{store.url} is on a store that ignores "write if absent", so one run could overwrite '
                "another's version. Use a local directory, or a store with conditional writes "
                "(If-None-Match)."
            )
        return
    raise last_error


def _try_create_root(store: Store, root: Root) -> bool:
    """Return True if `root` is published, and False if another writer's root has its version number.

    Any response but success is verified by a read: "already exists" may be caused by an earlier attempt whose
    response was lost.
    """
    cause = StorageError("The store reports that the root exists, but does not return it.")
    for _ in _iter_attempts(retry.RETRY_TIMEOUT):
        try:
            if store.create(get_root_path(root.version), root.encode()):
                return True
        except StorageError as error:
            cause = error
        try:
            stored_root = read_root(store, root.version)
        except StorageError as error:
            cause = error
            break
        if stored_root is not None:
            return stored_root.commit == root.commit
        if is_local(store.url):  # A local write cannot still be in flight.
            raise CommitFailedError(f"Nothing was published. {cause}") from cause
    raise OutcomeUnknownError(
        f"Version {root.version} of {store.url} may or may not have been published. {cause} "
        f"Running again is safe in both cases, and `shardmill history {store.url}` shows the outcome."
    )


def _iter_attempts(timeout: float) -> Iterator[None]:
    backoff = retry.Backoff()
    yield
    while backoff.wait(timeout):
        yield
