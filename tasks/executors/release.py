"""A digest that identifies the code that a process runs.

The version does not: it is equal for all builds without git, and for working trees with different edits.
"""

from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable

import xxhash


def hash_source_files(package_directory: Traversable) -> str:
    """Return a digest of the relative paths and the contents of a package's modules.

    Args:
        package_directory: The package's top directory.
    """
    return xxhash.xxh3_128_hexdigest(repr(sorted(_hash_modules(package_directory, ""))).encode())


def _hash_modules(directory: Traversable, prefix: str) -> Iterator[tuple[str, int]]:
    for entry in directory.iterdir():
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.name.endswith(".py"):
            yield prefix + entry.name, xxhash.xxh3_64_intdigest(entry.read_bytes())
        elif entry.is_dir():
            yield from _hash_modules(entry, f"{prefix}{entry.name}/")


SOURCE_DIGEST = hash_source_files(files("shardmill"))
"""Computed at import, since a long-lived worker keeps running its modules after their files are replaced."""
