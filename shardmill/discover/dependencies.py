"""The other files that a reader read for a shard, and whether they have changed since."""

import posixpath
from collections.abc import Iterable

import msgspec
import xxhash

from shardmill.storage.download import stream_file
from shardmill.storage.file import File
from shardmill.storage.listing import find_file
from shardmill.storage.urls import join_url, split_query
from shardmill.threads import map_concurrently


class Dependency(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A file that `ShardBytes.read_dependency` was asked for.

    Attributes:
        relative_path: Its path, relative to the directory of the shard.
        size: Its size in bytes.
        change_token: The store's change token.
        content_hash: The result of `hash_content`, or "" if the file did not exist.
    """

    relative_path: str
    size: int | None = None
    change_token: str = ""
    content_hash: str = ""


def encode_dependencies(dependencies: Iterable[Dependency]) -> str:
    """Encode the value of `ShardRecord.dependencies`.

    Args:
        dependencies: The files that a reader read.

    Returns:
        A JSON array, or "" if there are none.
    """
    items = list(dependencies)
    return msgspec.json.encode(items).decode() if items else ""


def resolve_access_url(base_file: File, relative_path: str) -> str:
    """Locate a file in the directory of another.

    Args:
        base_file: The other file.
        relative_path: A path relative to its directory.

    Returns:
        The access URL, with the query of `base_file`.
    """
    path, query = split_query(base_file.access_url)
    return join_url(posixpath.dirname(path) + (f"?{query}" if query else ""), relative_path)


def hash_content(buffers: Iterable[bytes]) -> str:
    """Hash the content of a file.

    Args:
        buffers: Its bytes, in order.

    Returns:
        The XXH3-128 digest, in hexadecimal.
    """
    digest = xxhash.xxh3_128()
    for buffer in buffers:
        digest.update(buffer)
    return digest.hexdigest()


def refresh_dependencies(shard_file: File, encoded: str, *, allow_missing: bool = False) -> str | None:
    """Compare recorded dependencies with the store. A file is hashed only if its change token differs.

    Args:
        shard_file: The shard, at its current location.
        encoded: The result of `encode_dependencies`.
        allow_missing: Whether a dependency that was deleted counts as unchanged.

    Returns:
        `encoded` with current change tokens, or None if any dependency has different content.
    """
    if not encoded:
        return encoded

    def refresh_dependency(recorded: Dependency) -> Dependency | None:
        file = find_file(resolve_access_url(shard_file, recorded.relative_path), shard_file.options)
        if file is None or file.is_directory or file.is_dangling:
            return recorded if allow_missing or not recorded.content_hash else None
        if file.size != recorded.size or not recorded.content_hash:
            return None
        if file.change_token and file.change_token == recorded.change_token:
            return recorded
        if hash_content(stream_file(file)) != recorded.content_hash:
            return None
        return msgspec.structs.replace(recorded, change_token=file.change_token)

    refreshed = []
    for dependency in map_concurrently(
        refresh_dependency, msgspec.json.decode(encoded, type=list[Dependency])
    ):
        if dependency is None:
            return None
        refreshed.append(dependency)
    return encode_dependencies(refreshed)
