"""Blocks from S3 through obstore, which is native from request to buffer.

s3fs takes several times the CPU for a block, all of it under the GIL and beside the training loop. It still
decides the endpoint, region, credentials and proxy, and serves the options that obstore lacks. It also
repeats every read that fails here, so that retries and error messages have one source.
"""

import math
import os
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
from fsspec.asyn import sync
from fsspec.config import apply_config
lazy from botocore.credentials import ReadOnlyCredentials
lazy from obstore.store import S3Store

from shardmill.storage.backends import base

_SUPPORTED_OPTIONS = {"anon", "endpoint_url", "key", "profile", "region_name", "secret", "token"}
_REFRESH_SECONDS = 120
"""botocore replaces temporary credentials at least ten minutes before they expire."""
_COOLDOWN_SECONDS = 10

_obstore_process_ids: set[int] = set()
"""The processes that have used obstore. Its threads do not survive a fork, so it hangs in their children."""


class NativeReader:
    """Reads byte ranges from one bucket through obstore, configured as s3fs's client is.

    Args:
        filesystem: The s3fs file system whose configuration to follow.
        bucket: The bucket's name.
        client_options: The options of `filesystem`. One that obstore lacks disables this reader.
    """

    def __init__(self, filesystem: Any, bucket: str, client_options: dict[str, Any]) -> None:
        self._filesystem = filesystem
        self._bucket = bucket
        self._lock = threading.Lock()
        self._config: _ClientConfig | None = None
        self._client: Any = None
        self._refresh_deadline = 0.0

        # Adds the FSSPEC_S3_* variables and fsspec's configuration files.
        options = apply_config(type(filesystem), client_options)
        option_names = {*options, *(options.get("client_kwargs") or ())} - {"client_kwargs"}
        is_usable = option_names <= _SUPPORTED_OPTIONS and _obstore_process_ids <= {os.getpid()}
        self._cooldown_deadline = 0.0 if is_usable else math.inf

    def read(self, key: str, start: int, stop: int) -> pa.Buffer | None:
        """Read a byte range.

        Args:
            key: The object's key.
            start: The offset of the first byte.
            stop: The offset after the last byte.

        Returns:
            The bytes, or None if s3fs must read them: this reader is disabled, or has recently failed.
        """
        if time.monotonic() < self._cooldown_deadline:
            return None
        try:
            data = pa.py_buffer(self._get_client().get_range(key, start=start, end=stop))
        except Exception:
            self._cooldown_deadline = time.monotonic() + _COOLDOWN_SECONDS
            self._refresh_deadline = 0.0
            return None
        if data.address % 8:  # Arrow requires aligned buffers.
            return pa.py_buffer(data.to_pybytes())
        return data

    def _get_client(self) -> Any:
        with self._lock:
            if time.monotonic() > self._refresh_deadline:
                config = sync(self._filesystem.loop, _resolve_config, self._filesystem, self._bucket)
                if config != self._config:
                    _obstore_process_ids.add(os.getpid())
                    self._client = _create_store(self._bucket, config)
                self._config = config
                self._refresh_deadline = time.monotonic() + _REFRESH_SECONDS
            return self._client


@dataclass(frozen=True, repr=False)
class _ClientConfig:
    """How botocore reads from a bucket, given the options, the environment and the profile."""

    bucket_url: str
    region: str
    credentials: ReadOnlyCredentials | None
    proxy_url: str | None
    ca_bundle: str | None


async def _resolve_config(filesystem: Any, bucket: str) -> _ClientConfig:
    """Return the configuration of s3fs's client. Raises `ValueError` unless it signs with plain SigV4."""
    client = await filesystem.set_session()
    if _is_amazon(client.meta.endpoint_url):
        # botocore follows a bucket to its region and remembers it, and obstore does not.
        await filesystem._call_s3("head_bucket", Bucket=bucket)
    operation = client.meta.service_model.operation_model("GetObject")
    context: dict[str, Any] = {"client_config": client.meta.config}
    bucket_url, *_ = await client._resolve_endpoint_ruleset(operation, {"Bucket": bucket}, context)
    signing = context["signing"]
    credentials = None
    if not filesystem.anon:
        scheme = (context["auth_type"], signing["signing_name"], client.meta.config.signature_version)
        if scheme != ("v4", "s3", "s3v4"):
            raise ValueError(f"obstore does not support the signing scheme {scheme}.")
        credentials = await client._request_signer._credentials.get_frozen_credentials()
    session = client._endpoint.http_session
    return _ClientConfig(
        bucket_url=bucket_url,
        region=signing.get("region", "us-east-1"),
        credentials=credentials,
        proxy_url=session._proxy_config.proxy_url_for(bucket_url),
        ca_bundle=session._verify if isinstance(session._verify, str) else None,
    )


def _is_amazon(endpoint: str) -> bool:
    return endpoint.endswith((".amazonaws.com", ".amazonaws.com.cn"))


def _create_store(bucket: str, config: _ClientConfig) -> S3Store:
    """obstore takes each omitted option from an `AWS_*` variable, so this sets all that affect a GET."""
    options: dict[str, Any] = {
        "aws_endpoint_url_s3": config.bucket_url,  # It takes precedence over `endpoint`.
        "virtual_hosted_style_request": True,  # The URL already names the bucket, in its host or its path.
        "region": config.region,
        "skip_signature": config.credentials is None,
        "request_payer": False,
        "s3_express": False,
        "unsigned_payload": False,
        "server_side_encryption": "AES256",  # It cannot be unset, and only "sse-c" adds headers to a GET.
        "retry_config": {"max_retries": 0},
        "client_options": _get_client_options(config),
    }
    if config.credentials:
        # Keys that are passed as options would be combined with AWS_SESSION_TOKEN.
        key, secret, token, *_ = config.credentials
        credential = {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": None}
        options["credential_provider"] = lambda: credential
    return S3Store(bucket, **options)


def _get_client_options(config: _ClientConfig) -> dict[str, Any]:
    options: dict[str, Any] = {
        "allow_http": True,
        "connect_timeout": timedelta(seconds=base.CONNECT_TIMEOUT),
        "read_timeout": timedelta(seconds=base.READ_TIMEOUT),
        "timeout": timedelta(hours=1),
        "proxy_url": config.proxy_url,
    }
    if config.proxy_url is None:
        # Only an explicit proxy disables ALL_PROXY and the like, so set one that excludes the bucket's host.
        options |= {"proxy_url": config.bucket_url, "proxy_excludes": urlsplit(config.bucket_url).hostname}
    if config.ca_bundle:
        options["root_certificate"] = Path(config.ca_bundle).read_bytes()
    return options
