"""The choice of an executor for local work, and the lifetime of its processes."""

import math
import operator
import subprocess
import sys

import psutil
import pyarrow as pa
import pytest

from shardmill.tasks.executors import auto_executor
from shardmill.tasks.executors.auto_executor import SMALL_WORK_BYTES, AutoExecutor
from shardmill.tasks.executors.executor import ClusterError, get_worker_core_count
from tests.support.ingestion import read_ids, write_ids
from tests.support.servers import wait_until
from tests.support.worker_functions import is_imported, wait_for_second_worker

pytestmark = pytest.mark.integration

each_local_executor = pytest.mark.parametrize(
    "work_nbytes", [SMALL_WORK_BYTES, math.inf], ids=["processes", "dask"]
)


def list_descendants():
    return set(psutil.Process().children(recursive=True))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_only_large_work_imports_dask_and_close_stops_both_executors():
    def is_dask_imported(work_nbytes):
        [(_, result)] = executor.map_unordered(is_imported, ["distributed"], work_nbytes=work_nbytes)
        return result

    initial_processes = list_descendants()
    with AutoExecutor(workers=2, uses_local_cluster=True) as executor:
        assert not is_dask_imported(SMALL_WORK_BYTES)
        assert is_dask_imported(SMALL_WORK_BYTES + 1)
        processes = list_descendants() - initial_processes
        listening_addresses = {
            connection.laddr.ip
            for process in processes
            if not has_exited(process)
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        }
        assert listening_addresses == {"127.0.0.1"}
        executor.close()
        wait_until(lambda: all(map(has_exited, processes)), "the workers to exit")
        assert is_dask_imported(math.inf)
    assert set(psutil.Process().children()) <= initial_processes


def test_local_ingestion_imports_dask_in_no_process(tmp_path):
    write_ids(tmp_path / "a.jsonl", [0, 1])
    (tmp_path / "checks.py").write_text(
        "import sys\ndef check_modules(row):\n    assert 'dask' not in sys.modules\n    return row"
    )
    (tmp_path / "config.yaml").write_text("transform: checks:check_modules")
    script = (
        "import sys; from shardmill.cli.main import main\n"
        "assert not main('ingest a.jsonl --to out --config config.yaml'.split(), standalone_mode=False)\n"
        "assert 'dask' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert read_ids(tmp_path / "out") == [0, 1]


@pytest.mark.parametrize("runs_user_code", [False, True])
def test_pyarrow_imports_pandas_only_for_a_users_function(runs_user_code):
    def is_pandas_imported(values):
        pa.array(values).to_numpy()
        return "pandas" in sys.modules

    with AutoExecutor(runs_user_code=runs_user_code) as executor:
        assert list(executor.map_unordered(is_pandas_imported, [[1]])) == [([1], runs_user_code)]


@pytest.mark.parametrize("uses_local_cluster", [False, True])
@pytest.mark.parametrize(("task_count", "expected_core_count"), [(1, 4), (2, 2), (5, 1)])
def test_tasks_share_the_cores(uses_local_cluster, task_count, expected_core_count):
    with AutoExecutor(workers=4, uses_local_cluster=uses_local_cluster) as executor:
        results = executor.map_unordered(operator.call, [get_worker_core_count] * task_count)
        assert [core_count for _, core_count in results] == [expected_core_count] * task_count


def test_parallelism_of_small_work_grows_with_its_size():
    executor = AutoExecutor(workers=4)
    sizes = [0, 8 * 2**20, SMALL_WORK_BYTES, math.inf]
    assert [executor.get_parallelism(size) for size in sizes] == [1, 2, 4, 4]


@each_local_executor
def test_empty_input_starts_no_process(work_nbytes, monkeypatch):
    monkeypatch.setattr(auto_executor, "acquire_fork_server", None)
    with AutoExecutor(uses_local_cluster=True) as executor:
        assert list(executor.map_unordered(abs, iter([]), work_nbytes=work_nbytes)) == []


@each_local_executor
def test_killed_fork_server_and_workers_are_replaced(work_nbytes, tmp_path):
    initial_children = set(psutil.Process().children())
    with AutoExecutor(workers=2, uses_local_cluster=True) as executor:
        results = executor.map_unordered(wait_for_second_worker, "ab", tmp_path, work_nbytes=work_nbytes)
        pids = [next(results)[1], next(results)[1]]
        [fork_server] = set(psutil.Process().children()) - initial_children
        processes = [fork_server, *map(psutil.Process, pids)]
        for process in processes:
            assert not has_exited(process)
            process.kill()
        wait_until(lambda: all(map(has_exited, processes)), "the killed processes to exit")
        assert list(results) == []
        assert dict(executor.map_unordered(abs, [-1, -2], work_nbytes=work_nbytes)) == {-1: 1, -2: 2}
    assert set(psutil.Process().children()) <= initial_children


@each_local_executor
def test_workers_that_cannot_start_are_not_attributed_to_an_item(work_nbytes, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with (
        AutoExecutor(workers=1, uses_local_cluster=True) as executor,
        pytest.raises(ClusterError, match="exited during start-up"),
    ):
        list(executor.map_unordered(abs, [1], work_nbytes=work_nbytes))
