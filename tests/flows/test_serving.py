"""Deployments, as an operator uses them: a real server, `shardmill serve`, and Prefect's command line."""

import json
import os
import re
import sys
from datetime import UTC, datetime

import httpx
import psutil
import pytest
from prefect.runner import Runner

from shardmill.flows.credentials import SourceCredentialSettings
from shardmill.flows.pipelines import PipelineSettings, list_deployments
from shardmill.flows.recovery import RetrySettings
from shardmill.flows.serving import register_deployment
from shardmill.format.root_lookup import find_newest_root
from shardmill.storage.store import Store
from shardmill.table.history import read_history
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.pipeline import ingest
from tests.flows.server import DEPLOY_DIRECTORY
from tests.support.ingestion import read_ids, write_ids
from tests.support.servers import run_server, wait_until
from tests.support.shards import encode_jsonl


def start_run(server, name, **parameters):
    return server.create_run(server.read_deployment(name)["id"], **parameters)


def list_scheduled_runs(server, name):
    deployment_filter = {"id": {"any_": [server.read_deployment(name)["id"]]}}
    runs = server.call_api(
        "POST", "flow_runs/filter", deployments=deployment_filter, sort="EXPECTED_START_TIME_ASC"
    )
    return [run for run in runs if run["auto_scheduled"]]


def test_scheduled_and_manual_runs_ingest_only_new_shards(server, scheduler, s3):
    def upload_shard(index, *extra_lines):
        s3.pipe(f"nightly/raw/part-{index}.jsonl", encode_jsonl([{"id": index}, *extra_lines]))

    dataset = "s3://nightly/data"
    manual_command = ("prefect", "deployment", "run", "ingest/nightly", "--watch")
    s3.mkdir("nightly")
    upload_shard(0)
    ingest(Settings(sources=["s3://nightly/raw"], dataset=dataset, scheduler=scheduler))
    upload_shard(1, b"{broken")
    failed = server.run_command(*manual_command)
    assert failed.returncode == 1
    assert "part-1.jsonl, line 2" in failed.stdout
    assert "Traceback" not in failed.stdout + server.output_path.read_text()
    assert read_ids(dataset) == [0]

    upload_shard(1)
    scheduled_run = wait_until(
        lambda: list_scheduled_runs(server, "ingest/nightly"), "the server's scheduler"
    )[0]
    assert scheduled_run["expected_start_time"][14:19] == "00:00"
    # The server created this run from the cron expression. Only its start time is advanced.
    due_state = {"type": "SCHEDULED", "state_details": {"scheduled_time": datetime.now(UTC).isoformat()}}
    server.propose_state(scheduled_run, due_state, force=True)
    server.wait_for_state(scheduled_run, "COMPLETED")
    assert read_ids(dataset) == [0, 1]
    assert re.search(r"Shards: 1 converted .*, 1 skipped\n", server.read_log(scheduled_run))

    upload_shard(2, b"{broken")
    completed = server.run_command(*manual_command, "-p", "max_rejected_rows=10")
    assert completed.returncode == 0
    assert re.search(r"Shards: 1 converted .*, 2 skipped\n", completed.stdout)
    assert read_ids(dataset) == [0, 1, 2]
    assert [change.summary["rows_added"] for change in read_history(Store(dataset))] == [1, 1, 1]


def test_downstream_pipeline_runs_after_upstream_delete(server, scheduler):
    directory = server.directory / "deploy"
    ingest(
        Settings(
            sources=[write_ids(directory / "landing/a.jsonl", [1, 2])],
            dataset=directory / "datasets/first",
            scheduler=scheduler,
        )
    )
    (directory / "takedown.txt").write_text("1")
    server.wait_for_state(start_run(server, "delete/first", column="id", values="takedown.txt"), "COMPLETED")
    wait_until(lambda: find_newest_root(Store(directory / "datasets/second")), "the second pipeline")
    assert read_ids(directory / "datasets/second") == [2]


def test_examples_run_in_directory_of_pipelines_file(server):
    runs = [start_run(server, f"ingest/{name}") for name in ("reviews", "questions")]
    for run in runs:
        server.wait_for_state(run, "COMPLETED")
    assert read_ids(server.directory / "deploy/datasets/reviews") == list(range(12))
    assert read_ids(server.directory / "deploy/datasets/questions") == [0, 1, 3]


def test_deployments_have_schedules_and_concurrency_limits(server):
    crons = {"ingest": "30 2 * * *", "verify": "0 4 * * sun", "gc": "0 5 * * sun"}
    for flow, cron in crons.items():
        deployment = server.read_deployment(f"{flow}/reviews")
        assert [entry["schedule"]["cron"] for entry in deployment["schedules"]] == [cron]
        assert deployment["global_concurrency_limit"]["limit"] == 1
        assert deployment["parameters"]["dataset"] == "datasets/reviews"
    assert server.read_deployment("gc/questions")["schedules"] == []


