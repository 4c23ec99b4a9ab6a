"""Fixtures for the whole suite: a quiet environment, an S3 server, and the public sample files."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import uuid
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from tests.support.effort import get_repeat_count
from tests.support.fault_proxy import run_fault_proxy
from tests.support.servers import S3_KEYS, run_s3_server
from tests.support.shards import write_bytes

os.environ.update(
    S3_KEYS,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_ETAG_TIMEOUT="300",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
)
for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "PREFECT_API_URL", "PREFECT_API_KEY"):
    os.environ.pop(name, None)

SERVER_FIXTURES = {"prefect_home", "s3_endpoint", "scheduler"}

# Or each worker of each loader would import torch again.
multiprocessing.set_forkserver_preload(
    ["shardmill.loaders.loader", "pytest", "hypothesis", "torchdata.stateful_dataloader"]
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    max_examples=get_repeat_count(100, 300),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keep Prefect's state and the default cache out of the developer's home directory."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(PREFECT_HOME=str(home / "prefect"), XDG_CACHE_HOME=str(home / "cache"))


@pytest.fixture(scope="session")
def prefect_home(tmp_path_factory):
    """A function that creates a Prefect home, by copying a database that takes ten seconds to build."""
    base = tmp_path_factory.getbasetemp()
    template = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "prefect-home"
    with FileLock(f"{template}.lock"):
        if not template.exists():
            command = [sys.executable, "-m", "prefect", "server", "database", "upgrade", "--yes"]
            subprocess.run(command, env=os.environ | {"PREFECT_HOME": str(template)}, check=True)
    return lambda directory: str(shutil.copytree(template, directory))


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with run_s3_server(tmp_path_factory.mktemp("s3")) as endpoint:
        os.environ["AWS_ENDPOINT_URL"] = endpoint
        yield endpoint


@pytest.fixture
def s3(s3_endpoint):
    """A client that sets up and inspects buckets."""
    import s3fs

    return s3fs.S3FileSystem(endpoint_url=s3_endpoint, use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    """The URL of a new, empty bucket."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    s3.mkdir(name)
    return f"s3://{name}"


@pytest.fixture(params=["disk", "s3"])
def dataset_url(request, tmp_path):
    """The URL for a new dataset. Each test that requests it runs on disk and on S3."""
    return f"{tmp_path if request.param == 'disk' else request.getfixturevalue('bucket')}/dataset"


@pytest.fixture(scope="module")
def scheduler():
    """One Dask cluster for each test module, so that no run has to start one."""
    from tests.support.ingestion import run_thread_cluster

    with run_thread_cluster() as address:
        yield address


@pytest.fixture
def ingest(scheduler):
    from tests.support.ingestion import run_ingestion

    return partial(run_ingestion, scheduler=scheduler)


@pytest.fixture
def proxy(s3_endpoint):
    with run_fault_proxy(s3_endpoint) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def samples():
    """The directory of public files that other tools wrote."""
    if not os.environ.get("SHARDMILL_SAMPLES"):
        pytest.skip("SHARDMILL_SAMPLES is not set")
    return Path(os.environ["SHARDMILL_SAMPLES"])


def pytest_ignore_collect(collection_path, config):
    """Do not import a module only to deselect its tests: transformers alone takes many seconds."""
    if config.option.markexpr == "not integration" and collection_path.match("test_*.py"):
        return "\npytestmark = pytest.mark.integration\n" in collection_path.read_text() or None
    return None


def uses_server(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("dataset_url") == "s3" or not SERVER_FIXTURES.isdisjoint(item.fixturenames)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that use servers. Under xdist, a file's tests share a process, as do all flow tests."""
    for item in items:
        if uses_server(item):
            item.add_marker(pytest.mark.integration)
        group = "flows" if item.path.parent.name == "flows" else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture
def write_files(tmp_path):
    """Writes a dict of names and contents below `tmp_path / "raw"`."""

    def write_contents(contents):
        for name, content in contents.items():
            write_bytes(tmp_path / "raw" / name, content)

    return write_contents
