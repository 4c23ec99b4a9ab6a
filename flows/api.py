"""The Prefect API that a run reports to: the configured one, an ephemeral one, or one started for `serve`."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prefect import get_client, settings

from shardmill.errors import ShardmillError
from shardmill.storage.urls import redact_text, redact_url

START_TIMEOUT = 180
"""Seconds that a server may take to start. Its first start also creates its database."""
_STOP_TIMEOUT = 20

# Without these, `prefect deployment run --watch` reports that a run failed, but not the cause.
_LOG_STREAMING_ENVIRONMENT = {
    "PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED": "true",
    "PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED": "true",
}


def get_api_url() -> str | None:
    """Return the redacted URL of the configured API, or None if none is configured."""
    url = settings.get_current_settings().api.url
    return redact_url(url) if url else None


def get_ui_url() -> str:
    """Return the redacted URL of the configured UI, or an empty string."""
    return redact_url(settings.get_current_settings().ui_url or "")


@contextmanager
def ensure_api() -> Iterator[None]:
    """Check that the configured API responds. If there is none, enable Prefect's ephemeral server.

    Raises:
        ShardmillError: The configured API fails its health check.
    """
    url = get_api_url()
    if url:
        error = _check_health()
        if error:
            raise ShardmillError(
                f"The Prefect API at {url} does not respond: {redact_text(str(error)).rstrip('.')}. "
                "Start the server, or correct PREFECT_API_URL."
            )
        yield
        return
    with settings.temporary_settings(
        {settings.PREFECT_SERVER_EPHEMERAL_ENABLED: True},
        set_defaults={
            settings.PREFECT_SERVER_ANALYTICS_ENABLED: False,
            settings.PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS: START_TIMEOUT,
        },
    ):
        yield


@contextmanager
def run_local_server(port: int) -> Iterator[None]:
    """Run `prefect server` and use it as the API until the context exits.

    Args:
        port: The port to listen on. The server has no authentication, so it binds only to loopback.

    Raises:
        ShardmillError: `port` is in use, or the server does not start.
    """
    url = f"http://127.0.0.1:{port}"
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            raise ShardmillError(
                f"Port {port} is in use. Choose another with --port. If a Prefect server listens on it, "
                f"omit --local-server and set PREFECT_API_URL={url}/api"
            )
    command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)]
    overrides: dict[Any, str] = {settings.PREFECT_API_URL: f"{url}/api", settings.PREFECT_UI_URL: url}
    with settings.temporary_settings(overrides) as current_settings:
        settings_environment = current_settings.to_environment_variables(exclude_unset=True)
        # A new session keeps Ctrl-C from stopping the server before the runs report their final state.
        server = subprocess.Popen(
            [*command, "--analytics-off"],
            env=_LOG_STREAMING_ENVIRONMENT | os.environ | settings_environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            _wait_until_healthy(server)
            yield
        finally:
            server.terminate()
            try:
                server.wait(_STOP_TIMEOUT)
            except subprocess.TimeoutExpired:
                server.kill()


def _wait_until_healthy(server: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_TIMEOUT
    while _check_health():
        if server.poll() is not None or time.monotonic() > deadline:
            raise ShardmillError("The Prefect server did not start. Run `prefect server start` to see why.")
        time.sleep(0.2)


def _check_health() -> Exception | None:
    with get_client(sync_client=True) as client:
        return client.api_healthcheck()
