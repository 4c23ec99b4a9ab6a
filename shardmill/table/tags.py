"""A tag names a version, and protects it from garbage collection.

Tags are stored in the root, so changing one publishes a version with the same rows. That serialises it with
every collection: either the tag commits first and its version is retained, or it sees the version as expired.
"""

import re

from shardmill.errors import DatasetError, UsageError, format_suggestion
from shardmill.format.root import Root
from shardmill.format.root_lookup import find_root
from shardmill.storage.store import Store
from shardmill.table.commit import commit_update, create_next_root

_TAG_NAME_PATTERN = re.compile(r"(?!latest$|\d+$)[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


def set_tag(store: Store, name: str, version: int | str | None = None, *, move: bool = False) -> int:
    """Point a tag at a version.

    Args:
        store: The dataset's store.
        name: The tag's name.
        version: A version number or another tag. The default is the newest version.
        move: Whether an existing tag may be moved from another version.

    Returns:
        The number of the tagged version.

    Raises:
        UsageError: If `name` is not a valid tag name.
        DatasetError: If the version does not exist or has expired, or the tag exists and `move` is False.
    """
    if not _TAG_NAME_PATTERN.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot be a tag. Use up to 100 letters, digits, dots, dashes and underscores, "
            'and neither a plain number nor "latest".'
        )
    target_version = find_root(store, version).version

    def update_root(base: Root | None) -> Root | None:
        assert base is not None
        find_root(store, target_version)  # Raises if garbage collection has expired it meanwhile.
        current_version = base.tags.get(name)
        if current_version == target_version:
            return None
        if current_version is not None and not move:
            raise DatasetError(
                f'Tag "{name}" of {store.url} is on version {current_version}. '
                f"Pass --move to move it to version {target_version}."
            )
        summary = {"tag": name, "version": target_version}
        return create_next_root(base, "tag", summary, tags={**base.tags, name: target_version})

    commit_update(store, update_root)
    return target_version


def delete_tag(store: Store, name: str) -> None:
    """Remove a tag.

    Args:
        store: The dataset's store.
        name: The tag's name.

    Raises:
        NotFoundError: If `store` holds no dataset.
        DatasetError: If the tag does not exist.
    """
    find_root(store)

    def update_root(base: Root | None) -> Root:
        assert base is not None
        if name not in base.tags:
            raise DatasetError(f'{store.url} has no tag "{name}". {format_suggestion(name, base.tags)}')
        remaining_tags = {tag: version for tag, version in base.tags.items() if tag != name}
        return create_next_root(base, "untag", {"tag": name}, tags=remaining_tags)

    commit_update(store, update_root)
