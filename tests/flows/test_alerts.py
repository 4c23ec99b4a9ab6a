"""The final state of a run that rejects data, and the alerts that it raises."""

import json

import pytest
from prefect.blocks.webhook import Webhook
from prefect.client.schemas.objects import FlowRun
from prefect.flow_engine import run_flow

from shardmill.errors import UsageError
from shardmill.flows import compact, ingest
from shardmill.flows.alerts import WITH_KNOWN_REJECTS, WITH_REJECTS, list_rejects
from shardmill.flows.automations import set_alert
from shardmill.tasks.report import Report
from tests.support.ingestion import read_ids
from tests.support.servers import run_web_server, wait_until
from tests.support.shards import write_jsonl


def test_rejects_appear_in_state_and_as_warning(api, parameters, tmp_path):
    write_jsonl(tmp_path / "raw/part-1.jsonl", [{"id": 2}, b"{broken"])
    assert ingest(**parameters, max_rejected_rows=1, transform=lambda row: {"id": -row["id"]}).rows == 3
    run = api.find_last_run(parameters["dataset"])
    state = api.read_state(run)
    assert (state["type"], state["name"], run["parameters"]["transform"]) == (
        "COMPLETED",
        "CompletedWithRejects",
        "<lambda>",
    )
    api.read_log(run)
    warnings = api.call_api(
        "POST", "logs/filter", logs={"flow_run_id": {"any_": [run["id"]]}, "level": {"ge_": 30}}
    )
    assert "Rejected 0 shards and 1 row." in warnings[0]["message"]
    assert compact(parameters["dataset"], scheduler=parameters["scheduler"]).chunks_merged == 2
    assert read_ids(parameters["dataset"]) == [0, -1, -2]


def test_rejected_shard_is_reported_once_per_cause(api, parameters, deployment_id, tmp_path):
    def run_with_shard(content):
        shard.write_bytes(content)
        run = api.create_run(deployment_id, {"type": "PENDING"})
        flow_run = FlowRun.model_validate(api.call_api("GET", f"flow_runs/{run['id']}"))
        run_flow(ingest, flow_run=flow_run, parameters=parameters | {"max_rejected_shards": 1})
        return api.read_state(run)

    shard = tmp_path / "raw/b.jsonl"
    contents = [b"<html>", b"<html>", b"PK\x03\x04", b'{"id": 2}\n', b"PK\x03\x04"]
    states = [run_with_shard(content) for content in contents]
    assert [state["name"] for state in states] == [
        WITH_REJECTS,
        WITH_KNOWN_REJECTS,
        WITH_REJECTS,
        "Completed",
        WITH_REJECTS,
    ]
    assert f"{shard}: it is an HTML page" in states[0]["message"]
    assert f"{shard}: it is a zip archive" in states[2]["message"]


def test_rejected_rows_are_new_in_each_version_unless_shard_is_emptied():
    def list_row_rejects(version, emptied):
        report = Report("data", version, rejects_by_reason={"invalid": 2}, plan={"emptied": emptied})
        return list_rejects(report)

    assert list_row_rejects(1, []) != list_row_rejects(2, [])
    assert list_row_rejects(1, ["a.jsonl"]) == list_row_rejects(2, ["a.jsonl"])


def test_alert_calls_webhook(api, deployment_id):
    with pytest.raises(UsageError, match='no Webhook block "on-call"'):
        set_alert("alerted", [deployment_id], "on-call")
    with run_web_server(lambda request: (200, {}, b"")) as webhook:
        Webhook(url=webhook.url).save("on-call")
        set_alert("alerted", [deployment_id], "on-call")
        message = '"{{ 7 * 7 }}" <!channel>'
        for name in ("Completed", WITH_KNOWN_REJECTS, "CompletedWithRejects"):
            final_state = {"type": "COMPLETED", "name": name, "message": message}
            run = api.create_run(deployment_id, {"type": "PENDING"}, {"type": "RUNNING"}, final_state)
        [request] = wait_until(lambda: webhook.requests, "the alert", 60)
    payload = json.loads(request.body)
    assert (payload["run"], payload["message"]) == (run["id"], message)
    assert payload["text"] == "ingest/test_alert_calls_webhook is CompletedWithRejects."
    assert payload["blocks"][0]["text"] == {"type": "plain_text", "text": f"{payload['text']} {message}"}
    set_alert("alerted", [deployment_id], None)
    assert "shardmill/alerted/alert" not in {
        automation["name"] for automation in api.call_api("POST", "automations/filter")
    }
