"""The local file system."""

import errno
import os
import stat
import uuid
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import override

import pyarrow as pa

from shardmill.sizes import KiB, MiB
from shardmill.storage.backends import direct_io
from shardmill.storage.backends.base import BytesLike, WritableBackend
from shardmill.storage.backends.memory_map import map_range
from shardmill.storage.file import File
from shardmill.storage.urls import normalize_url

_MIN_MAPPED_BYTES = 256 * KiB


class LocalBackend(WritableBackend):
    """Local files. Their access URLs are paths."""

    @override
    def stat(self, access_url: str) -> File:
        """Return the metadata of a path, following symbolic links."""
        return _stat_path(normalize_url(access_url))

    @override
    def list(self, directory: str, prefix: str, page_token: str | None) -> tuple[list[File], None]:
        """Return a directory's entries in one page."""
        absolute_directory = normalize_url(directory).rstrip("/")
        files = []
        for name in os.listdir(directory):
            with suppress(FileNotFoundError):  # Another writer's temporary file.
                files.append(_stat_path(f"{absolute_directory}/{name}"))
        return files, None

    @override
    def resolve_links(self, access_url: str) -> str:
        """Return the real path."""
        return os.path.realpath(access_url)

    @override
    def read(self, access_url: str, start: int = 0, stop: int | None = None) -> bytes:
        """Read a range, with a single `pread` if it is small."""
        if stop is None or stop - start > MiB:
            with open(access_url, "rb") as file:
                file.seek(start)
                return file.read(-1 if stop is None else stop - start)
        descriptor = os.open(access_url, os.O_RDONLY)  # A file object would double the cost of a small file.
        try:
            return os.pread(descriptor, stop - start, start)
        finally:
            os.close(descriptor)

    @override
    def read_block(self, access_url: str, start: int, stop: int, immutable: bool) -> pa.Buffer:
        """Map a large range of an immutable file, and copy any other."""
        size = stop - start
        descriptor = os.open(access_url, os.O_RDONLY)
        try:
            if immutable and size >= _MIN_MAPPED_BYTES:
                mapped = map_range(access_url, descriptor, start, size)
                if mapped is not None:
                    return mapped
            return read_buffer(descriptor, start, size)
        finally:
            os.close(descriptor)

    @override
    def stream(self, file: File, start: int, stop: int | None) -> Generator[bytes]:
        """Yield a range in parts of up to 1 MiB."""
        with open(file.access_url, "rb", buffering=0) as reader:
            reader.seek(start)
            while data := reader.read(MiB if stop is None else min(MiB, stop - reader.tell())):
                yield data

    @override
    def write(self, access_url: str, parts: Sequence[BytesLike]) -> None:
        """Write a temporary file, and rename it."""
        _write_then(os.replace, access_url, parts)

    @override
    def create(self, access_url: str, data: bytes) -> bool:
        """Write a temporary file, and hard-link it, which fails if the name exists."""
        try:
            _write_then(os.link, access_url, [data])
        except FileExistsError:
            return False
        _sync_directory(os.path.dirname(access_url))
        return True

    @override
    def delete(self, access_urls: Sequence[str]) -> dict[str, str]:
        """Unlink one file."""
        [path] = access_urls
        try:
            Path(path).unlink(missing_ok=True)
        except OSError as error:
            return {path: str(error.strerror)}
        return {}

    @override
    def sync(self, directory: str) -> None:
        """Sync the directory, its subdirectories and its parent."""
        root = Path(directory)
        subdirectories = filter(Path.is_dir, root.iterdir())
        for path in (*subdirectories, root, root.parent):
            with suppress(PermissionError):  # Another user's directory, in which this run created nothing.
                _sync_directory(path)


def read_buffer(descriptor: int, offset: int, size: int) -> pa.Buffer:
    """Read into Arrow's memory pool, which aligns its allocations and reuses freed ones.

    Args:
        descriptor: A file that is open for reading.
        offset: The offset of the first byte.
        size: The number of bytes.

    Returns:
        `size` bytes, or fewer if the file ends first.
    """
    buffer = pa.allocate_buffer(size)
    filled_bytes = 0
    while filled_bytes < size:
        read_bytes = os.preadv(descriptor, [memoryview(buffer)[filled_bytes:]], offset + filled_bytes)
        if not read_bytes:
            break
        filled_bytes += read_bytes
    return buffer.slice(0, filled_bytes)


def _stat_path(path: str) -> File:
    try:
        status = os.stat(path)
    except OSError:
        if not os.path.islink(path):
            raise
        return File(path, path, is_dangling=True)
    # Tools such as `cp -p` and `tar` restore the modification time, but cannot set the inode's change time.
    change_token = f"{status.st_mtime_ns}-{status.st_ctime_ns}"
    return File(path, path, status.st_size, change_token, status.st_mtime, stat.S_ISDIR(status.st_mode))


def _write_then(publish: Callable[[str, str], None], path: str, parts: Sequence[BytesLike]) -> None:
    """Write and sync a temporary file, and then call `publish(temporary_path, path)`."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary_path = f"{path}.{uuid.uuid4().hex}.tmp"
    try:
        with open(temporary_path, "xb") as file:
            if sum(map(len, parts)) > 2 * direct_io.BUFFER_BYTES:
                direct_io.write_direct(file.fileno(), parts)
            else:
                file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        publish(temporary_path, path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)


def _sync_directory(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems do not support it.
            raise
    finally:
        os.close(descriptor)
