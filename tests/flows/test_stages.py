"""The stage tasks, in users' flows."""

import os
import pickle

import psutil
import pytest
from prefect import flow, task
from prefect.blocks.system import Secret
from prefect.settings import PREFECT_LOCAL_STORAGE_PATH, temporary_settings
from prefect_dask import DaskTaskRunner

from shardmill.errors import StorageError, UsageError
from shardmill.flows import commit, convert, deduplicate, plan, validate
from shardmill.flows.reporting import PUBLISHED_EVENT
from shardmill.format.root_lookup import find_newest_root
from shardmill.storage.store import Store
from shardmill.tasks.commit.conflicts import CommitConflictError
from shardmill.tasks.pipeline import Pipeline
from shardmill.tasks.report import RunFailedError
from tests.support.ingestion import read_ids, run_ingestion, write_ids
from tests.support.servers import S3_KEYS, wait_until
from tests.support.shards import encode_jsonl, write_jsonl


def prepare_version(**parameters):
    return validate(deduplicate(convert(plan(**parameters))))


def test_failed_check_publishes_nothing_and_rerun_reuses_conversion(api, parameters, tmp_path):
    @task
    def check_ids(validated, max_id):
        checked_ids.append(validated.read_new_rows(["id"]).read_all()["id"].to_pylist())
        if max(checked_ids[-1]) > max_id:
            raise ValueError("id out of range")

    @flow
    def ingest_checked(dataset, max_id):
        validated = prepare_version(**parameters, **settings)
        check_ids(validated, max_id)
        return commit(validated)

    checked_ids = []
    dataset = parameters["dataset"]
    settings = {"unique": {"column": "id", "keep": "first"}}
    run_ingestion(tmp_path / "raw", to=dataset, scheduler=parameters["scheduler"], **settings)
    write_ids(tmp_path / "raw/part-1.jsonl", [1, 2, 3])
    with pytest.raises(ValueError, match="id out of range"):
        ingest_checked(dataset, max_id=2)
    assert find_newest_root(Store(dataset)).version == 1

    report = ingest_checked(dataset, max_id=3)
    assert (report.version, report.shards_converted, report.shards_resumed) == (2, 0, 1)
    assert checked_ids == [[2, 3], [2, 3]]
    assert read_ids(dataset) == [0, 1, 2, 3]
    assert [payload["version"] for payload in api.wait_for_payloads(PUBLISHED_EVENT, dataset)] == [2]
    assert "cache key" not in api.read_log(api.find_last_run(dataset))


def test_submitted_stages_publish_and_persist_no_result(parameters, tmp_path):
    @flow(persist_result=True)
    def ingest_submitted():
        future = plan.submit(**parameters)
        for stage in (convert, deduplicate, validate, commit):
            future = stage.submit(future)
        return future.result().rows

    with temporary_settings({PREFECT_LOCAL_STORAGE_PATH: tmp_path / "results"}):
        assert ingest_submitted() == 2
    assert len(list((tmp_path / "results").iterdir())) == 1  # The flow's own result.


def test_task_retries_apply_only_to_transient_errors(parameters, tmp_path, monkeypatch):
    def fail_first_call(pipeline, planned):
        calls.append(planned)
        if len(calls) == 1:
            raise StorageError("Cannot read the source.")
        return original_convert(pipeline, planned)

    @flow
    def ingest_with_retries():
        converted = convert.with_options(retries=2)(plan(**parameters))
        return commit(validate(deduplicate(converted)))

    calls = []
    original_convert = Pipeline.convert
    monkeypatch.setattr(Pipeline, "convert", fail_first_call)
    assert ingest_with_retries().rows == 2
    write_jsonl(tmp_path / "raw/part-1.jsonl", [{"id": 2}, b"{broken"])
    with pytest.raises(RunFailedError):
        ingest_with_retries()
    assert len(calls) == 3


def test_flow_retry_repeats_check_after_conflict(parameters, tmp_path):
    @flow(retries=1)
    def ingest_checked():
        validated = prepare_version(**parameters)
        checked_row_counts.append(validated.read_new_rows().read_all().num_rows)
        if len(checked_row_counts) == 1:
            run_ingestion(tmp_path / "raw", to=parameters["dataset"], scheduler=parameters["scheduler"])
            write_ids(tmp_path / "raw/part-1.jsonl", [2])
        try:
            return commit(validated)
        except CommitConflictError as error:
            conflicts.append(error)
            raise

    checked_row_counts = []
    conflicts = []
    assert ingest_checked().version == 2
    assert (checked_row_counts, len(conflicts)) == ([2, 1], 1)
    assert read_ids(parameters["dataset"]) == [0, 1, 2]


def test_local_workers_exit_before_flow_fails(parameters):
    @flow
    def ingest_and_fail():
        local_settings = {"scheduler": None, "transform": lambda row: {"pid": os.getpid()}}
        validated = prepare_version(**parameters | local_settings)
        worker_pids.update(validated.read_new_rows().read_all()["pid"].to_pylist())
        raise ValueError("check failed")

    worker_pids = set()
    with pytest.raises(ValueError, match="check failed"):
        ingest_and_fail()
    assert worker_pids
    wait_until(lambda: not any(map(psutil.pid_exists, worker_pids)), "the workers' exit", 20)


def test_check_on_dask_worker_reads_rows_without_pickled_credentials(api, scheduler, s3, bucket, s3_endpoint):
    @task
    def read_ids_on_worker(validated):
        return os.getpid(), validated.read_new_rows().read_all()["id"].to_pylist()

    @flow(task_runner=DaskTaskRunner(address=scheduler))
    def ingest_checked():
        validated = prepare_version(sources=url, dataset=f"{bucket}/data", credentials_block="worker-keys")
        exposed_bytes = pickle.dumps(validated) + repr(validated).encode()
        assert secret_key.encode() not in exposed_bytes
        assert b"Signature" not in exposed_bytes
        worker_pid, ids = read_ids_on_worker.submit(validated).result()
        assert worker_pid != os.getpid()
        assert ids == [7]
        return commit(validated)

    s3.pipe(f"{bucket}/a.jsonl", encode_jsonl([{"id": 7}]))
    url = s3.url(f"{bucket}/a.jsonl")
    secret_key = S3_KEYS["AWS_SECRET_ACCESS_KEY"]
    options = {"key": S3_KEYS["AWS_ACCESS_KEY_ID"], "secret": secret_key, "endpoint_url": s3_endpoint}
    Secret(value=options).save("worker-keys")
    assert ingest_checked().rows == 1


@pytest.mark.filterwarnings("ignore:Logger .* without a flow run id")
def test_misuse_raises_usage_error(parameters):
    @flow(task_runner=DaskTaskRunner(address=parameters["scheduler"]))
    def misuse_stages():
        with pytest.raises(UsageError, match=r"DaskTaskRunner.*Call plan\(...\) directly"):
            plan.with_options(retries=1).submit(**parameters)
        with pytest.raises(UsageError, match='Did you mean "prune"'):
            plan(**parameters, prunes=True)
        planned = plan(**parameters)
        with pytest.raises(UsageError, match="commit expects the result of validate, got that of plan"):
            commit(planned)
        with pytest.raises(UsageError, match="convert expects the result of plan, got a NoneType"):
            convert(None)
        with pytest.raises(UsageError, match="pickled copy"):
            convert(pickle.loads(pickle.dumps(planned)))

    misuse_stages()
    with pytest.raises(UsageError, match="must be called in a flow"):
        plan(**parameters)
