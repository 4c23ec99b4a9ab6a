"""Find a version's root by its number or tag, without listing the store."""

import re
from functools import partial

from shardmill.errors import DatasetError, NotFoundError, UsageError, format_suggestion
from shardmill.format.format_1_validation import validate_format_1_root
from shardmill.format.root import HINT_FILE, Root, get_root_path, read_root
from shardmill.storage.store import Store
from shardmill.threads import map_concurrently


def find_newest_root(store: Store) -> Root | None:
    """Find the newest version.

    Args:
        store: The dataset's store.

    Returns:
        The newest root, or None if the dataset does not exist.

    Raises:
        DatasetError: If a root is corrupt, or requires a newer release.
    """
    newest_root = _probe_newest_root(store)
    if newest_root is not None:
        validate_format_1_root(store, newest_root)
    return newest_root


def find_root(store: Store, version: int | str | None = None) -> Root:
    """Find a version.

    Args:
        store: The dataset's store.
        version: A version number, a tag, or `"latest"`. Defaults to the newest version.

    Returns:
        The version's root.

    Raises:
        NotFoundError: If the dataset does not exist.
        DatasetError: If the version is unknown, expired or corrupt, or requires a newer release.
        UsageError: If `version` is neither an integer nor a string.
    """
    newest_root = find_newest_root(store)
    if newest_root is None:
        raise NotFoundError(
            f"{store.url} is not a shardmill dataset: it has no {get_root_path(1)}. "
            f"Check the path, or create the dataset with: shardmill ingest SOURCE --to {store.url}"
        )
    version_number = resolve_version_number(newest_root, version, store.url)
    validate_not_expired(newest_root, version_number, store.url)
    if version_number == newest_root.version:
        return newest_root
    root = read_root(store, version_number)
    if root is None:
        raise DatasetError(
            f"{store.url} has no version {version_number}. The newest is {newest_root.version}."
        )
    validate_format_1_root(store, root)
    return root


def resolve_version_number(newest_root: Root, version: int | str | None, url: str) -> int:
    """Convert a user's `version` argument to a number.

    Args:
        newest_root: The dataset's newest root, which holds the current tags.
        version: A version number, a tag, `"latest"` or None.
        url: The dataset's URL, for error messages.

    Returns:
        The version number, which need not exist.

    Raises:
        DatasetError: If the tag does not exist.
        UsageError: If `version` is neither an integer nor a string.
    """
    if version is None or version == "latest":
        return newest_root.version
    if re.fullmatch(r"-?\d+", str(version)):
        return int(version)
    if not isinstance(version, str):
        raise UsageError(f'version is {version!r}. Expected an integer, a tag or "latest".')
    if version not in newest_root.tags:
        suggestion = format_suggestion(version, ["latest", *newest_root.tags])
        raise DatasetError(f'{url} has no tag "{version}". {suggestion}')
    return newest_root.tags[version]


def validate_not_expired(newest_root: Root, version_number: int, url: str) -> None:
    """Check that garbage collection has retained a version.

    Args:
        newest_root: The dataset's newest root, which lists the expired versions.
        version_number: The version to check.
        url: The dataset's URL, for the error message.

    Raises:
        DatasetError: If the version has expired.
    """
    if newest_root.has_expired(version_number):
        raise DatasetError(
            f"Version {version_number} of {url} has expired: `shardmill gc` removed its files. "
            f"The newest is {newest_root.version}. Tag a version to keep it."
        )


def _probe_newest_root(store: Store) -> Root | None:
    """Search exponentially from the hint. It is usually current, which one round trip confirms."""
    hint = _read_hint(store)
    hinted_root, next_root = map_concurrently(partial(read_root, store), (hint, hint + 1))
    if hinted_root and not next_root:
        return hinted_root
    newest_root = next_root or read_root(store, 1)
    if newest_root is None:
        return None
    step = 1
    while step:
        root = read_root(store, newest_root.version + step)
        if root is None:
            step //= 2
        else:
            newest_root = root
            step *= 2
    return newest_root


def _read_hint(store: Store) -> int:
    try:
        hint = store.read(HINT_FILE).strip()
    except NotFoundError:
        return 1
    return int(hint) if hint.isdigit() and len(hint) <= 10 else 1
