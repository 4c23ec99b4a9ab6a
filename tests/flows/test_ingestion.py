"""The `ingest` flow, called directly."""

import os
import subprocess
import sys

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from shardmill.errors import ShardmillError, UsageError
from shardmill.flows import ingest
from shardmill.flows.reporting import PUBLISHED_EVENT, SHARDS_REJECTED_EVENT
from shardmill.tasks.report import RunFailedError
from tests.support.ingestion import read_rows
from tests.support.servers import find_free_port, wait_until
from tests.support.shards import write_bytes, write_jsonl


def test_run_records_stages_progress_report_and_event(api, parameters):
    report = ingest(**parameters)
    assert (report.version, report.rows_added) == (1, 2)
    run = api.find_last_run(parameters["dataset"])
    expected_tasks = ["plan", "convert", "deduplicate", "validate", "commit"]
    wait_until(lambda: api.list_completed_tasks(run) == expected_tasks, "the tasks")
    artifacts = api.read_artifacts(run)
    assert artifacts["progress"] == 100
    assert "| Rows added | 2 |" in artifacts["markdown"]
    assert [event["version"] for event in api.wait_for_payloads(PUBLISHED_EVENT, parameters["dataset"])] == [
        1
    ]


def test_rejected_shard_is_reported_by_failed_and_completed_runs(api, parameters, tmp_path):
    (tmp_path / "raw/[bold]bad.tar").write_bytes(b"<html>")
    with pytest.raises(RunFailedError):
        ingest(**parameters)
    run = api.find_last_run(parameters["dataset"])
    assert api.read_state(run)["type"] == "FAILED"
    assert "[bold]bad.tar`" in api.read_artifacts(run)["markdown"]
    assert r"\[bold]bad.tar" in api.read_log(run)
    assert "Traceback" not in api.read_log(run)
    assert ingest(**parameters, max_rejected_shards=1).published
    wait_until(
        lambda: len(api.wait_for_payloads(SHARDS_REJECTED_EVENT, parameters["dataset"])) == 2,
        "an event from each run",
    )
    for event in api.wait_for_payloads(SHARDS_REJECTED_EVENT, parameters["dataset"]):
        assert [shard["source"] for shard in event["shards"]] == [f"{tmp_path}/raw/[bold]bad.tar"]


def test_merged_splits_warning_is_in_run_log(api, parameters, tmp_path):
    parameters["sources"].append(str(write_jsonl(tmp_path / "test.jsonl", [{"id": 2}])))
    ingest(**parameters)
    assert "Several splits are merged" in api.read_log(api.find_last_run(parameters["dataset"]))


def test_csv_options_reach_the_reader(api, scheduler, tmp_path):
    source_path = write_bytes(tmp_path / "a.csv", b"id;score\n1;0,5\n")
    options = {"decimal": ",", "text_columns": ["id"]}
    ingest([str(source_path)], str(tmp_path / "data"), scheduler=scheduler, csv=options)
    assert read_rows(tmp_path / "data") == [{"id": "1", "score": 0.5}]


def test_unknown_parameter_raises_with_suggestion():
    with pytest.raises(UsageError, match='Did you mean "max_rejected_rows"'):
        ingest(["raw"], "data", max_reject_rows=1)


def test_unreachable_api_raises():
    url = f"http://127.0.0.1:{find_free_port()}/api"
    with temporary_settings({PREFECT_API_URL: url}), pytest.raises(ShardmillError, match="does not respond"):
        ingest(["raw"], "data")


def test_successful_run_is_silent_without_server_or_main_guard_in_event_loop(tmp_path, prefect_home):
    write_jsonl(tmp_path / "raw/part-0.jsonl", [{"id": 0}])
    (tmp_path / "script.py").write_text(
        "import asyncio\n"
        "from shardmill.flows import ingest\n"
        "async def run_cell(): print(ingest(sources=['raw'], dataset='data').rows)\n"
        "asyncio.run(run_cell())\n"
    )
    environment = os.environ | {"PREFECT_HOME": prefect_home(tmp_path / "home")}
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True
    )
    assert (process.stdout, process.stderr) == (b"1\n", b"")


def test_import_without_extra_names_install_command():
    script = "import sys; sys.modules['prefect'] = None; from shardmill.flows import ingest"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stderr.endswith("pip install 'shardmill[flows]'\n")


def test_sources_over_parameter_size_limit_are_truncated_only_in_prefect(api, parameters, tmp_path):
    directory = tmp_path / ("a-directory-with-a-long-name-" * 3)
    paths = [str(write_jsonl(directory / f"{index:04}.jsonl", [{"id": index}])) for index in range(8000)]
    assert len("".join(paths)) > 512 * 1024
    report = ingest(**parameters | {"sources": paths}, dry_run=True)
    assert report.plan["add"] == paths
    assert api.find_last_run(parameters["dataset"])["parameters"]["sources"][-1] == "and 7,800 more"
