"""Run `shardmill ingest` as the `ingest` flow, so that the run appears in Prefect."""

from shardmill.flows.ingestion import ingest
from shardmill.flows.observer import CLI_CONTEXT, CliContext
from shardmill.storage.file import StorageOptions
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.progress import Observer
from shardmill.tasks.report import Report


def run_as_flow(
    settings: Settings,
    *,
    observer: Observer,
    options: StorageOptions | None = None,
    source_options: StorageOptions | None = None,
) -> Report:
    """Run the `ingest` flow with the arguments of `tasks.pipeline.ingest`.

    Args:
        settings: They become the flow's parameters.
        observer: Receives the stages and the progress, as Prefect does.
        options: fsspec's options for the dataset. Prefect does not see them.
        source_options: fsspec's options for the sources. By default, `options`.

    Returns:
        The run's report.
    """
    with CLI_CONTEXT.set(CliContext(observer, options, source_options)):
        return ingest(**settings.model_dump(mode="json", exclude_unset=True))
