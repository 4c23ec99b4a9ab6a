"""Dask clusters that the user provides."""

import dask.config
import pytest
from distributed import Client, LocalCluster, Security

from shardmill.errors import UsageError
from shardmill.tasks.executors import remote_cluster
from shardmill.tasks.executors.auto_executor import AutoExecutor
from shardmill.tasks.executors.dask_executor import _FuturePool
from shardmill.tasks.executors.executor import ClusterError, report_progress
from tests.support.ingestion import read_ids, run_ingestion, run_thread_cluster, write_ids
from tests.support.servers import find_free_port, wait_until

THREAD_CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "protocol": "tcp",
    "processes": False,
    "scheduler_kwargs": {"dashboard": False},
}


@pytest.fixture
def client(scheduler):
    with Client(scheduler, set_as_default=False) as client:
        yield client


@pytest.mark.parametrize("protocol", ["inproc", "tls"])
def test_borrowed_client_runs_the_tasks_and_stays_open(protocol, monkeypatch):
    options = THREAD_CLUSTER_OPTIONS | {"protocol": protocol, "n_workers": 1, "threads_per_worker": 3}
    if protocol == "tls":
        options["security"] = Security.temporary()
    else:  # This protocol takes no host, so Dask would look up the machine's external address.
        options |= {"host": None, "worker_dashboard_address": "127.0.0.1:0"}
        monkeypatch.setattr("distributed.utils._get_ip", lambda *_, **__: "127.0.0.1")
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        assert cluster.scheduler_address.startswith(protocol)
        for scheduler in (client, lambda: client):
            with AutoExecutor(scheduler=scheduler) as executor:
                assert executor.get_parallelism(0) == 3
                assert dict(executor.map_unordered(abs, [-1, -2], work_nbytes=0)) == {-1: 1, -2: 2}
        assert cluster.scheduler.task_prefixes["abs"].state_counts["memory"] == 4
        wait_until(lambda: not cluster.scheduler.tasks, "the results to be released")
        assert client.submit(abs, -3).result() == 3


def test_client_is_not_requested_until_there_is_a_task():
    with AutoExecutor(scheduler=lambda: pytest.fail("The client was requested.")) as executor:
        assert list(executor.map_unordered(abs, [])) == []


def test_tasks_are_resubmitted_after_the_client_loses_its_connection(client, tmp_path):
    marker = tmp_path / "disconnected"

    def negate_after_disconnection(number):
        wait_until(lambda: report_progress(number) or marker.exists(), "the disconnection")
        return -number

    def disconnect_once(item, value):
        if not marker.exists():
            client.sync(client.scheduler_comm.comm.close)
            wait_until(lambda: not client.futures, "the client to cancel its futures")
            marker.touch()

    with AutoExecutor(scheduler=client) as executor:
        results = executor.map_unordered(negate_after_disconnection, range(6), on_progress=disconnect_once)
        assert sorted(results) == [(number, -number) for number in range(6)]


def test_at_most_two_futures_per_thread_are_in_flight(scheduler, monkeypatch):
    pending_counts = []
    original_submit = _FuturePool.submit

    def submit_and_count(pool, item):
        original_submit(pool, item)
        pending_counts.append(pool.pending_count)

    monkeypatch.setattr(_FuturePool, "submit", submit_and_count)
    with AutoExecutor(scheduler=scheduler) as executor:
        assert dict(executor.map_unordered(abs, range(-30, 0))) == {-n: n for n in range(1, 31)}
        assert max(pending_counts) == 2 * executor.get_parallelism(0)


def test_cluster_class_is_started_by_import_path(tmp_path):
    source = write_ids(tmp_path / "a.jsonl", [1])
    options = THREAD_CLUSTER_OPTIONS | {"n_workers": 0}
    run_ingestion(
        source, to=tmp_path / "out", cluster="distributed.LocalCluster", cluster_options=options, workers=1
    )
    assert read_ids(tmp_path / "out") == [1]
    with pytest.raises(UsageError, match="nowhere"):
        run_ingestion(source, to=tmp_path / "other", cluster="nowhere.Cluster")


def test_tls_address_uses_the_keys_in_the_dask_config(tmp_path):
    security = Security.temporary()
    (tmp_path / "cert").write_text(security.tls_ca_file)
    (tmp_path / "key").write_text(security.tls_client_key)
    file_names = {"ca-file": "cert", "client.cert": "cert", "client.key": "key"}
    config = {f"distributed.comm.tls.{key}": str(tmp_path / name) for key, name in file_names.items()}
    with run_thread_cluster(protocol="tls", security=security) as address, dask.config.set(config):
        run_ingestion(write_ids(tmp_path / "a.jsonl", [1]), to=tmp_path / "out", scheduler=address)
    assert address.startswith("tls://")
    assert read_ids(tmp_path / "out") == [1]


def test_unreachable_scheduler_is_named(monkeypatch):
    monkeypatch.setattr(remote_cluster, "CONNECT_TIMEOUT", 0.2)
    address = f"tcp://127.0.0.1:{find_free_port()}"
    with (
        AutoExecutor(scheduler=address) as executor,
        pytest.raises(ClusterError, match=f"Cannot reach .* {address}"),
    ):
        list(executor.map_unordered(abs, [1]))


def test_source_that_workers_cannot_access_is_named(ingest, tmp_path, monkeypatch):
    original_run = Client.run

    def run_without_mount(self, function, argument, **options):
        return original_run(self, function, argument.replace("/raw/", "/unmounted/"), **options)

    monkeypatch.setattr(Client, "run", run_without_mount)
    with pytest.raises(ClusterError, match=r"cannot access .*raw/a\.jsonl"):
        ingest(write_ids(tmp_path / "raw/a.jsonl", [1]), to=tmp_path / "out")


@pytest.mark.parametrize("is_borrowed", [False, True], ids=["address", "client"])
def test_workers_without_the_package_are_reported(scheduler, client, monkeypatch, is_borrowed):
    original_run = Client.run

    def run_without_package(self, function, argument, **options):
        return original_run(self, function, "absent", **options)

    monkeypatch.setattr(Client, "run", run_without_package)
    with (
        AutoExecutor(scheduler=client if is_borrowed else scheduler) as executor,
        pytest.raises(ClusterError, match="does not have shardmill"),
    ):
        list(executor.map_unordered(abs, [1]))


def test_adaptive_cluster_without_workers_starts_one_and_the_wait_is_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(remote_cluster, "_WARN_AFTER_SECONDS", 0)
    source = write_ids(tmp_path / "a.jsonl", [1])
    with LocalCluster(n_workers=0, threads_per_worker=1, **THREAD_CLUSTER_OPTIONS) as cluster:
        cluster.adapt(minimum=0, maximum=2, interval="100ms")
        report = run_ingestion(source, to=tmp_path / "out", scheduler=cluster.scheduler_address)
    assert report.rows == 1
    assert "The Dask cluster has no worker. Waiting for one" in caplog.text