def test_reregistration_removes_deleted_schedule_and_parameters(api):
    for extra in ({"cron": "0 0 1 1 *", "prune": True}, {}):
        pipeline = PipelineSettings(sources=["raw"], dataset="data", **extra)
        register_deployment(Runner(), "edited", pipeline, list_deployments(pipeline)[0])
        deployment = api.read_deployment("ingest/edited")
        assert (bool(deployment["schedules"]), "prune" in deployment["parameters"]) == (bool(extra),) * 2


def test_every_setting_is_a_typed_and_described_parameter(server):
    properties = server.read_deployment("ingest/reviews")["parameter_openapi_schema"]["properties"]
    assert list(properties) == [
        *Settings.model_fields,
        *SourceCredentialSettings.model_fields,
        *RetrySettings.model_fields,
    ]
    assert all(schema["description"] for schema in properties.values())
    with pytest.raises(httpx.HTTPStatusError) as error_info:
        start_run(server, "ingest/reviews", max_rejected_shards=-1)
    assert "max_rejected_shards" in error_info.value.response.text


@pytest.mark.parametrize(
    "parameters_json",
    [
        '{"sources": ["https://host/a.tar?x=1&X-Amz-Signature=SECRET"]}',
        '{"sources": ["https://host/a.tar#access_token=SECRET"]}',
        '{"sources": "https://host/a.tar?token=SECRET"}',
        '{"sources": ["ftp://me:SECRET@host/a.tar"]}',
        '{"dataset": "s3://key:12/SECRET@bucket/data"}',
        '{"cluster_options": {"env": {"KEY": "SECRET"}}}',
    ],
)
def test_server_rejects_secret_parameter_without_storing_it(server, parameters_json):
    secret = os.urandom(8).hex()
    with pytest.raises(httpx.HTTPStatusError) as error_info:
        start_run(server, "ingest/reviews", **json.loads(parameters_json.replace("SECRET", secret)))
    assert "Secret block" in error_info.value.response.text
    assert secret.encode() not in server.read_stored_bytes()


def test_cancelling_stops_the_workers_and_publishes_nothing(server):
    run = start_run(server, "ingest/stalled")
    pid_path = server.directory / "deploy/worker-pid"
    worker_pid = wait_until(lambda: pid_path.exists() and pid_path.read_text(), "the transform")
    worker = psutil.Process(int(worker_pid))
    server.propose_state(run, {"type": "CANCELLING"})
    server.wait_for_state(run, "CANCELLED")
    wait_until(lambda: not worker.is_running() or worker.status() == "zombie", "the worker's end", 20)
    assert find_newest_root(Store(server.directory / "deploy/never")) is None
    assert "Traceback" not in server.output_path.read_text()


def test_prefect_yaml_deploys_to_a_work_pool(idle_server, tmp_path):
    server = idle_server
    # Created through the API, since the command makes the server look up worker types on the internet.
    server.call_api("POST", "work_pools/", name="shardmill", type="process")
    process = server.run_command(
        "prefect",
        "--no-prompt",
        "deploy",
        "--all",
        "--prefect-file",
        DEPLOY_DIRECTORY / "prefect.yaml",
        cwd=tmp_path,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    for flow in ("ingest", "verify", "gc"):
        assert server.read_deployment(f"{flow}/corpus")["work_pool_name"] == "shardmill"
    run = start_run(
        server,
        "ingest/corpus",
        sources=[str(DEPLOY_DIRECTORY / "samples/reviews")],
        dataset=str(tmp_path / "d"),
    )
    server.run_command("prefect", "flow-run", "execute", run["id"], cwd=tmp_path)
    server.wait_for_state(run, "COMPLETED")
    assert len(read_ids(tmp_path / "d")) == 12


SERVING_STATEMENTS = {
    "serve": 'ingest.serve(name="custom")',
    "to_deployment": 'prefect.serve(*(flow.to_deployment("custom") for flow in (ingest, verify, gc)))',
}


@pytest.mark.parametrize("method", SERVING_STATEMENTS)
def test_flows_run_under_prefect_serve(server, scheduler, tmp_path, method):
    write_ids(tmp_path / "raw/a.jsonl", [1])
    imports = "import prefect\nfrom shardmill.flows import gc, ingest, verify\n"
    (tmp_path / "script.py").write_text(f"{imports}if __name__ == '__main__': {SERVING_STATEMENTS[method]}")
    parameters = {
        "ingest": ["-p", f"sources={tmp_path}/raw", "-p", f"scheduler={scheduler}"],
        "gc": [],
    }
    with (
        (tmp_path / "output").open("w") as output,
        run_server(
            [sys.executable, "-u", "script.py"],
            cwd=tmp_path,
            env=server.environment,
            stdout=output,
            stderr=output,
        ),
    ):
        wait_until(lambda: "being served" in (tmp_path / "output").read_text(), "the script")
        for flow in list(parameters)[: 1 if method == "serve" else 2]:
            command = [
                "deployment",
                "run",
                f"{flow}/custom",
                "-p",
                f"dataset={tmp_path}/data",
                *parameters[flow],
                "--watch",
            ]
            process = server.run_command("prefect", *command)
            assert process.returncode == 0, process.stdout + (tmp_path / "output").read_text()
    assert read_ids(tmp_path / "data") == [1]
