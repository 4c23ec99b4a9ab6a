"""Which cluster does a flow's work."""

import os

import pytest
from distributed import Client, LocalCluster
from prefect_dask import DaskTaskRunner

from shardmill.flows import compact, delete, ingest, verify
from shardmill.tasks.executors.executor import ClusterError
from tests.support.ingestion import read_rows, write_ids

CLUSTER_OPTIONS = {
    "n_workers": 1,
    "processes": False,
    "protocol": "tcp://",
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
}
"""The only worker is a thread of the test's process."""


def ingest_worker_pids(task_runner, parameters):
    """Return the IDs of the processes that converted the rows."""
    ingest.with_options(task_runner=task_runner)(**parameters, transform=lambda row: {"pid": os.getpid()})
    return {row["pid"] for row in read_rows(parameters["dataset"])}


def fail_to_start(**options):
    raise OSError("no nodes")


def test_task_runner_starts_and_closes_its_cluster(parameters):
    class RecordedCluster(LocalCluster):
        def __init__(self, **options):
            super().__init__(**options)
            clusters.append(self)

    clusters = []
    task_runner = DaskTaskRunner(cluster_class=RecordedCluster, cluster_kwargs=CLUSTER_OPTIONS)
    assert ingest_worker_pids(task_runner, parameters | {"scheduler": None}) == {os.getpid()}
    assert [cluster.status.name for cluster in clusters] == ["closed"]


def test_every_flow_uses_task_runners_existing_cluster(parameters, tmp_path):
    dataset = parameters["dataset"]
    write_ids(tmp_path / "raw/part-1.jsonl", [2])
    values_path = tmp_path / "values.txt"
    values_path.write_text("1")
    calls = [
        (ingest, {"sources": parameters["sources"]}),
        (verify, {}),
        (compact, {}),
        (delete, {"column": "id", "values": values_path}),
    ]
    with LocalCluster(**CLUSTER_OPTIONS) as cluster, Client(cluster, set_as_default=False) as client:
        # If `cluster` were lost, the runner would start a cluster of `cluster_class`.
        task_runner = DaskTaskRunner(cluster=cluster)
        task_runner.cluster_class = fail_to_start
        for flow, options in calls:
            task_count = client.run(lambda dask_worker: dask_worker.state.executed_count)
            flow.with_options(task_runner=task_runner)(dataset=dataset, **options)
            assert client.run(lambda dask_worker: dask_worker.state.executed_count) != task_count, flow.name
    assert read_rows(dataset) == [{"id": 0}, {"id": 2}]


def test_scheduler_setting_takes_precedence_over_task_runner(parameters):
    task_runner = DaskTaskRunner(cluster_class=fail_to_start)
    with pytest.raises(ClusterError, match="DaskTaskRunner cannot start or reach its cluster: no nodes"):
        ingest_worker_pids(task_runner, parameters | {"scheduler": None})
    assert os.getpid() not in ingest_worker_pids(task_runner, parameters)
