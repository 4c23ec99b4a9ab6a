"""Retries and timeouts of a flow."""

import time

import pytest

from shardmill.errors import StorageError
from shardmill.flows import ingest
from shardmill.tasks.pipeline import Pipeline
from shardmill.tasks.report import RunFailedError
from tests.support.ingestion import read_ids, run_ingestion
from tests.support.shards import write_jsonl


def test_storage_error_is_retried_and_invalid_data_is_not(api, parameters, tmp_path, monkeypatch):
    def fail_twice(pipeline):
        calls.append(pipeline)
        if len(calls) < 3:
            raise StorageError("Cannot list the sources.")
        return original_plan(pipeline)

    calls = []
    original_plan = Pipeline.plan
    monkeypatch.setattr(Pipeline, "plan", fail_twice)
    assert ingest(**parameters, retries=2, retry_delay="0.1s").published
    assert "Retry 2 of 2 in 0.2 s, after: Cannot list" in api.read_log(
        api.find_last_run(parameters["dataset"])
    )
    write_jsonl(tmp_path / "raw/b.jsonl", [b"{broken"])
    with pytest.raises(RunFailedError):
        ingest(**parameters, retries=2)
    assert len(calls) == 4


def test_commit_conflict_restarts_from_plan(api, parameters, tmp_path, monkeypatch):
    def commit_after_concurrent_run(pipeline, validated):
        monkeypatch.setattr(Pipeline, "commit", original_commit)
        run_ingestion(tmp_path / "raw", to=parameters["dataset"], scheduler=parameters["scheduler"])
        write_jsonl(tmp_path / "raw/part-1.jsonl", [{"id": 2}])
        return original_commit(pipeline, validated)

    original_commit = Pipeline.commit
    monkeypatch.setattr(Pipeline, "commit", commit_after_concurrent_run)
    assert ingest(**parameters).version == 2
    assert read_ids(parameters["dataset"]) == [0, 1, 2]


def test_run_exceeding_timeout_ends_as_timed_out(api, parameters, monkeypatch):
    monkeypatch.setattr(Pipeline, "plan", lambda *_: [time.sleep(0.1) for _ in range(600)])
    with pytest.raises(TimeoutError, match="timeout of 1s"):
        ingest(**parameters, timeout="1s")
    assert api.read_state(api.find_last_run(parameters["dataset"]))["name"] == "TimedOut"
