"""Any fsspec file system. It receives only the user's options, since each accepts different ones."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, override

import fsspec

from shardmill.storage.backends.base import Backend, BytesLike, WritableBackend
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.retry import get_error_response
from shardmill.storage.urls import get_origin, get_protocol, join_url, normalize_url

FilesystemFactory = Callable[[], Any]

_CHANGE_TOKEN_KEYS = ("ETag", "etag", "blob_id", "generation")
_MODIFIED_TIME_KEYS = ("LastModified", "mtime", "last_modified", "updated", "modify", "created")
_SFTP_PROTOCOLS = ("sftp", "ssh")


def make_filesystem_factory(access_url: str, client_options: dict[str, Any]) -> FilesystemFactory:
    """Import a URL's file system now, and defer its construction, which may connect and need retries.

    Args:
        access_url: Any URL in the store.
        client_options: The options to pass to the file system.

    Returns:
        A function that creates the file system.

    Raises:
        ImportError: If the file system's library is not installed.
        ValueError: If fsspec does not know the protocol.
    """
    fsspec.get_filesystem_class(re.split("::|://", access_url)[0])
    return partial(_create_filesystem, access_url, client_options)


def _create_filesystem(access_url: str, client_options: dict[str, Any]) -> Any:
    try:
        return fsspec.core.url_to_fs(access_url, **client_options, skip_instance_cache=True)[0]
    except TypeError as error:
        raise ValueError(f"its file system does not accept these storage options ({error})") from None


class RemoteBackend(Backend):
    """Read access through fsspec's generic interface.

    Args:
        options: The user's storage options.
        create_filesystem: Called on first use, and again after a single connection has failed.
    """

    def __init__(self, options: StorageOptions | None, create_filesystem: FilesystemFactory) -> None:
        super().__init__(options)
        self._create_filesystem = create_filesystem
        self._filesystem: Any = None
        self._lock = threading.RLock()

    @override
    def stat(self, access_url: str) -> File:
        """Fetch the metadata, bypassing fsspec's cache of listings."""
        with self._use_filesystem(access_url) as (filesystem, path):
            for cached_path in (path, filesystem._parent(path)):
                filesystem.dircache.pop(cached_path, None)
            try:
                return self._make_file(access_url, filesystem.info(path))
            except FileNotFoundError:
                if get_protocol(access_url) not in _SFTP_PROTOCOLS:
                    raise
                filesystem.ftp.lstat(path)  # Raises too, unless it is a symbolic link.
                return File(normalize_url(access_url), access_url, options=self.options, is_dangling=True)

    @override
    def resolve_links(self, access_url: str) -> str:
        """Resolve links over SFTP. Other file systems are assumed to have none."""
        if get_protocol(access_url) in _SFTP_PROTOCOLS:
            with suppress(FileNotFoundError), self._use_filesystem(access_url) as (filesystem, path):
                return f"{get_origin(access_url)}{filesystem.ftp.normalize(path)}"
        return access_url

    @override
    def list(self, directory: str, prefix: str, page_token: str | None) -> tuple[list[File], str | None]:
        """Return a directory's entries in one page, following symbolic links."""
        with self._use_filesystem(directory) as (filesystem, path):
            filesystem.invalidate_cache(path)
            infos = filesystem.ls(path, detail=True)
        files = []
        for info in infos:
            if info["name"].strip("/") == path.strip("/"):  # Some file systems list the directory itself.
                continue
            access_url = join_url(directory, info["name"].rstrip("/").rpartition("/")[2])
            if info["type"] == "link":
                files.append(self.stat(access_url))
            else:
                files.append(self._make_file(access_url, info))
        return files, None

    @override
    def read(self, access_url: str, start: int = 0, stop: int | None = None) -> bytes:
        """Read a range with `cat_file`."""
        with self._use_filesystem(access_url) as (filesystem, path):
            return bytes(filesystem.cat_file(path, start=start or None, end=stop))

    @contextmanager
    def _use_filesystem(self, access_url: str) -> Iterator[tuple[Any, str]]:
        """Yield the file system, and the path of `access_url` in it."""
        with self._lock:
            if self._filesystem is None:
                self._filesystem = self._create_filesystem()
            filesystem = self._filesystem
        # FTP and SFTP have one connection, which serves one request at a time and does not reconnect.
        has_single_connection = hasattr(filesystem, "ftp")
        request_lock: AbstractContextManager[Any] = self._lock if has_single_connection else nullcontext()
        try:
            with request_lock:
                unchained_url = re.sub(r"^(\w+::)+", "", access_url)
                path = filesystem._strip_protocol(unchained_url).rstrip("/")
                yield filesystem, path or "/"
        except Exception as error:
            if has_single_connection and not isinstance(error, FileNotFoundError):
                self._filesystem = None
            raise

    def _make_file(self, access_url: str, info: dict[str, Any]) -> File:
        """Convert one of fsspec's `info` dictionaries, whose keys depend on the file system."""
        modified = _get_first_value(info, _MODIFIED_TIME_KEYS, default="")
        if hasattr(modified, "timestamp"):
            modified = modified.timestamp()
        return File(
            url=normalize_url(access_url),
            access_url=access_url,
            size=info.get("size"),
            change_token=str(_get_first_value(info, _CHANGE_TOKEN_KEYS, default=modified)),
            modified_time=modified if isinstance(modified, int | float) else 0.0,
            is_directory=info["type"] == "directory",
            options=self.options,
        )


class BucketBackend(RemoteBackend, WritableBackend):
    """An object store with conditional writes. fsspec's generic "create" mode checks first, which races."""

    @override
    def write(self, access_url: str, parts: Sequence[BytesLike]) -> None:
        """Upload an object."""
        with self._use_filesystem(access_url) as (filesystem, path):
            filesystem.pipe_file(path, b"".join(parts))

    @override
    def create(self, access_url: str, data: bytes) -> bool:
        """Upload an object under the precondition that it is absent."""
        with self._use_filesystem(access_url) as (filesystem, path):
            try:
                filesystem.pipe_file(path, data, mode="create")
            except OSError as error:
                if isinstance(error, FileExistsError) or get_error_response(error).status == 412:
                    return False
                raise
        return True

    @override
    def delete(self, access_urls: Sequence[str]) -> dict[str, str]:
        """Delete one object."""
        [access_url] = access_urls
        with self._use_filesystem(access_url) as (filesystem, path), suppress(FileNotFoundError):
            filesystem.rm_file(path)
        return {}


def _get_first_value(info: dict[str, Any], keys: Sequence[str], default: Any) -> Any:
    """Return the first non-empty value among those of `keys`."""
    return next(filter(None, map(info.get, keys)), default)
