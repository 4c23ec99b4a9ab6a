"""Google Cloud Storage and Azure Blob Storage, where they differ from a generic fsspec file system."""

import atexit
import gzip
import weakref
from abc import abstractmethod
from collections.abc import Generator
from functools import partial
from typing import Any, override

from fsspec.asyn import sync
lazy from azure.core.exceptions import ResourceNotFoundError

from shardmill.storage.backends import base
from shardmill.storage.backends.remote import BucketBackend
from shardmill.storage.file import File, StorageOptions
lazy from shardmill.storage.backends.gcs import GcsFileSystem

# A cached listing may be stale, and several threads would mutate it at once.
_NO_CACHE_OPTIONS = {"use_listings_cache": False, "skip_instance_cache": True}


class _CloudBackend(BucketBackend):
    """Reads stored bytes, to which sizes and offsets refer. The libraries would undo a `Content-Encoding`."""

    @override
    def read(self, access_url: str, start: int = 0, stop: int | None = None) -> bytes:
        """Read a range. An object with `Content-Encoding: gzip` can only be read complete."""
        data, content_encoding = self._read_stored_range(access_url, start, stop)
        if content_encoding != "gzip":
            return data
        if not start and stop is None:
            return gzip.decompress(data)
        raise ValueError(
            "it is stored with `Content-Encoding: gzip`, which is supported only for formats that are read "
            "as a stream, such as JSON Lines and tar. Upload it again without that encoding"
        )

    @override
    def stream(self, file: File, start: int, stop: int | None) -> Generator[bytes]:
        """Yield the stored bytes. The readers of streams detect gzip by its magic number."""
        assert stop is not None
        for offset in range(start, stop, base.STREAM_REQUEST_BYTES):
            request_stop = min(offset + base.STREAM_REQUEST_BYTES, stop)
            data, _ = self._read_stored_range(file.access_url, offset, request_stop)
            yield data
            if len(data) < base.STREAM_REQUEST_BYTES:
                return

    def _read_stored_range(self, access_url: str, start: int, stop: int | None) -> tuple[bytes, str | None]:
        with self._use_filesystem(access_url) as (filesystem, path):
            result: tuple[bytes, str | None] = sync(
                filesystem.loop, self._fetch_range, filesystem, path, start, stop
            )
        return result

    @abstractmethod
    async def _fetch_range(
        self, filesystem: Any, path: str, start: int, stop: int | None
    ) -> tuple[bytes, str | None]:
        """Return a range of the stored bytes, and the object's `Content-Encoding`."""


class GcsBackend(_CloudBackend):
    """Google Cloud Storage, through gcsfs.

    Args:
        options: The user's storage options.
        client_options: The options to pass to gcsfs.
    """

    def __init__(self, options: StorageOptions | None, client_options: dict[str, Any]) -> None:
        session_options = {
            **(client_options.get("session_kwargs") or {}),
            "auto_decompress": False,
            "skip_auto_headers": ["Accept-Encoding"],
        }
        client_options = client_options | _NO_CACHE_OPTIONS | {"session_kwargs": session_options}
        super().__init__(options, partial(GcsFileSystem, **client_options))

    @override
    async def _fetch_range(
        self, filesystem: Any, path: str, start: int, stop: int | None
    ) -> tuple[bytes, str | None]:
        request_headers = {"Accept-Encoding": "gzip"}  # Otherwise GCS decompresses, and ignores Range.
        if start or stop is not None:
            request_headers["Range"] = base.format_range_header(start, stop)
        status, headers, _, data = await filesystem._request(
            "GET", filesystem.url(path), headers=request_headers
        )
        if status != 206:
            data = data[start:stop]
        return data, headers.get("Content-Encoding")


class AzureBackend(_CloudBackend):
    """Azure Blob Storage, through adlfs.

    Args:
        access_url: Any URL in the container. It may name the account.
        options: The user's storage options.
        client_options: The options to pass to adlfs.

    Raises:
        MissingExtraError: If the `azure` extra is not installed.
    """

    def __init__(
        self, access_url: str, options: StorageOptions | None, client_options: dict[str, Any]
    ) -> None:
        from shardmill.storage.backends.azure import AzureFileSystem  # Reports a missing extra now.

        def create_filesystem() -> Any:
            account_options = AzureFileSystem._get_kwargs_from_urls(access_url)
            filesystem = AzureFileSystem(**account_options | client_options | _NO_CACHE_OPTIONS)
            # Its finalizers need fsspec's thread, which may be stopped first at exit, with a traceback.
            for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
                registration = finalizer.peek()
                if registration and registration[0] is filesystem:
                    atexit.register(finalizer)
            return filesystem

        super().__init__(options, create_filesystem)

    @override
    async def _fetch_range(
        self, filesystem: Any, path: str, start: int, stop: int | None
    ) -> tuple[bytes, str | None]:
        container, blob, version_id = filesystem.split_path(path)
        async with filesystem.service_client.get_blob_client(container, blob) as client:
            try:
                download = await client.download_blob(
                    offset=start if start or stop is not None else None,
                    length=None if stop is None else stop - start,
                    version_id=version_id,
                    decompress=False,
                    max_concurrency=filesystem.max_concurrency,
                    **filesystem._timeout_kwargs,
                )
            except ResourceNotFoundError:
                raise FileNotFoundError(path) from None
            return await download.readall(), download.properties.content_settings.content_encoding
