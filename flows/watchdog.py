"""Mark runs whose process has died as Crashed, which also frees their concurrency slots.

Prefect's runner does this for its own child processes. If the runner died too, as with its machine, missing
heartbeats are the only evidence. A live run that is wrongly marked stops, and its checkpoints are kept.
"""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.states import Cancelled, Crashed

from shardmill.flows.events import HEARTBEAT_EVENT, HEARTBEAT_SECONDS
from shardmill.storage.urls import redact_text

HEARTBEAT_TIMEOUT = timedelta(seconds=4 * HEARTBEAT_SECONDS)
_POLL_INTERVAL_SECONDS = 10
_ACTIVE_RUNS_FILTER = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}


@contextmanager
def run_watchdog(deployment_ids: Sequence[UUID]) -> Iterator[None]:
    """Call `terminate_stale_runs` periodically on a thread, until the context exits.

    Args:
        deployment_ids: The deployments whose runs are monitored.
    """
    stop_event = threading.Event()

    def poll_runs() -> None:
        delay = 0.0
        while not stop_event.wait(delay):
            try:
                terminate_stale_runs(deployment_ids, HEARTBEAT_TIMEOUT)
                delay = _POLL_INTERVAL_SECONDS
            except Exception as error:
                message = redact_text(str(error))
                logging.getLogger("shardmill").warning("Cannot check for crashed runs: %s", message)
                # The server received no heartbeats either, so every run gets a full timeout again.
                delay = HEARTBEAT_TIMEOUT.total_seconds()

    thread = threading.Thread(
        target=copy_context().run, args=[poll_runs], name="shardmill-watchdog", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        stop_event.set()


def terminate_stale_runs(deployment_ids: Sequence[UUID], timeout: timedelta) -> None:
    """Set each active run without a recent heartbeat to Crashed, or to Cancelled if it was being cancelled.

    Args:
        deployment_ids: The deployments whose runs are checked.
        timeout: The maximum time since a run's last heartbeat or state change.
    """
    cutoff_time = datetime.now(UTC) - timeout
    message = f"The run's process has sent no heartbeat for {timeout.total_seconds():.0f} s."
    with get_client(sync_client=True) as client:
        active_runs = client.read_flow_runs(
            deployment_filter=DeploymentFilter.model_validate({"id": {"any_": deployment_ids}}),
            flow_run_filter=FlowRunFilter.model_validate(_ACTIVE_RUNS_FILTER),
        )
        for run in active_runs:
            if (
                not run.state
                or run.state.timestamp >= cutoff_time
                or _has_heartbeat(client, run, cutoff_time)
            ):
                continue
            current_state = client.read_flow_run(run.id).state
            if current_state and current_state.id == run.state.id:
                create_state = Cancelled if run.state.is_cancelling() else Crashed
                client.set_flow_run_state(run.id, create_state(message=message), force=True)


def _has_heartbeat(client: SyncPrefectClient, run: FlowRun, since: datetime) -> bool:
    event_filter = {
        "occurred": {"since": since.isoformat(), "until": (since + timedelta(days=1)).isoformat()},
        "event": {"name": [HEARTBEAT_EVENT]},
        "resource": {"id": [f"prefect.flow-run.{run.id}"]},
    }
    response = client.request("POST", "/events/filter", json={"filter": event_filter, "limit": 1})
    return bool(response.json()["events"])
