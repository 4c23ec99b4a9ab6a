"""The files in deploy/ and the GitHub workflows: validated by their tools, and run as processes."""

import json
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from tests.deploy.topology import Topology
from tests.flows.server import DEPLOY_DIRECTORY
from tests.support.ingestion import read_ids


def run_tool(name, *arguments, **options):
    executable = shutil.which(name)
    if not executable:
        pytest.skip(f"{name} is not on the PATH")
    process = subprocess.run(
        [executable, *arguments], capture_output=True, text=True, cwd=DEPLOY_DIRECTORY.parent, **options
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_compose_passes_session_token_to_storage_clients():
    environment = {"AWS_SESSION_TOKEN": "dummy", "EXTRAS": "gcs"}
    config = run_tool(
        "docker-compose", "-f", "deploy/compose.yaml", "config", "--format=json", env=environment
    )
    services = json.loads(config)["services"]
    for name in ("serve", "worker"):
        assert services[name]["environment"]["AWS_SESSION_TOKEN"] == "dummy"
    assert services["prefect"]["build"]["args"] == {"EXTRAS": "gcs"}


def test_workflows_pass_actionlint():
    paths = list(DEPLOY_DIRECTORY.parent.glob(".github/workflows/*.yml"))
    assert paths
    assert run_tool("actionlint", *paths) == ""


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_kubernetes_objects_match_schemas_and_have_probes():
    for manifest in yaml.safe_load_all((DEPLOY_DIRECTORY / "kubernetes.yaml").read_text()):
        kubernetes_validate.validate(manifest, "1.35", strict=True)
        if manifest["kind"] == "Deployment":
            assert "livenessProbe" in manifest["spec"]["template"]["spec"]["containers"][0]


def test_build_context_includes_required_files():
    patterns = (DEPLOY_DIRECTORY / "Dockerfile.dockerignore").read_text().split()
    assert {"!constraints.txt", "!pyproject.toml"} <= set(patterns)


def test_compose_commands_run_a_pipeline(tmp_path, prefect_home):
    prefect_home(tmp_path / "home")
    with Topology(tmp_path) as topology:
        topology.start_all()
        scheduler = topology.to_loopback("scheduler=tcp://scheduler:8786")
        process = topology.server.run_command(
            "prefect", "deployment", "run", "ingest/reviews", "-p", scheduler, "--watch"
        )
        assert process.returncode == 0, process.stdout + topology.server.output_path.read_text()
    assert read_ids(topology.working_directory / "datasets/reviews") == list(range(12))
