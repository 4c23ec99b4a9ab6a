"""Select the backend for a URL. A process has one for each store, however many datasets it opens there."""

import os

from shardmill.errors import MissingExtraError, UsageError
from shardmill.storage.backends.base import Backend
from shardmill.storage.backends.local import LocalBackend
from shardmill.storage.file import StorageOptions
from shardmill.storage.urls import get_origin, get_protocol, is_http, is_local, redact_text, redact_url
lazy from shardmill.storage.backends.clouds import AzureBackend, GcsBackend
lazy from shardmill.storage.backends.http import HttpBackend
lazy from shardmill.storage.backends.hub import HubBackend
lazy from shardmill.storage.backends.remote import RemoteBackend, make_filesystem_factory
lazy from shardmill.storage.backends.s3 import S3Backend

HTTP_OPTIONS = ("auth", "cookies", "headers", "proxy", "ssl")

_LOCAL_BACKEND = LocalBackend()
_backends: dict[tuple[int, str, str], Backend] = {}
"""Never cleared: a forked child that released its parent's clients would close the parent's connections."""


def get_backend(access_url: str, options: StorageOptions | None) -> Backend:
    """Return this process's backend for a URL's store, creating it on first use.

    Args:
        access_url: Any URL in the store, or a local path.
        options: The storage options.

    Returns:
        A backend that is shared by all callers with the same origin and options.

    Raises:
        MissingExtraError: If the store's library belongs to an extra that is not installed.
        UsageError: If the protocol is unknown, or the URL or options are invalid.
    """
    if is_local(access_url):
        return _LOCAL_BACKEND
    key = (os.getpid(), get_origin(access_url), repr(options or None))
    return _backends.get(key) or _backends.setdefault(key, _create_backend(access_url, options))


def _create_backend(access_url: str, options: StorageOptions | None) -> Backend:
    """Create a remote backend. Each is imported lazily, since its library is slow to import.

    One set of options may serve both a run's sources and its dataset. So HTTP receives only `HTTP_OPTIONS`,
    and a bucket's keys are never sent to a web server.
    """
    all_options = dict(options or {})
    if is_http(access_url):
        all_options = {**all_options.get("client_kwargs", {}), **all_options}
        return HttpBackend(options, {name: all_options[name] for name in HTTP_OPTIONS if name in all_options})

    client_options = {name: value for name, value in all_options.items() if name not in HTTP_OPTIONS}
    protocol = get_protocol(access_url)
    try:
        if protocol in ("s3", "s3a"):
            return S3Backend(access_url, options, client_options)
        if "secret" in client_options:  # These are for S3, whose `token` must not be sent to another service.
            client_options = {}
        if protocol in ("gcs", "gs"):
            return GcsBackend(options, client_options)
        if protocol in ("abfs", "abfss", "az"):
            return AzureBackend(access_url, options, client_options)
        if protocol == "hf":
            return HubBackend(options, client_options)
        return RemoteBackend(options, make_filesystem_factory(access_url, client_options))
    except MissingExtraError:
        raise
    except (ImportError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot open {redact_url(access_url)}: {redact_text(str(error))}") from None
