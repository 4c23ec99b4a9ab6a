"""File metadata and directory listings. A listing is complete or raises, since pruning relies on it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from shardmill.errors import ChangedError, NotFoundError
from shardmill.storage.backends.base import Backend
from shardmill.storage.backends.registry import get_backend
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.retry import run_with_retries
from shardmill.storage.urls import get_origin, is_local, normalize_url, split_query

PathParts = tuple[str, ...]
"""The components of a path that is relative to some directory."""


@dataclass(frozen=True, slots=True)
class PendingDirectory:
    """A directory that a recursive listing has yet to list.

    Attributes:
        access_url: Its URL, with any credentials.
        root_url: The directory to which the listed paths are relative.
        ancestors: The resolved URLs of the directories above it, up to the root.
    """

    access_url: str = field(repr=False)
    root_url: str
    ancestors: frozenset[str] = field(default=frozenset(), repr=False)

    @classmethod
    def from_root(cls, access_url: str) -> Self:
        """Start a recursive listing.

        Args:
            access_url: The root directory, with any credentials.

        Returns:
            The first directory to list.
        """
        url = normalize_url(access_url)
        return cls(url if is_local(access_url) else access_url, split_query(url)[0].rstrip("/"))


def stat_file(access_url: str, options: StorageOptions | None = None, has_responded: bool = False) -> File:
    """Fetch the current metadata of a file or directory.

    Args:
        access_url: Its URL, with any credentials.
        options: The storage options.
        has_responded: Whether the store has responded before, which selects the longer retry timeout.

    Returns:
        The metadata.

    Raises:
        NotFoundError: If it does not exist.
        StorageError: If the request fails for another reason.
    """
    backend = get_backend(access_url, options)
    return run_with_retries(
        partial(backend.stat, access_url), "read", access_url, has_responded=has_responded
    )


def find_file(access_url: str, options: StorageOptions | None = None) -> File | None:
    """Fetch the metadata of a file or directory that may be missing.

    Args:
        access_url: Its URL, with any credentials.
        options: The storage options.

    Returns:
        The metadata, or None if the store reports that it does not exist.

    Raises:
        StorageError: If the request fails.
    """
    try:
        return stat_file(access_url, options)
    except NotFoundError:
        return None


def validate_unchanged(file: File) -> None:
    """Check that a file's change token and size are still those that were listed.

    Args:
        file: The file, as it was listed.

    Raises:
        ChangedError: If either differs.
        NotFoundError: If the file has been deleted.
    """
    current = stat_file(file.access_url, file.options, has_responded=True)
    has_other_size = None not in (current.size, file.size) and current.size != file.size
    if current.change_token != file.change_token or has_other_size:
        raise ChangedError(file.url)


def resolve_links(access_url: str, options: StorageOptions | None) -> str:
    """Resolve every symbolic link in a URL.

    Args:
        access_url: The URL, with any credentials.
        options: The storage options.

    Returns:
        The resolved URL, which is `access_url` on a store without links.

    Raises:
        StorageError: If the request fails.
    """
    backend = get_backend(access_url, options)
    return run_with_retries(partial(backend.resolve_links, access_url), "read", access_url)


def is_same_file(url: str, file: File) -> bool:
    """Test whether a public URL refers to a listed file.

    Args:
        url: A URL without credentials.
        file: The file, whose credentials are used for both.

    Returns:
        Whether the two are equal after their symbolic links are resolved.

    Raises:
        StorageError: If a request fails.
    """
    if get_origin(url) != get_origin(file.url):
        return False
    access_url = get_origin(file.access_url) + url.removeprefix(get_origin(url))
    return resolve_links(access_url, file.options) == resolve_links(file.access_url, file.options)


def walk_directory(
    directory: str,
    options: StorageOptions | None = None,
    should_enter: Callable[[PathParts], bool] = lambda parts: True,
    prefix: str = "",
) -> Iterator[tuple[PathParts, File]]:
    """List a directory recursively, following symbolic links.

    `should_enter` and `prefix` only save requests: the result may include files that they exclude.

    Args:
        directory: The directory's URL, with any credentials.
        options: The storage options.
        should_enter: Returns whether to list a subdirectory, given its relative path.
        prefix: The start of the relative paths that the caller needs.

    Returns:
        The relative path and metadata of each file, and of each subdirectory that was not entered. The
        iterator raises `NotFoundError` for a missing directory, and `StorageError` for other failures.
    """

    def walk_subtree(pending_directory: PendingDirectory) -> Iterator[tuple[PathParts, File]]:
        for entry in list_directory(pending_directory, options, should_enter, prefix):
            if isinstance(entry, PendingDirectory):
                yield from walk_subtree(entry)
            else:
                yield entry

    return walk_subtree(PendingDirectory.from_root(directory))


def list_directory(
    directory: PendingDirectory,
    options: StorageOptions | None,
    should_enter: Callable[[PathParts], bool],
    prefix: str,
) -> Iterator[tuple[PathParts, File] | PendingDirectory]:
    """Perform one step of `walk_directory`. A store that lists recursively, as S3 does, needs only one.

    Args:
        directory: The directory.
        options: The storage options.
        should_enter: Returns whether to list a subdirectory, given its relative path.
        prefix: The start of the relative paths that the caller needs.

    Yields:
        The entries that `walk_directory` returns, and the subdirectories to list next.

    Raises:
        NotFoundError: If the directory does not exist.
        StorageError: If a request fails for another reason.
    """
    resolved_url = resolve_links(directory.access_url, options)
    if resolved_url in directory.ancestors:  # A cycle of symbolic links.
        return
    ancestors = directory.ancestors | {resolved_url}
    path_start = len(directory.root_url) + 1
    for file in _iter_entries(get_backend(directory.access_url, options), directory.access_url, prefix):
        parts = tuple(split_query(file.url)[0][path_start:].split("/"))
        if file.is_directory and should_enter(parts):
            yield PendingDirectory(file.access_url, directory.root_url, ancestors)
        else:
            yield parts, file


def _iter_entries(backend: Backend, directory: str, prefix: str) -> Iterator[File]:
    """Yield the entries of every page of one listing."""
    page_token = None
    while True:
        list_page = partial(backend.list, directory, prefix, page_token)
        files, page_token = run_with_retries(list_page, "list", directory)
        yield from files
        if page_token is None:
            return
