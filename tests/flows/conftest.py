"""One real Prefect server and one Dask cluster for all flow tests."""

import os
import shutil
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest
import yaml
from distributed import Client
from prefect.runner import Runner
from prefect.settings import PREFECT_API_URL, temporary_settings

from shardmill.flows.pipelines import PipelineSettings, list_deployments
from shardmill.flows.serving import register_deployment
from tests.flows.server import DEPLOY_DIRECTORY, PrefectServer, get_executable
from tests.support.ingestion import write_ids
from tests.support.servers import find_free_port, is_responding, run_server, wait_until

BLOCKING_TRANSFORM = """
import os, pathlib, time

def block_worker(row):
    pathlib.Path("worker-pid").write_text(str(os.getpid()))
    time.sleep(600)
"""


@pytest.fixture(scope="package")
def scheduler(s3_endpoint, tmp_path_factory):
    """The address of a Dask scheduler with two workers."""
    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    loopback_flags = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
    worker_arguments = ["worker", address, "--nthreads=1", "--no-nanny"]
    # A test's flow and tasks are unpickled on the cluster, and refer to the test's module.
    environment = os.environ | {"PYTHONPATH": str(DEPLOY_DIRECTORY.parent)}
    with ExitStack() as stack:
        for arguments in (["scheduler", f"--port={port}"], worker_arguments, worker_arguments):
            stack.enter_context(
                run_server(
                    [get_executable("dask"), *arguments, *loopback_flags],
                    cwd=tmp_path_factory.getbasetemp(),
                    env=environment,
                )
            )
        with Client(address, timeout=180, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=180)
        yield address


@pytest.fixture(scope="package")
def server(tmp_path_factory, scheduler, prefect_home):
    """`shardmill serve --local-server`, as `make serve` runs it, on the examples and some more pipelines."""
    server = PrefectServer(tmp_path_factory.mktemp("prefect"), find_free_port())
    prefect_home(server.directory / "home")
    deploy_directory = shutil.copytree(
        DEPLOY_DIRECTORY, server.directory / "deploy", ignore=shutil.ignore_patterns("datasets")
    )
    (deploy_directory / "blocking.py").write_text(BLOCKING_TRANSFORM)
    document = yaml.safe_load((deploy_directory / "pipelines.yaml").read_text())
    document["pipelines"] |= {
        "nightly": {"sources": "s3://nightly/raw", "dataset": "s3://nightly/data", "scheduler": scheduler},
        "stalled": {"sources": "samples/questions", "dataset": "never", "transform": "blocking:block_worker"},
    }
    document["pipelines"]["first"] = {
        "sources": "landing",
        "dataset": "datasets/first",
        "scheduler": scheduler,
    }
    document["pipelines"]["second"] = {
        "sources": "datasets/first",
        "dataset": "datasets/second",
        "after": "first",
    }
    document["pipelines"]["nightly"]["cron"] = f"0 {(datetime.now(UTC).hour + 12) % 24} * * *"
    (deploy_directory / "pipelines.yaml").write_text(yaml.safe_dump(document))
    command = [
        get_executable("shardmill"),
        "serve",
        "deploy/pipelines.yaml",
        "--local-server",
        f"--port={server.port}",
    ]
    with (
        server.output_path.open("w") as output,
        run_server(
            command, cwd=server.directory, env=server.environment, stdout=output, stderr=output
        ) as process,
    ):
        wait_until(
            lambda: process.poll() is not None or "Serving" in server.output_path.read_text(), "serve", 480
        )
        assert process.poll() is None, server.output_path.read_text()
        yield server
    assert not is_responding(f"{server.url}/health"), "serve left its server running"


@pytest.fixture
def idle_server(tmp_path_factory, prefect_home):
    """A Prefect server with no runner and no background services, so only the test writes to its database.

    SQLite aborts a transaction that reads and then writes if another one commits in between. On a loaded
    machine, the long transaction that creates a deployment can lose to a polling runner in every retry.
    """
    server = PrefectServer(tmp_path_factory.mktemp("prefect"), find_free_port())
    prefect_home(server.directory / "home")
    command = [get_executable("prefect"), "server", "start", "--host=127.0.0.1", f"--port={server.port}"]
    with run_server([*command, "--no-services", "--no-ui"], f"{server.url}/health", env=server.environment):
        yield server


@pytest.fixture
def api(server):
    """The server, configured as the API of the flows that this process calls."""
    with temporary_settings({PREFECT_API_URL: server.url}):
        yield server


@pytest.fixture
def parameters(api, scheduler, tmp_path):
    """The parameters that ingest two rows from `tmp_path / "raw"` on the shared cluster."""
    write_ids(tmp_path / "raw/part-0.jsonl", [0, 1])
    return {"sources": [str(tmp_path / "raw")], "dataset": str(tmp_path / "data"), "scheduler": scheduler}


@pytest.fixture
def deployment_id(api, request):
    """A deployment, named after the test, that no runner polls."""
    pipeline = PipelineSettings(sources=["raw"], dataset="data")
    return register_deployment(Runner(), request.node.name[:40], pipeline, list_deployments(pipeline)[0])
