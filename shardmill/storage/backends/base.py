"""The interface of a storage backend. Each method makes one attempt, and raises its library's own errors."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence

import pyarrow as pa

from shardmill.sizes import MiB
from shardmill.storage.file import File, StorageOptions

type BytesLike = "bytes | pa.Buffer"

CONNECT_TIMEOUT = 5
READ_TIMEOUT = 30
MAX_CONNECTIONS = 64
STREAM_REQUEST_BYTES = 8 * MiB
"""The size of the range that each request of a stream reads from a remote file."""


class Backend(ABC):
    """Read access to one store, shared by all threads. A missing file raises `FileNotFoundError`.

    Args:
        options: The user's storage options, which every `File` from this backend carries.
    """

    delete_batch_size = 1
    """The maximum number of files in one call of `WritableBackend.delete`."""

    def __init__(self, options: StorageOptions | None = None) -> None:
        self.options = options

    @abstractmethod
    def stat(self, access_url: str) -> File:
        """Fetch the current metadata of a file or directory.

        Args:
            access_url: Its URL.

        Returns:
            The metadata.
        """

    @abstractmethod
    def list(self, directory: str, prefix: str, page_token: str | None) -> tuple[list[File], str | None]:
        """Fetch one page of a directory's entries. An object store may list recursively.

        Args:
            directory: The directory's URL.
            prefix: Entries whose relative paths do not start with this may be omitted.
            page_token: The token that the previous page returned, or None for the first page.

        Returns:
            The entries, and the token of the next page if there is one.
        """

    @abstractmethod
    def read(self, access_url: str, start: int = 0, stop: int | None = None) -> bytes:
        """Read a byte range.

        Args:
            access_url: The file's URL.
            start: The offset of the first byte.
            stop: The offset after the last byte, or None for the end of the file.

        Returns:
            The bytes. There are fewer than requested only if the file ends first.
        """

    def read_block(self, access_url: str, start: int, stop: int, immutable: bool) -> pa.Buffer:
        """Read a byte range like `read`, with as little CPU time and copying as the backend allows.

        Args:
            access_url: The file's URL.
            start: The offset of the first byte.
            stop: The offset after the last byte.
            immutable: Whether the file never changes, so that it may be memory-mapped instead of copied.

        Returns:
            The bytes. There are fewer than requested only if the file ends first.
        """
        return pa.py_buffer(self.read(access_url, start, stop))

    def stream(self, file: File, start: int, stop: int | None) -> Generator[bytes]:
        """Read a byte range incrementally.

        Args:
            file: The file, as it was listed.
            start: The offset of the first byte.
            stop: The offset after the last byte, or None for the end of the file.

        Yields:
            Consecutive parts of the range.
        """
        if stop is None:
            stop = 2**63
        for offset in range(start, stop, STREAM_REQUEST_BYTES):
            data = self.read(file.access_url, offset, min(offset + STREAM_REQUEST_BYTES, stop))
            yield data
            if len(data) < STREAM_REQUEST_BYTES:
                return

    def resolve_links(self, access_url: str) -> str:
        """Resolve every symbolic link in a URL.

        Args:
            access_url: The URL of a file or directory.

        Returns:
            The resolved URL.
        """
        return access_url

    def supports_range_reads(self, access_url: str) -> bool:
        """Test whether the end of a file can be read without downloading its start.

        Args:
            access_url: The file's URL.

        Returns:
            False if the server ignores range requests.
        """
        return True


class WritableBackend(Backend):
    """Storage that can atomically create a file if it is absent. The commit protocol depends on that."""

    @abstractmethod
    def write(self, access_url: str, parts: Sequence[BytesLike]) -> None:
        """Write a file atomically, replacing any of the same name.

        Args:
            access_url: The file's URL.
            parts: The buffers to concatenate.
        """

    @abstractmethod
    def create(self, access_url: str, data: bytes) -> bool:
        """Write a file if it is absent, atomically.

        Args:
            access_url: The file's URL.
            data: Its content.

        Returns:
            False if the file already exists.
        """

    @abstractmethod
    def delete(self, access_urls: Sequence[str]) -> dict[str, str]:
        """Delete files. A missing file is not an error.

        Args:
            access_urls: The URLs of up to `delete_batch_size` files.

        Returns:
            The cause for each file that the store did not delete, by URL.
        """

    def sync(self, directory: str) -> None:
        """Make the names of newly written files durable across a power failure.

        Args:
            directory: The URL of the directory whose subdirectories hold the files.
        """


def format_range_header(start: int, stop: int | None) -> str:
    """Format the value of an HTTP `Range` header.

    Args:
        start: The offset of the first byte.
        stop: The offset after the last byte, or None for the end of the file.

    Returns:
        A value such as `bytes=0-99`, in which the last offset is inclusive.
    """
    if stop is None:
        return f"bytes={start}-"
    return f"bytes={start}-{stop - 1}"
