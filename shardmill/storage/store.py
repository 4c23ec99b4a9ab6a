"""A directory of immutable files. All access to a dataset's bytes goes through a `Store`."""

import os
import posixpath
from collections.abc import Callable, Iterable, Sequence
from itertools import batched

import pyarrow as pa

from shardmill.errors import DatasetError, NotFoundError
from shardmill.storage.backends.base import Backend, BytesLike, WritableBackend
from shardmill.storage.backends.registry import get_backend
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.listing import walk_directory
from shardmill.storage.retry import run_with_retries
from shardmill.storage.urls import is_local, join_url, normalize_url
from shardmill.threads import map_concurrently


class Store:
    """The files below one root directory, each named by its relative path, with `/` as the separator.

    Methods raise `StorageError` after bounded retries. They raise `DatasetError` for a name that is outside
    the root, and for a write to storage that has no atomic "write if absent".

    Args:
        url: The root directory, with any credentials.
        options: The storage options.

    Attributes:
        url: The root's public URL.
        options: The storage options.
    """

    def __init__(self, url: str | os.PathLike[str], options: StorageOptions | None = None) -> None:
        self.url = normalize_url(url)
        self.options = options
        self._root_access_url = self.url if is_local(self.url) else os.fspath(url)
        self._has_responded = False

    def get_url(self, name: str) -> str:
        """Return a file's public URL.

        Args:
            name: The file's relative path.

        Returns:
            The URL without credentials.
        """
        return normalize_url(self._get_access_url(name))

    def is_inside_root(self, name: str) -> bool:
        """Test whether a file is physically stored below the root.

        Args:
            name: The file's relative path.

        Returns:
            False if one of its directories is a symbolic link.
        """
        directory = os.path.dirname(name)
        resolved_url = self._backend.resolve_links(join_url(self.url, directory))
        expected_url = join_url(self._backend.resolve_links(self.url), directory)
        return resolved_url.rstrip("/") == expected_url.rstrip("/")

    def read(self, name: str) -> bytes:
        """Read a complete file.

        Args:
            name: The file's relative path.

        Returns:
            Its content.

        Raises:
            NotFoundError: If it does not exist.
        """
        return self._run("read", name, self._backend.read)

    def read_range(self, name: str, offset: int, size: int, immutable: bool = False) -> pa.Buffer:
        """Read a byte range.

        Args:
            name: The file's relative path.
            offset: The offset of the first byte.
            size: The number of bytes.
            immutable: Whether the file never changes, so that it may be memory-mapped instead of copied.

        Returns:
            `size` bytes, or fewer if the file ends first.

        Raises:
            NotFoundError: If the file does not exist.
        """
        return self._run(
            "read", name, lambda url: self._backend.read_block(url, offset, offset + size, immutable)
        )

    def stat(self, name: str) -> File:
        """Fetch a file's metadata.

        Args:
            name: The file's relative path.

        Returns:
            The metadata.

        Raises:
            NotFoundError: If the file does not exist.
        """
        return self._run("read", name, self._backend.stat)

    def list(self, directory: str = "") -> dict[str, File]:
        """List a directory recursively.

        Args:
            directory: Its relative path. The default is the root.

        Returns:
            The files by their path from the root, sorted. Empty if the directory is missing.
        """
        try:
            files = {
                posixpath.join(directory, *parts): file
                for parts, file in walk_directory(self._get_access_url(directory), self.options)
            }
        except NotFoundError:
            return {}
        return dict(sorted(files.items()))

    def write(self, name: str, parts: Sequence[BytesLike]) -> None:
        """Write a file atomically, replacing any of the same name.

        Args:
            name: The file's relative path.
            parts: The buffers to concatenate.
        """
        self._run("write", name, lambda url: self._writable_backend.write(url, parts))

    def sync(self) -> None:
        """Make all earlier writes durable across a power failure."""
        run_with_retries(lambda: self._writable_backend.sync(self._root_access_url), "write", self.url)

    def create(self, name: str, data: bytes) -> bool:
        """Write a file if it is absent, atomically and in a single attempt.

        Args:
            name: The file's relative path.
            data: Its content.

        Returns:
            False if the file already exists.

        Raises:
            StorageError: If the request fails. Whether the file was created is then unknown.
        """
        return self._run(
            "write", name, lambda url: self._writable_backend.create(url, data), single_attempt=True
        )

    def delete(self, names: Iterable[str]) -> dict[str, str]:
        """Delete files concurrently. A missing file is not an error.

        Args:
            names: The files' relative paths.

        Returns:
            The cause for each file that was not deleted, by name.
        """
        failures = {}
        names_by_url = {}
        for name in names:
            if self.is_inside_root(name):
                names_by_url[self._get_access_url(name)] = name
            else:
                failures[name] = "its directory is a link out of the dataset"

        batches = batched(names_by_url, self._backend.delete_batch_size, strict=False)
        for causes_by_url in map_concurrently(self._delete_batch, batches):
            for url, cause in causes_by_url.items():
                failures[names_by_url[url]] = cause
        return failures

    @property
    def _backend(self) -> Backend:
        """Looked up on each use, since a forked process cannot use its parent's."""
        return get_backend(self._root_access_url, self.options)

    @property
    def _writable_backend(self) -> WritableBackend:
        backend = self._backend
        if not isinstance(backend, WritableBackend):
            raise DatasetError(
                f'Cannot write to {self.url}: this type of storage has no atomic "write if absent", so one '
                "run could overwrite another's version. Use a local directory or a bucket."
            )
        return backend

    def _delete_batch(self, access_urls: Sequence[str]) -> dict[str, str]:
        return run_with_retries(lambda: self._writable_backend.delete(access_urls), "delete from", self.url)

    def _get_access_url(self, name: str) -> str:
        """Names come from manifests, which are untrusted, so this rejects path traversal."""
        if name.startswith("/") or ".." in name.split("/"):
            raise DatasetError(f'{self.url} names the file "{name}", which lies outside it.')
        return join_url(self._root_access_url, name)

    def _run[T](
        self, operation: str, name: str, action: Callable[[str], T], single_attempt: bool = False
    ) -> T:
        """Call `action` with the access URL of `name`, under the retry policy."""
        access_url = self._get_access_url(name)
        result = run_with_retries(
            lambda: action(access_url),
            operation,
            access_url,
            has_responded=self._has_responded,
            single_attempt=single_attempt,
        )
        self._has_responded = True
        return result
