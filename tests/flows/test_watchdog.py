"""Heartbeats, and the detection of runs whose process has died."""

import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import httpx

from shardmill.flows.events import HEARTBEAT_EVENT
from shardmill.flows.reporting import PUBLISHED_EVENT
from shardmill.flows.watchdog import terminate_stale_runs
from tests.support.servers import run_server, run_web_server, wait_until


def test_stale_run_is_crashed_and_frees_its_slot(api, deployment_id):
    run = api.create_run(deployment_id, {"type": "PENDING"}, {"type": "RUNNING"})
    queued_run = api.create_run(deployment_id)
    assert api.propose_state(queued_run, {"type": "PENDING"}) == "REJECT"
    time.sleep(0.1)
    heartbeat_time = datetime.now(UTC)
    resource_id = f"prefect.flow-run.{run['id']}"
    heartbeat = {
        "id": run["id"],
        "event": "prefect.flow-run.heartbeat",
        "resource": {"prefect.resource.id": resource_id},
        "occurred": heartbeat_time.isoformat(),
    }
    httpx.post(f"{api.url}/events", json=[heartbeat]).raise_for_status()
    wait_until(lambda: api.list_events(heartbeat["event"], resource_id), "the heartbeat")
    terminate_stale_runs([deployment_id], datetime.now(UTC) - heartbeat_time + timedelta(seconds=0.05))
    assert api.read_state(run)["type"] == "RUNNING"
    terminate_stale_runs([deployment_id], timedelta(0))
    assert api.read_state(run)["type"] == "CRASHED"
    assert api.propose_state(queued_run, {"type": "PENDING"}) == "ACCEPT"


PAUSED_RUN_SCRIPT = """
import sys
from prefect.flow_engine import load_flow_run, run_flow
from shardmill.flows import events, ingest
from shardmill.tasks.pipeline import Pipeline

events.HEARTBEAT_SECONDS = 0.5
original_plan = Pipeline.plan
Pipeline.plan = lambda pipeline: sys.stdin.read() or original_plan(pipeline)
flow_run = load_flow_run(sys.argv[1])
run_flow(ingest, flow_run=flow_run, parameters=flow_run.parameters)
"""


def test_heartbeats_and_events_pass_proxy_without_websocket(api, parameters, deployment_id):
    def forward_request(request):
        if request.headers["Upgrade"]:
            return 400, {}, b""
        headers = dict(request.headers)
        reply = client.request(request.command, request.path, content=request.body, headers=headers)
        return reply.status_code, {"Content-Type": "application/json"}, reply.content

    def read_heartbeats():
        return api.list_events(HEARTBEAT_EVENT, f"prefect.flow-run.{run['id']}")

    run = api.create_run(deployment_id, {"type": "PENDING"}, **parameters)
    with (
        httpx.Client(base_url=api.url.removesuffix("/api"), timeout=60) as client,
        run_web_server(forward_request) as proxy,
    ):
        proxy.RequestHandlerClass.protocol_version = "HTTP/1.1"
        proxy.RequestHandlerClass.do_PATCH = proxy.RequestHandlerClass.handle_request
        environment = api.environment | {"PREFECT_API_URL": f"{proxy.url}/api"}
        command = [sys.executable, "-c", PAUSED_RUN_SCRIPT, run["id"]]
        with run_server(command, env=environment, stdin=subprocess.PIPE) as process:
            heartbeat = wait_until(read_heartbeats, "a heartbeat")[-1]
            heartbeat_age = datetime.now(UTC) - datetime.fromisoformat(heartbeat["occurred"])
            terminate_stale_runs([deployment_id], heartbeat_age + timedelta(seconds=0.25))
            assert api.read_state(run)["type"] == "RUNNING"
            process.stdin.close()
            assert process.wait(60) == 0
    assert api.read_state(run)["type"] == "COMPLETED"
    assert f"prefect.deployment.{deployment_id}" in {
        item["prefect.resource.id"] for item in heartbeat["related"]
    }
    assert [event["version"] for event in api.wait_for_payloads(PUBLISHED_EVENT, parameters["dataset"])] == [
        1
    ]
