"""The stages of ingestion as Prefect tasks: `commit(validate(deduplicate(convert(plan(...)))))`.

A stage coordinates in the flow's process, and sends its work to the executor. Only `commit` changes what
readers see, so a flow can put its own check before it.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast, override

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.context import FlowRunContext
from prefect.runtime import task_run
from prefect.task_runners import ThreadPoolTaskRunner

from shardmill.errors import UsageError
from shardmill.flows.logs import install_log_filters, log_lines
from shardmill.flows.recovery import is_transient
from shardmill.flows.reporting import record_ingestion, record_version
from shardmill.flows.runs import IngestionRun, StageResult, ValidatedResult
from shardmill.tasks.commit.conflicts import CommitConflictError
from shardmill.tasks.report import Report
from shardmill.tasks.runs import ConvertedRun, DeduplicatedRun, PlannedRun, ValidatedRun

type _Location = str | os.PathLike[str]


class StageTask[**P, R](Task[P, R]):
    """A task that runs only in the flow's process, since its result holds the run's connections."""

    @override
    def submit(self, *args: Any, **parameters: Any) -> Any:
        """Submit the stage to the flow's thread pool. Raises `UsageError` for any other task runner."""
        self._validate_task_runner()
        return super().submit(*args, **parameters)

    @override
    def map(self, *args: Any, **parameters: Any) -> Any:
        """Map the stage on the flow's thread pool. Raises `UsageError` for any other task runner."""
        self._validate_task_runner()
        return super().map(*args, **parameters)

    @override
    def with_options(self, **options: Any) -> StageTask[P, R]:
        """Return a copy with other options. Prefect's method returns a plain `Task`."""
        task = super().with_options(**options)
        task.__class__ = type(self)
        return cast("StageTask[P, R]", task)

    def _validate_task_runner(self) -> None:
        context = FlowRunContext.get()
        if context and not isinstance(context.task_runner, ThreadPoolTaskRunner):
            raise UsageError(
                f"Cannot submit {self.name} to a {type(context.task_runner).__name__}: a stage runs in the "
                f"flow's process, and sends its work to the workers. Call {self.name}(...) directly."
            )


def _define_stage[**P, R](function: Callable[P, R]) -> StageTask[P, R]:
    return StageTask(
        function,
        task_run_name=function.__name__,
        cache_policy=NO_CACHE,
        persist_result=False,
        retry_condition_fn=_should_retry,
    )


def _should_retry(task: Task[..., Any], run: TaskRun, state: State[Any]) -> bool:
    """Apply a task's `retries` only to transient errors. After a conflict, the flow must plan again."""
    return is_transient(state.data) and not isinstance(state.data, CommitConflictError)


@_define_stage
def plan(
    sources: _Location | Sequence[_Location] | IngestionRun, dataset: _Location | None = None, **settings: Any
) -> StageResult[PlannedRun]:
    """Compare the sources with the dataset's newest version.

    Args:
        sources: The files, directories, patterns or datasets to ingest. The `ingest` flow passes a prepared
            run instead, which it reuses for its retries.
        dataset: The directory or URL to create or append to.
        **settings: Any ingestion setting, `credentials_block` and `source_credentials_block`.

    Returns:
        The argument of `convert`. Its `report.plan` lists the shards to add, replace, rename and prune.

    Raises:
        UsageError: A setting is invalid, or the task was called outside a flow.
    """
    _start_task("plan")
    if isinstance(sources, IngestionRun):
        run = sources
    else:
        run = IngestionRun({"sources": sources, "dataset": dataset, **settings}, "plan")
    return StageResult("plan", run, run.run_stage("plan", run.pipeline.plan))


@_define_stage
def convert(planned: StageResult[PlannedRun]) -> StageResult[ConvertedRun]:
    """Convert the planned shards into chunks. The shards that an earlier run converted are reused.

    Args:
        planned: The result of `plan`.

    Returns:
        The argument of `deduplicate`.

    Raises:
        RunFailedError: Too many rows or shards were rejected or dropped.
    """
    run, value = _unwrap_argument("convert", planned, "plan")
    return StageResult("convert", run, run.run_stage("convert", partial(run.pipeline.convert, value)))


@_define_stage
def deduplicate(converted: StageResult[ConvertedRun]) -> StageResult[DeduplicatedRun]:
    """Drop the duplicates of the `unique` column, and the rows that were deleted from the dataset.

    Args:
        converted: The result of `convert`.

    Returns:
        The argument of `validate`.

    Raises:
        RunFailedError: `unique` is violated, or more than `max_lost_values` would be lost.
    """
    run, value = _unwrap_argument("deduplicate", converted, "convert")
    deduplicated = run.run_stage("deduplicate", partial(run.pipeline.deduplicate, value))
    return StageResult("deduplicate", run, deduplicated)


@_define_stage
def validate(deduplicated: StageResult[DeduplicatedRun]) -> ValidatedResult:
    """Compute and check the schema of the next version.

    Args:
        deduplicated: The result of `deduplicate`.

    Returns:
        The argument of `commit`. Its `read_new_rows` streams the rows that will be added.

    Raises:
        RunFailedError: The shards' column types are incompatible.
    """
    run, value = _unwrap_argument("validate", deduplicated, "deduplicate")
    return ValidatedResult(run, run.run_stage("validate", partial(run.pipeline.validate, value)))


@_define_stage
def commit(validated: StageResult[ValidatedRun]) -> Report:
    """Publish the next version, and record it in Prefect as an artifact, an event and an asset.

    Args:
        validated: The result of `validate`.

    Returns:
        The final report. A dry run, or a run without changes, publishes nothing.

    Raises:
        CommitConflictError: A concurrent writer invalidated the run. Run the flow again.
    """
    run, value = _unwrap_argument("commit", validated, "validate")
    report = run.run_stage("commit", partial(run.pipeline.commit, value))
    log_lines(report.lines())
    record_ingestion(report)
    if report.published:
        record_version(report, run.sources)
    return report


def _start_task(stage: str) -> None:
    if FlowRunContext.get() is None:
        raise UsageError(f"{stage} must be called in a flow. Outside one, call the flow `ingest`.")
    install_log_filters(task_run.id)


def _unwrap_argument(stage: str, argument: object, previous_stage: str) -> tuple[IngestionRun, Any]:
    _start_task(stage)
    if not isinstance(argument, StageResult):
        raise UsageError(f"{stage} expects the result of {previous_stage}, got a {type(argument).__name__}.")
    if argument.stage != previous_stage:
        raise UsageError(f"{stage} expects the result of {previous_stage}, got that of {argument.stage}.")
    return argument.unwrap()
