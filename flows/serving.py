"""Serve a pipelines file: register its deployments, and start each run in a separate process."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast
from uuid import UUID

import prefect
from prefect.deployments.runner import DeploymentApplyError, RunnerDeployment
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType

from shardmill.errors import ShardmillError, UsageError
from shardmill.flows.api import ensure_api, get_api_url, run_local_server
from shardmill.flows.automations import set_alert, set_upstream_trigger
from shardmill.flows.ingestion import ingest
from shardmill.flows.maintenance import compact, delete, gc, verify
from shardmill.flows.pipelines import DeploymentSpec, PipelineSettings, list_deployments, read_pipelines
from shardmill.flows.watchdog import run_watchdog
from shardmill.tasks.transforms.fingerprint import compute_fingerprint
from shardmill.tasks.transforms.tokenize import TokenizeStep

_SCHEDULE_SLUG = "cron"
_POLL_INTERVAL_SECONDS = 2
"""With Prefect's default, a manually started run would wait for up to ten seconds."""
_FLOWS: dict[str, prefect.Flow[..., Any]] = {
    flow.name: flow for flow in (ingest, verify, gc, compact, delete)
}


def serve_pipelines(
    path: str | os.PathLike[str],
    on_ready: Callable[[Mapping[str, PipelineSettings]], None],
    port: int | None = None,
) -> None:
    """Serve a pipelines file until the process is interrupted.

    Args:
        path: The file. Its directory is the working directory of the runs, for relative paths and transforms.
        on_ready: Called with the pipelines once they are registered.
        port: The port of a local Prefect server to start. By default, the configured API is used.

    Raises:
        UsageError: The file is invalid, or there is neither a `port` nor a configured API.
        ShardmillError: The server is unreachable, or rejects a deployment.
    """
    pipelines = validate_pipelines(path)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(Path(path).absolute().parent))
        if port is not None:
            stack.enter_context(run_local_server(port))
        elif get_api_url() is None:
            raise UsageError(
                "Schedules require a Prefect server. Set PREFECT_API_URL to yours, "
                "or pass --local-server to start one on this machine."
            )
        stack.enter_context(ensure_api())

        # Pausing the schedules would make a restart skip the runs that become due in the meantime.
        runner = Runner(pause_on_shutdown=False, query_seconds=_get_poll_interval())
        deployment_ids = _register_pipelines(runner, pipelines)
        on_ready(pipelines)
        # Stop as for SIGTERM. A KeyboardInterrupt would leave runs in the state Running, holding their slots.
        for signal_number in (signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(signal_number) is not signal.SIG_IGN:
                signal.signal(signal_number, runner.handle_sigterm)
        with run_watchdog(deployment_ids):
            asyncio.run(runner.start())


def validate_pipelines(path: str | os.PathLike[str]) -> dict[str, PipelineSettings]:
    """Run every check of a pipelines file that needs neither a server nor the data.

    Args:
        path: The file.

    Returns:
        The pipelines, by name.

    Raises:
        UsageError: A setting or chat template is invalid, or a transform, tokenizer or end token is missing.
    """
    pipelines = read_pipelines(path)
    with contextlib.chdir(Path(path).absolute().parent):
        for name, pipeline in pipelines.items():
            try:
                compute_fingerprint(pipeline)
                TokenizeStep(pipeline, set(), use_second_engine=False)
            except UsageError as error:
                raise UsageError(f'{path}, pipeline "{name}": {error}') from None
    return pipelines


def register_deployment(runner: Runner, name: str, pipeline: PipelineSettings, spec: DeploymentSpec) -> UUID:
    """Create or update one deployment.

    Args:
        runner: The runner that will execute its runs.
        name: The name of the pipeline, and of the deployment.
        pipeline: The pipeline's settings.
        spec: One of the pipeline's deployments.

    Returns:
        The deployment's ID.

    Raises:
        ShardmillError: The server rejects the deployment.
    """
    deployment = RunnerDeployment.from_flow(
        _FLOWS[spec.flow_name],
        name,
        schedules=[Cron(spec.cron, timezone=pipeline.timezone, slug=_SCHEDULE_SLUG)] if spec.cron else [],
        concurrency_limit=pipeline.concurrency_limit if spec.flow_name == "ingest" else 1,
        parameters=spec.parameters,
        tags=["shardmill"],
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    try:
        deployment_id = cast(UUID, runner.add_deployment(deployment))
    except DeploymentApplyError as error:
        raise ShardmillError(
            f"Prefect rejected the deployment {spec.flow_name}/{name}. {error!s:.600}"
        ) from None
    if not spec.cron:  # For an empty `schedules`, Prefect keeps the existing ones.
        with prefect.get_client(sync_client=True) as client:
            for schedule in client.read_deployment_schedules(deployment_id):
                if schedule.slug == _SCHEDULE_SLUG:
                    client.delete_deployment_schedule(deployment_id, schedule.id)
    return deployment_id


def _register_pipelines(runner: Runner, pipelines: Mapping[str, PipelineSettings]) -> list[UUID]:
    """Register every deployment and automation, and return the deployments' IDs."""
    all_ids = []
    for name, pipeline in pipelines.items():
        ids = [register_deployment(runner, name, pipeline, spec) for spec in list_deployments(pipeline)]
        upstream_urls = [pipelines[upstream_name].dataset for upstream_name in pipeline.after]
        set_upstream_trigger(name, ids[0], upstream_urls)
        set_alert(name, ids, pipeline.alert)
        all_ids += ids
    return all_ids


def _get_poll_interval() -> float:
    runner_settings = get_current_settings().runner
    if "poll_frequency" in runner_settings.model_fields_set:
        return runner_settings.poll_frequency
    return _POLL_INTERVAL_SECONDS
