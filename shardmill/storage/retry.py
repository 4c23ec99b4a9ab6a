"""The only retry policy. The libraries' retries are disabled, since nested loops can take half an hour."""

import errno
import random
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from shardmill.errors import DiskFullError, NotFoundError, ShardmillError, StorageError
from shardmill.storage.urls import get_protocol, is_local, redact_text, redact_url

RETRY_TIMEOUT = 120.0
"""The seconds for which a transient error is retried."""

FIRST_RESPONSE_TIMEOUT = 8.0
"""The same for a store that has never responded, where a wrong endpoint is likelier than an outage."""

_INITIAL_DELAY = 0.05
_MAX_DELAY = 4.0

_PERMANENT_ERRNOS = {errno.EINVAL, errno.ENOSPC, errno.EROFS}
_PERMANENT_ERROR_TYPES = (
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    ValueError,
)
_CREDENTIAL_ERROR_NAMES = {
    "AuthenticationException",
    "NoCredentialsError",
    "PartialCredentialsError",
    "ProfileNotFound",
}
_PERMANENT_ERROR_NAMES = _CREDENTIAL_ERROR_NAMES | {"ParamValidationError"}
_TRANSIENT_STATUSES = {408, 409, 429, 500}
"""The exceptions to the rule that a status from 300 to 501 is permanent."""
_TRANSIENT_S3_CODES = {"BadDigest", "IncompleteBody", "RequestTimeout", "XAmzContentSHA256Mismatch"}
"""S3 sends these with status 400, although they only mean that an upload was interrupted or corrupted."""


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.cancelled = threading.Event()


_thread_state = _ThreadState()


def cancel_retries_on(event: threading.Event) -> None:
    """Make the current thread's retries cancellable.

    Args:
        event: Once it is set, the thread stops waiting, and raises the last error.
    """
    _thread_state.cancelled = event


class Backoff:
    """Exponential backoff with jitter, for one sequence of attempts."""

    def __init__(self) -> None:
        self._start_time = time.monotonic()
        self._next_delay = _INITIAL_DELAY

    def wait(self, timeout: float, min_delay: float = 0.0) -> bool:
        """Sleep before the next attempt.

        Args:
            timeout: The seconds after this object's creation within which an attempt must start.
            min_delay: The minimum seconds to sleep.

        Returns:
            False if the next attempt would start after the timeout, or if retries were cancelled.
        """
        # The system's generator: a seed that a transform sets would give all workers the same jitter.
        jitter = random.SystemRandom().uniform(0.25, 1)
        delay = max(min_delay, self._next_delay * jitter)
        self._next_delay = min(2 * self._next_delay, _MAX_DELAY)
        if time.monotonic() + delay > self._start_time + timeout:
            return False
        return not _thread_state.cancelled.wait(delay)


class ErrorResponse(NamedTuple):
    """The HTTP response that caused an exception.

    Attributes:
        status: The HTTP status, or None if no server responded.
        headers: The response headers, if the library keeps them.
        s3_code: S3's error code, such as "SlowDown".
    """

    status: int | None
    headers: Mapping[str, str]
    s3_code: str | None


def run_with_retries[T](
    action: Callable[[], T],
    operation: str,
    url: str,
    *,
    has_responded: bool = True,
    single_attempt: bool = False,
) -> T:
    """Call `action` until it succeeds, fails permanently or times out. Local errors are never retried.

    Args:
        action: Makes one attempt at a request.
        operation: The verb for the error message, such as "read".
        url: The request's target, which the error message shows redacted.
        has_responded: Whether the store has responded before. Until it has, `FIRST_RESPONSE_TIMEOUT` applies
            instead of `RETRY_TIMEOUT`.
        single_attempt: Whether to only translate the error, for a request that is not idempotent.

    Returns:
        The result of `action`.

    Raises:
        StorageError: For the last I/O error. Any other exception propagates unchanged.
    """
    backoff = Backoff()
    while True:
        try:
            return action()
        except Exception as error:
            if not _is_io_error(error):
                raise
            response = get_error_response(error)
            has_responded |= response.status is not None
            timeout = RETRY_TIMEOUT if has_responded else FIRST_RESPONSE_TIMEOUT
            can_retry = not (single_attempt or is_local(url) or _is_permanent(error, response))
            if not can_retry or not backoff.wait(timeout, _parse_retry_after(response.headers)):
                # Not chained, since the library's message may quote a signed URL.
                raise _translate_error(error, operation, url) from None


def get_error_response(error: BaseException) -> ErrorResponse:
    """Extract the server's response from a library's exception.

    Only the response identifies the error: s3fs maps several to one errno, such as SlowDown to EBUSY.

    Args:
        error: An exception of botocore, s3fs, gcsfs, aiohttp or another HTTP client.

    Returns:
        The response, whose `status` is None if neither `error` nor its cause has one.
    """
    exception: Any
    for exception in (error, error.__cause__):
        response = getattr(exception, "response", None)
        if isinstance(response, dict):  # botocore
            metadata = response.get("ResponseMetadata", {})
            s3_code = response.get("Error", {}).get("Code")
            return ErrorResponse(metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {}), s3_code)
        if type(exception).__module__.startswith("gcsfs"):
            return ErrorResponse(getattr(exception, "code", None), {}, None)
        for owner, attribute in ((exception, "status"), (response, "status_code")):
            status = getattr(owner, attribute, None)
            if isinstance(status, int):
                return ErrorResponse(status, getattr(owner, "headers", None) or {}, None)
    return ErrorResponse(None, {}, None)


def get_not_found_hint(url: str) -> str:
    """Return advice for a store that reports a file as missing when access to it is denied.

    Args:
        url: The URL that was not found.

    Returns:
        A sentence with a leading space, to append to a message. It is empty for other stores.
    """
    if get_protocol(url) == "hf":
        return " A private or gated repository needs HF_TOKEN."
    return ""


def _is_io_error(error: Exception) -> bool:
    """Other built-in exceptions, such as `KeyError`, are bugs in the code."""
    if isinstance(error, ShardmillError):
        return False
    return isinstance(error, OSError | EOFError | ValueError) or type(error).__module__ != "builtins"


def _is_permanent(error: Exception, response: ErrorResponse) -> bool:
    if response.status:
        if response.status in _TRANSIENT_STATUSES or response.s3_code in _TRANSIENT_S3_CODES:
            return False
        return 300 <= response.status <= 501
    return (
        isinstance(error, _PERMANENT_ERROR_TYPES)
        or getattr(error, "errno", None) in _PERMANENT_ERRNOS
        or type(error).__name__ in _PERMANENT_ERROR_NAMES
    )


def _parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the seconds that a `Retry-After` header requests, as either a number or a date."""
    value = headers.get("retry-after", "0")
    with suppress(ValueError):
        if value.isdecimal():
            return int(value)
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0.0


def _translate_error(error: Exception, operation: str, url: str) -> StorageError:
    prefix = f"Cannot {operation} {redact_url(url)}"
    if get_error_response(error).s3_code == "NoSuchBucket":
        return StorageError(f"{prefix}: the bucket does not exist.")
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return NotFoundError(f"{prefix}: it does not exist.{get_not_found_hint(url)}")

    cause = redact_text(getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
    is_denied = isinstance(error, PermissionError) or type(error).__name__ in _CREDENTIAL_ERROR_NAMES
    if is_denied and get_protocol(url) in ("s3", "s3a"):
        cause += ". Check the credentials: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return DiskFullError(f"{prefix}: {cause}.")
    return StorageError(f"{prefix}: {cause}.")
