"""The `ingest` flow: the stage tasks in order, with retries and alerts."""

from contextlib import closing
from functools import partial
from typing import Any, cast

from prefect import get_run_logger
from prefect.runtime import flow_run

from shardmill.flows.alerts import create_rejects_state
from shardmill.flows.credentials import SourceCredentialSettings
from shardmill.flows.definition import define_flow
from shardmill.flows.logs import install_log_filters
from shardmill.flows.parameters import split_parameters
from shardmill.flows.recovery import RetrySettings
from shardmill.flows.runs import IngestionRun
from shardmill.flows.stages import commit, convert, deduplicate, plan, validate
from shardmill.tasks.commit.conflicts import retry_on_conflict
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.report import Report


@define_flow(Settings, SourceCredentialSettings, RetrySettings)
def ingest(sources: list[str], dataset: str, **parameters: Any) -> Report:
    """Convert new and changed shards on Dask, check their rows, and publish them as the next version.

    Args:
        sources: The files, directories, patterns or datasets to ingest.
        dataset: The directory or URL to create or append to.
        **parameters: Any ingestion setting, and the credential and retry settings.

    Returns:
        The run's report.

    Raises:
        RunFailedError: The data exceeds a limit or violates a rule.
        UsageError: A parameter is invalid.
        TimedOutError: The run exceeded `timeout`.
    """
    install_log_filters(flow_run.id)
    retry_settings, settings = split_parameters(parameters, RetrySettings, "ingest")
    run = IngestionRun({"sources": sources, "dataset": dataset, **settings}, "ingest", keep_workers=True)
    report = retry_settings.run_with_retries(partial(_run_attempt, run))
    state = None if report.dry_run else create_rejects_state(report, run.sources)
    if state is None:
        return report
    get_run_logger().warning("%s\nSee them with: shardmill rejects %s", state.message, report.dataset)
    return cast(Report, state)  # A caller receives the state's data.


def _run_attempt(run: IngestionRun) -> Report:
    """Run the stages, and release the workers, so that a retry after a cluster error starts new ones."""
    with closing(run):
        return retry_on_conflict(lambda: commit(validate(deduplicate(convert(plan(run))))))
