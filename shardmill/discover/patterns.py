"""Parse a source: a file, a directory, a glob, or a brace pattern of those.

A path that exists as written is never a pattern, so brackets and braces in names need no escaping.
"""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice

from braceexpand import UnbalancedBracesError, braceexpand

from shardmill.errors import UsageError
from shardmill.storage.file import StorageOptions
from shardmill.storage.listing import PathParts, find_file
from shardmill.storage.urls import is_http, is_local, normalize_url, redact_url

MAX_MEMBERS = 1_000_000

_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Pattern:
    """A glob that also matches everything below the directories that it matches.

    Attributes:
        base: The path or URL before the first wildcard.
        parts: The remaining path components. If there are none, all of `base` matches.
    """

    base: str
    parts: PathParts = ()

    @classmethod
    def parse(cls, text: str, options: StorageOptions | None) -> Pattern:
        """Split a path at its first component that is a glob.

        Args:
            text: A path or URL without brace patterns.
            options: The storage options, to check whether a name with `?` or `[` exists as written.

        Returns:
            The pattern. An HTTP URL is never a glob: it cannot be listed, and `?` starts its query.
        """
        if is_http(text):
            return cls(text)
        text = normalize_url(text) if is_local(text) else text.rstrip("/")
        parts = text.split("/")
        first_path_index = 1 if is_local(text) else 3  # After the root, or after the bucket.
        for index in range(first_path_index, len(parts)):
            if not _WILDCARD.search(parts[index]):
                continue
            if "*" in parts[index] or not find_file("/".join(parts[: index + 1]), options):
                return cls("/".join(parts[:index]) or "/", tuple(parts[index:]))
        return cls(text)

    @property
    def prefix(self) -> str:
        """The literal text with which every matching path below `base` starts."""
        return _WILDCARD.split(self.parts[0])[0] if self.parts else ""

    def matches(self, path_parts: PathParts) -> bool:
        """Match a file.

        Args:
            path_parts: Its path below `base`.

        Returns:
            Whether the pattern matches it, or one of its ancestors.
        """
        return _match_parts(self.parts, path_parts, allow_partial=False)

    def may_match_below(self, path_parts: PathParts) -> bool:
        """Decide whether a directory must be listed.

        Args:
            path_parts: Its path below `base`.

        Returns:
            Whether it can contain a match.
        """
        return _match_parts(self.parts, path_parts, allow_partial=True)


def _match_parts(glob_parts: PathParts, path_parts: PathParts, allow_partial: bool) -> bool:
    """`allow_partial` is the result for a path that ends before the glob does."""
    if not glob_parts:
        return True
    if not path_parts:
        return allow_partial
    if glob_parts[0] == "**":
        if _match_parts(glob_parts[1:], path_parts, allow_partial):
            return True
        return _match_parts(glob_parts, path_parts[1:], allow_partial)
    is_match = path_parts[0] == glob_parts[0] or fnmatchcase(path_parts[0], glob_parts[0])
    return is_match and _match_parts(glob_parts[1:], path_parts[1:], allow_partial)


def expand_source(source: str, options: StorageOptions | None) -> list[str]:
    """Expand the braces of a source, unless it exists as written.

    Args:
        source: A path, URL or pattern.
        options: The storage options.

    Returns:
        Its members.

    Raises:
        UsageError: If there are more than `MAX_MEMBERS`.
    """
    if "{" not in source or (not is_http(source) and find_file(source, options)):
        return [source]
    return _expand_braces(source)


def _expand_braces(text: str) -> list[str]:
    try:
        members = list(islice(braceexpand(text, escape=False), MAX_MEMBERS + 1))
    except UnbalancedBracesError:
        return [text]
    if len(members) > MAX_MEMBERS:
        raise UsageError(
            f"{redact_url(text)} has more than {MAX_MEMBERS:,} members. Use their directory as the source."
        )
    return members


def build_exclude_predicate(patterns: Sequence[str]) -> Callable[[str, PathParts], bool]:
    """Compile the `exclude` setting.

    A pattern matches the last components of a file, or of a directory between the source and the file. So
    `*old*` does not exclude everything just because the source is in `/gold`. A full path always matches.

    Args:
        patterns: Names, globs, brace patterns and full paths.

    Returns:
        A picklable function of a file's URL and its path below the source, which is true if it is excluded.

    Raises:
        UsageError: If a brace pattern has more than `MAX_MEMBERS`.
    """
    members = {member for pattern in patterns for member in (pattern, *_expand_braces(pattern))}
    full_paths = set(map(normalize_url, members))
    globs = full_paths | {redact_url(member).rstrip("/") for member in members}
    reversed_globs = [tuple(reversed(glob.split("/"))) for glob in globs]
    return partial(_is_excluded, full_paths, reversed_globs)


def _is_excluded(
    full_paths: set[str], reversed_globs: list[PathParts], url: str, path_parts: PathParts
) -> bool:
    if not reversed_globs:
        return False
    url_parts = url.split("/")
    if any("/".join(url_parts[:stop]) in full_paths for stop in range(1, len(url_parts) + 1)):
        return True
    reversed_url = tuple(reversed(url_parts))
    # The file, and each of its ancestors below the source.
    reversed_paths = [reversed_url[level:] for level in range(max(1, len(path_parts)))]
    return any(
        _match_parts(glob, path, allow_partial=False) for glob in reversed_globs for path in reversed_paths
    )


def get_partition_base(source: str, member: Pattern, is_file: bool) -> str:
    """Find the directory below which Hive names become columns.

    Args:
        source: The source, before brace expansion.
        member: One of its members.
        is_file: Whether `member` is a single file.

    Returns:
        The URL of the deepest directory that `source` contains literally.
    """
    base_url = normalize_url(member.base)
    if is_file:
        base_url = posixpath.dirname(base_url)
    if "{" not in source:
        return base_url
    source_url = normalize_url(source)
    while "/" in base_url.strip("/") and not f"{source_url}/".startswith(f"{base_url}/"):
        base_url = posixpath.dirname(base_url)
    return base_url
