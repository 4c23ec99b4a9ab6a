"""Files on a web server, fetched as curl would: through the environment's proxy, with URLs unmodified.

The server need not support HEAD, which a presigned URL rejects, or `Range`: if that is ignored, the bytes
before the offset are read and discarded.
"""

import weakref
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, override
from urllib.parse import quote

import aiohttp
from fsspec.asyn import get_loop, sync
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from shardmill.errors import ChangedError
from shardmill.sizes import MiB
from shardmill.storage.backends import base
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.urls import normalize_url

_READ_BYTES = 2 * MiB


class HttpBackend(base.Backend):
    """One web server, through aiohttp.

    Args:
        options: The user's storage options.
        request_options: The options to pass with each of aiohttp's requests.
    """

    def __init__(self, options: StorageOptions | None, request_options: dict[str, Any]) -> None:
        super().__init__(options)
        self._request_options = request_options
        self._loop = get_loop()
        self._session: aiohttp.ClientSession | None = None

    @override
    def stat(self, access_url: str) -> File:
        """Send HEAD, and then GET if that fails or reports no size."""
        try:
            with self._open_response("HEAD", access_url) as response:
                file = self._make_file(access_url, response)
                if file.size:
                    return file
        except (_StatusError, FileNotFoundError) as error:
            if getattr(error, "status", None) in (429, 503):  # The server is busy, and may well support HEAD.
                raise
        with self._open_response("GET", access_url) as response:
            return self._make_file(access_url, response)

    @override
    def list(self, directory: str, prefix: str, page_token: str | None) -> tuple[list[File], None]:
        """Raise `FileNotFoundError`, since HTTP has no listings."""
        raise FileNotFoundError

    @override
    def read(self, access_url: str, start: int = 0, stop: int | None = None) -> bytes:
        """Read a range with one GET."""
        return b"".join(self.stream(File(normalize_url(access_url), access_url), start, stop))

    @override
    def stream(self, file: File, start: int, stop: int | None) -> Generator[bytes]:
        """Stream the body of one GET. Raise `ChangedError` if its headers contradict the listing."""
        is_complete_file = not start and stop == file.size
        range_header = None if is_complete_file else base.format_range_header(start, stop)
        with self._open_response("GET", file.access_url, range_header) as response:
            current = self._make_file(file.access_url, response)
            if _has_changed(file, current):
                raise ChangedError(file.url)
            offset = start if response.status == 206 else 0
            while offset != stop:
                requested_bytes = _READ_BYTES if stop is None else min(_READ_BYTES, stop - offset)
                data = sync(self._loop, response.content.read, requested_bytes)
                if not data:
                    break
                offset += len(data)
                if offset > start:
                    yield data[start - offset :]  # A negative index, which drops any bytes before `start`.
            size = file.size if current.size is None else current.size
            if size is not None and offset not in (stop, size):
                raise ConnectionError(f"the connection closed at byte {offset:,} of {size:,}")

    @override
    def supports_range_reads(self, access_url: str) -> bool:
        """Request one byte, and return whether the response is partial."""
        with self._open_response("GET", access_url, base.format_range_header(1, 2)) as response:
            return response.status == 206

    @contextmanager
    def _open_response(
        self, method: str, access_url: str, range_header: str | None = None
    ) -> Iterator[aiohttp.ClientResponse]:
        headers = {**self._request_options.get("headers", {}), "Accept-Encoding": "identity"}
        if range_header:
            headers["Range"] = range_header
        # Percent-escapes are not normalized, since a signature covers them.
        url = URL(quote(access_url, safe="%/:?#[]@!$&'()*+,;="), encoded=True)
        request_options = self._request_options | {"headers": headers}
        try:
            response = sync(self._loop, self._send_request, method, url, request_options)
        except aiohttp.TooManyRedirects as error:
            raise ValueError(  # This type is not retried.
                f"the server redirects in a loop, through {error.history[-1].url}. "
                "Check the URL, and whether it needs a login or a cookie"
            ) from None
        try:
            if response.status in (404, 410):
                raise FileNotFoundError
            if response.status >= 300:
                raise _StatusError(response)
            yield response
        finally:
            self._loop.call_soon_threadsafe(response.release)

    async def _send_request(
        self, method: str, url: URL, request_options: dict[str, Any]
    ) -> aiohttp.ClientResponse:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                timeout=aiohttp.ClientTimeout(sock_connect=base.CONNECT_TIMEOUT, sock_read=base.READ_TIMEOUT),
                auto_decompress=False,
                read_bufsize=_READ_BYTES,
                requote_redirect_url=False,
                trust_env=True,
            )
            weakref.finalize(self, HTTPFileSystem.close_session, self._loop, self._session)
        return await self._session.request(method, url, **request_options)

    def _make_file(self, access_url: str, response: aiohttp.ClientResponse) -> File:
        size = _get_file_size(response)
        change_token = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
        return File(normalize_url(access_url), access_url, size, change_token, options=self.options)


def _get_file_size(response: aiohttp.ClientResponse) -> int | None:
    """Return the size of the complete file, if the headers state it."""
    total = response.headers.get("Content-Range", "").rpartition("/")[2]
    if total.isdecimal():
        return int(total)
    if response.status == 206:
        return None
    return response.content_length


def _has_changed(listed: File, current: File) -> bool:
    """Compare the change tokens and the sizes, where both are known."""
    if listed.change_token and current.change_token and listed.change_token != current.change_token:
        return True
    return None not in (listed.size, current.size) and listed.size != current.size


class _StatusError(OSError):
    """An HTTP error status. aiohttp's own exception quotes the URL, which may hold credentials."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        super().__init__(f"the server responded with {response.status} {response.reason}")
        self.status = response.status
        self.headers = response.headers
