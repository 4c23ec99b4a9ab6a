"""Choose where a flow's work runs: by its settings, or on the cluster of its `DaskTaskRunner`."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from prefect.context import FlowRunContext
lazy from distributed import Client

from shardmill.errors import UsageError
from shardmill.flows.credentials import resolve_secret_options
from shardmill.storage.urls import redact_text
from shardmill.tasks.config.model import StrictModel
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.executors.auto_executor import AutoExecutor
from shardmill.tasks.executors.executor import ClusterError
from shardmill.tasks.progress import Observer


class ExecutorSettings(StrictModel):
    """The ingestion settings that select the executor."""

    workers: int | None = Settings.model_fields["workers"]  # type: ignore[assignment]
    scheduler: str | None = Settings.model_fields["scheduler"]  # type: ignore[assignment]
    cluster: str | None = Settings.model_fields["cluster"]  # type: ignore[assignment]
    cluster_options: dict[str, Any] = Settings.model_fields["cluster_options"]  # type: ignore[assignment]


def create_executor(settings: Settings | ExecutorSettings, observer: Observer) -> AutoExecutor:
    """Create the executor of the current flow run. Nothing starts until it has work.

    The `scheduler` and `cluster` settings take precedence over the flow's `DaskTaskRunner`, which takes
    precedence over local workers. Prefect owns the runner's cluster, and closes it when the flow ends.

    Args:
        settings: The run's settings.
        observer: Receives the executor's warnings.

    Returns:
        The executor, which the caller closes.

    Raises:
        UsageError: `cluster_options` names a missing Secret block, or this runs in a task on a Dask worker.
    """
    scheduler: str | Callable[[], Client] | None = settings.scheduler
    if not (settings.scheduler or settings.cluster):
        runner = _find_dask_task_runner()
        if runner is not None:
            scheduler = partial(_connect_task_runner, runner)
    cluster_options = resolve_secret_options(settings.cluster_options)
    return AutoExecutor(
        settings.workers, scheduler, settings.cluster, cluster_options, observer, uses_local_cluster=True
    )


def _find_dask_task_runner() -> Any:
    """Return the current flow run's `DaskTaskRunner`, or None if it has another runner."""
    context = FlowRunContext.get()
    prefect_dask = sys.modules.get("prefect_dask")  # Optional. A flow with its runner has imported it.
    if not (context and prefect_dask and isinstance(context.task_runner, prefect_dask.DaskTaskRunner)):
        return None
    if context.detached:
        raise UsageError(
            "A stage was called in a task on a Dask worker, where it would block a thread that its own work "
            "needs. Call the stage from the flow's function."
        )
    runner = cast(Any, context.task_runner)
    if runner._cluster is None:
        # A run gets a duplicate of the flow's runner, and `duplicate` omits the argument `cluster`.
        runner._cluster = cast(Any, context.flow).task_runner._cluster
    return runner


def _connect_task_runner(runner: Any) -> Client:
    try:
        return cast("Client", runner.client)
    except Exception as error:  # A cluster class may raise anything.
        raise ClusterError(
            f"The flow's DaskTaskRunner cannot start or reach its cluster: {redact_text(str(error))}"
        ) from None
