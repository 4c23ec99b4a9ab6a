"""S3, through s3fs. Listings and deletions call the API directly, since s3fs's own hide some failures."""

import errno
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, override

import pyarrow as pa
from fsspec.asyn import sync
lazy import s3fs

from shardmill.storage.backends import base
from shardmill.storage.backends.native_s3 import NativeReader
from shardmill.storage.backends.remote import BucketBackend
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.urls import get_origin

_TRANSIENT_DELETE_CODES = {"InternalError", "ServiceUnavailable", "SlowDown"}
_DIRECTORY_BUCKET_SUFFIXES = ("--x-s3", "--xa-s3")
"""Reserved for S3 Express buckets and their access points, which list only prefixes that end in `/`."""


class S3Backend(BucketBackend):
    """One S3 bucket.

    Args:
        access_url: Any URL in the bucket.
        options: The user's storage options.
        client_options: The options to pass to s3fs.

    Raises:
        ValueError: If `access_url` holds credentials.
    """

    delete_batch_size = 1000

    def __init__(
        self, access_url: str, options: StorageOptions | None, client_options: dict[str, Any]
    ) -> None:
        self._origin = get_origin(access_url)
        self._bucket = self._origin.partition("://")[2]
        if ":" in self._bucket or "@" in self._bucket:
            raise ValueError("an S3 URL must not hold keys. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        super().__init__(options, partial(_create_filesystem, client_options))
        self._filesystem = self._create_filesystem()
        self._native_reader = NativeReader(self._filesystem, self._bucket, client_options)

    @override
    def stat(self, access_url: str) -> File:
        """Fetch the metadata of an object, a prefix or the bucket."""
        key = self._get_key(access_url)
        if not key:  # Unlike HEAD, a listing's error states that the bucket is missing.
            self._call_api("list_objects_v2", MaxKeys=1)
            return self._make_file(access_url, {"type": "directory"})
        return self._make_file(access_url, self._filesystem.info(f"{self._bucket}/{key}", refresh=True))

    @override
    def list(self, directory: str, prefix: str, page_token: str | None) -> tuple[list[File], str | None]:
        """Fetch one page of a recursive listing."""
        if self._bucket.endswith(_DIRECTORY_BUCKET_SUFFIXES):
            prefix = ""
        request = {"Prefix": f"{self._get_key(directory)}/".lstrip("/") + prefix}
        if page_token:
            request["ContinuationToken"] = page_token
        response = self._call_api("list_objects_v2", **request)
        if "IsTruncated" not in response:
            raise ConnectionError("the listing's response is incomplete: it has no IsTruncated field")
        files = [
            self._make_file(f"{self._origin}/{item['Key']}", {"size": item["Size"], "type": "file", **item})
            for item in response.get("Contents", [])
            if not item["Key"].endswith("/")
        ]
        next_token = response["NextContinuationToken"] if response["IsTruncated"] else None
        return files, next_token

    @override
    def read(self, access_url: str, start: int = 0, stop: int | None = None, **conditions: str) -> bytes:
        """Read a range with one GetObject request, which has `conditions` such as `IfMatch`."""
        request = {"Bucket": self._bucket, "Key": self._get_key(access_url), **self._filesystem.req_kw}
        if start or stop is not None:
            request["Range"] = base.format_range_header(start, stop)

        async def get_object() -> bytes:
            response = await self._filesystem._call_s3("get_object", **request, **conditions)
            body = response["Body"]
            try:
                return bytes(await body.read())
            finally:
                body.close()

        return bytes(sync(self._filesystem.loop, get_object))

    @override
    def read_block(self, access_url: str, start: int, stop: int, immutable: bool) -> pa.Buffer:
        """Read through obstore, or else through s3fs."""
        data = self._native_reader.read(self._get_key(access_url), start, stop)
        if data is None:
            return pa.py_buffer(self.read(access_url, start, stop))
        return data

    @override
    def stream(self, file: File, start: int, stop: int | None) -> Generator[bytes]:
        """Read consecutive ranges, each on condition that the object still has its listed ETag."""
        assert stop is not None
        for offset in range(start, stop, base.STREAM_REQUEST_BYTES):
            request_stop = min(offset + base.STREAM_REQUEST_BYTES, stop)
            yield self.read(file.access_url, offset, request_stop, IfMatch=file.change_token)

    @override
    def delete(self, access_urls: Sequence[str]) -> dict[str, str]:
        """Send one DeleteObjects request. A transient error for any key raises, so that it is retried."""
        objects = [{"Key": self._get_key(access_url)} for access_url in access_urls]
        response = self._call_api("delete_objects", Delete={"Objects": objects, "Quiet": True})
        codes_by_url = {
            f"{self._origin}/{error['Key']}": error["Code"]
            for error in response.get("Errors", [])
            if error["Code"] != "NoSuchKey"
        }
        transient_codes = _TRANSIENT_DELETE_CODES.intersection(codes_by_url.values())
        if transient_codes:
            raise OSError(errno.EBUSY, transient_codes.pop())
        return codes_by_url

    def _get_key(self, access_url: str) -> str:
        return access_url[len(self._origin) :].strip("/")

    def _call_api(self, method: str, **request: Any) -> dict[str, Any]:
        filesystem = self._filesystem
        return dict(filesystem.call_s3(method, Bucket=self._bucket, **filesystem.req_kw, **request))


def _create_filesystem(client_options: dict[str, Any]) -> Any:
    config = {
        "connect_timeout": base.CONNECT_TIMEOUT,
        "read_timeout": base.READ_TIMEOUT,
        "max_pool_connections": base.MAX_CONNECTIONS,
        "retries": {"total_max_attempts": 1},
        **client_options.get("config_kwargs", {}),
    }
    filesystem = s3fs.S3FileSystem(**client_options | {"config_kwargs": config, "use_listings_cache": False})
    filesystem.retries = 1
    return filesystem
