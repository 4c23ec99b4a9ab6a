"""Resolve hard links in a tar stream, which cannot seek back to their targets."""

import posixpath
from collections.abc import Iterator

from shardmill.tasks.readers import limits
from shardmill.tasks.readers.shard_bytes import ShardBytes
from shardmill.tasks.readers.tar.members import FILE, HARD_LINK, Member, read_members


class HardLinkResolver:
    """Provides the content of hard links. An archive without any is read only once.

    The first link starts two more passes over the shard. One collects the paths of all link targets. The
    other follows the main pass, and caches the content of those targets.

    Args:
        shard_bytes: The shard that the main pass reads.
    """

    def __init__(self, shard_bytes: ShardBytes) -> None:
        self._shard_bytes = shard_bytes
        self._trailing_pass: Iterator[tuple[int, Member]] | None = None
        self._target_paths: set[str] = set()
        self._contents: dict[str, bytes] = {}
        self._cached_bytes = 0

    def resolve_link(self, link: Member, link_index: int) -> Member:
        """Replace a hard link with a file that has its target's content.

        Args:
            link: A member of the type `HARD_LINK`.
            link_index: Its index among the shard's members. It must increase with each call.

        Returns:
            The file, or `link` itself if no earlier file is its target.

        Raises:
            BadShardError: If the targets exceed `MAX_LINKED_BYTES` in total.
        """
        if self._trailing_pass is None:
            self._target_paths = {
                _normalize_path(member.content)
                for member in read_members(self._shard_bytes.reopen())
                if member.type_flag == HARD_LINK
            }
            self._trailing_pass = enumerate(read_members(self._shard_bytes.reopen()))
        for member_index, member in self._trailing_pass:
            if _normalize_path(member.name) in self._target_paths:
                self._cache_target(member)
            if member_index == link_index:
                break
        content = self._contents.get(_normalize_path(link.content))
        return link if content is None else link._replace(type_flag=FILE, content=content)

    def _cache_target(self, member: Member) -> None:
        path = _normalize_path(member.name)
        if member.type_flag == FILE:
            self._contents[path] = bytes(member.content)
            self._cached_bytes += len(member.content)
        elif member.type_flag == HARD_LINK:
            target_path = _normalize_path(member.content)
            if target_path in self._contents:
                self._contents[path] = self._contents[target_path]
        if self._cached_bytes > limits.MAX_LINKED_BYTES:
            raise limits.create_size_error(
                "the total size of its hard link targets",
                limits.MAX_LINKED_BYTES,
                "Create the archive with `tar --hard-dereference`.",
            )


def _normalize_path(name: bytes | memoryview) -> str:
    return posixpath.normpath(str(name, "utf-8", "surrogateescape"))
