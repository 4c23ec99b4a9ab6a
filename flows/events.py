"""Send a flow run's events and heartbeats over the REST API.

Prefect's `emit_event` and its own heartbeats use a WebSocket, which some proxies do not forward.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

from prefect import get_client
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.events import Event
from prefect.events.related import related_resources_from_run_context
from prefect.utilities.asyncutils import run_coro_as_sync

from shardmill.flows.logs import warn_on_error

HEARTBEAT_EVENT = "prefect.flow-run.heartbeat"
HEARTBEAT_SECONDS = 30
_JOIN_TIMEOUT = 5


def _get_run_context() -> FlowRunContext:
    context = FlowRunContext.get()
    assert context is not None
    return context


def get_flow_run() -> FlowRun:
    """Return the current flow run. Unlike `prefect.runtime.deployment`, this makes no request."""
    flow_run = _get_run_context().flow_run
    assert flow_run is not None
    return flow_run


def send_event(name: str, resource: dict[str, str], payload: dict[str, Any] | None = None) -> None:
    """Send an event that is related to the current flow run. A failure is logged as a warning.

    Args:
        name: The event's name.
        resource: The labels of the resource that it is about, with `prefect.resource.id`.
        payload: Its JSON payload.
    """
    with warn_on_error(f"store the event {name}"):
        related = run_coro_as_sync(_read_related_resources(resource["prefect.resource.id"]))
        fields = {"event": name, "resource": resource, "related": related, "payload": payload or {}}
        event = Event.model_validate(fields).model_dump(mode="json")
        _get_run_context().client.request("POST", "/events", json=[event])


async def _read_related_resources(resource_id: str) -> list[Any]:
    async with get_client() as client:
        return await related_resources_from_run_context(client, exclude={resource_id})


@contextmanager
def send_heartbeats() -> Iterator[None]:
    """Send the current flow run's heartbeats from a thread, until the context exits."""
    flow_run = get_flow_run()
    if flow_run.deployment_id is None:  # The watchdog checks only the runs of deployments.
        yield
        return
    resource = {"prefect.resource.id": f"prefect.flow-run.{flow_run.id}"}
    stop_event = threading.Event()

    def send_until_stopped() -> None:
        while not stop_event.wait(HEARTBEAT_SECONDS):
            send_event(HEARTBEAT_EVENT, resource)

    thread = threading.Thread(
        target=copy_context().run, args=[send_until_stopped], name="shardmill-heartbeat", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(_JOIN_TIMEOUT)  # To an automation, a heartbeat after the final state revives the run.
