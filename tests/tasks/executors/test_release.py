"""A cluster whose nodes run another build than the client is rejected, even if the versions are equal."""

import os
import shutil
import sys
from importlib.resources import files

import pytest
from distributed import LocalCluster

from shardmill.tasks.executors.auto_executor import AutoExecutor
from shardmill.tasks.executors.executor import ClusterError
from shardmill.tasks.executors.release import SOURCE_DIGEST, hash_source_files
from tests.support.servers import run_server, wait_until

pytestmark = pytest.mark.integration


@pytest.fixture
def package_copy(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(files("shardmill"), tmp_path / "shardmill", ignore=ignore)


def test_digest_depends_on_module_names_and_contents_but_not_on_the_location(package_copy):
    (package_copy / ".#draft.py").symlink_to("missing")
    assert hash_source_files(package_copy) == SOURCE_DIGEST
    module = (package_copy / "loaders/loader.py").rename(package_copy / "loaders/loader2.py")
    renamed_digest = hash_source_files(package_copy)
    module.write_text("")
    assert len({SOURCE_DIGEST, renamed_digest, hash_source_files(package_copy)}) == 3


def test_worker_with_another_build_is_rejected_on_connection_and_when_it_joins_later(package_copy, tmp_path):
    with (package_copy / "sizes.py").open("a") as module:
        module.write("MiB += 0\n")
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    options = {"n_workers": 1, "processes": False, "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(**options, **addresses) as cluster,
        AutoExecutor(scheduler=cluster.scheduler_address) as connected_executor,
    ):
        assert list(connected_executor.map_unordered(abs, [-1])) == [(-1, 1)]
        cluster.scale(0)
        wait_until(lambda: not cluster.scheduler.workers, "the first worker's exit")
        command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, "--no-nanny"]
        command += ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"]
        with run_server(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}):
            with pytest.raises(ClusterError, match="runs another build of shardmill"):
                list(connected_executor.map_unordered(abs, [-1]))
            with (
                AutoExecutor(scheduler=cluster.scheduler_address) as new_executor,
                pytest.raises(ClusterError, match=r"runs another build, of shardmill \d"),
            ):
                list(new_executor.map_unordered(abs, [-1]))
