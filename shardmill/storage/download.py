"""Read a byte range of a listed file, and resume at the same offset if the connection breaks.

A file that changes or ends early is a `StorageError`, and never a truncated shard: the next run might read
it successfully.
"""

from collections.abc import Generator
from functools import partial

import pyarrow as pa

from shardmill.errors import BadShardError
from shardmill.storage.backends import base
from shardmill.storage.backends.registry import get_backend
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.listing import validate_unchanged
from shardmill.storage.prefetch import prefetch_items
from shardmill.storage.retry import run_with_retries
from shardmill.storage.urls import is_local


def stream_file(file: File, start: int = 0, stop: int | None = None) -> Generator[bytes]:
    """Stream a byte range. A large remote range is prefetched on a background thread.

    Args:
        file: The file, as it was listed.
        start: The offset of the first byte.
        stop: The offset after the last byte, or None for the end of the file.

    Returns:
        A generator of non-empty byte strings. It raises `StorageError` if the retries time out, or if the
        file has changed since it was listed.

    Raises:
        BadShardError: If `file` is a dangling symbolic link.
    """
    if file.is_dangling:
        raise BadShardError(
            "it is a link to a file that does not exist. Restore the file, or delete the link."
        )
    if stop is None:
        stop = file.size
    stream = _stream_with_retries(file, start, stop)
    is_single_request = stop is not None and stop - start <= base.STREAM_REQUEST_BYTES
    if is_local(file.url) or is_single_request:
        return stream
    return prefetch_items(stream)


def read_range(file: File, start: int, stop: int) -> pa.Buffer:
    """Read a byte range, normally with one request.

    Args:
        file: The file, as it was listed.
        start: The offset of the first byte.
        stop: The offset after the last byte. It may exceed the file's size.

    Returns:
        The bytes in one buffer.

    Raises:
        StorageError: If the retries time out, or if the file is shorter than it was listed.
    """
    backend = get_backend(file.access_url, file.options)
    read_block = partial(backend.read_block, file.access_url, start, stop, immutable=False)
    data = run_with_retries(read_block, "read", file.url)
    stop = min(stop, file.size or 0)
    if len(data) >= stop - start:
        return data
    return pa.py_buffer(b"".join(stream_file(file, start, stop)))


def read_small_file(access_url: str, size: int, options: StorageOptions | None) -> bytes:
    """Read a complete file with one request.

    Args:
        access_url: The file's URL, with any credentials.
        size: Its listed size.
        options: The storage options.

    Returns:
        Up to `size + 1` bytes. Any length other than `size` means that the file has changed.

    Raises:
        StorageError: If the file cannot be read.
    """
    backend = get_backend(access_url, options)
    return run_with_retries(partial(backend.read, access_url, 0, size + 1), "read", access_url)


def supports_range_reads(file: File) -> bool:
    """Test whether the end of a file can be read without downloading its start.

    Args:
        file: The file, as it was listed.

    Returns:
        False if a web server ignores the `Range` header.

    Raises:
        StorageError: If the test request fails.
    """
    backend = get_backend(file.access_url, file.options)
    return run_with_retries(partial(backend.supports_range_reads, file.access_url), "read", file.url)


def get_file_size(file: File) -> int:
    """Return a file's size. If the listing has none, download the file and count its bytes.

    Args:
        file: The file, as it was listed.

    Returns:
        The size in bytes.

    Raises:
        StorageError: If the download fails.
    """
    if file.size is not None:
        return file.size
    return sum(map(len, stream_file(file)))


def _stream_with_retries(file: File, offset: int, stop: int | None) -> Generator[bytes]:
    """After an error, open a new backend stream at the first byte that has not been yielded."""
    backend = get_backend(file.access_url, file.options)
    stream: Generator[bytes] | None = None

    def read_next() -> bytes:
        nonlocal stream
        if stream is None:
            stream = backend.stream(file, offset, stop)
        try:
            data = next(stream, b"")
            if not data and stop is not None:
                validate_unchanged(file)
                raise ConnectionError(f"it ended at byte {offset:,}, before byte {stop:,} of its listed size")
        except BaseException:
            stream.close()
            stream = None
            raise
        return data

    try:
        while offset != stop:
            data = run_with_retries(read_next, "read", file.url)
            if not data:
                return
            offset += len(data)
            yield data
    finally:
        if stream is not None:
            stream.close()
