"""The flows that maintain a dataset: `verify`, `gc`, `compact` and `delete`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from prefect.runtime import flow_run
from pydantic import Field

from shardmill.errors import UsageError
from shardmill.flows.credentials import CredentialSettings, SourceCredentialSettings, load_storage_options
from shardmill.flows.definition import define_flow
from shardmill.flows.execution import ExecutorSettings, create_executor
from shardmill.flows.logs import install_log_filters, log_lines
from shardmill.flows.markdown import format_code_span, format_section
from shardmill.flows.observer import PrefectObserver
from shardmill.flows.recovery import RetrySettings
from shardmill.flows.reporting import create_report_artifact, record_version
from shardmill.storage.store import Store
from shardmill.table.gc import DEFAULT_RETENTION, GcReport, collect_garbage
from shardmill.tasks.config.model import Duration, StrictModel
from shardmill.tasks.config.settings import Location
from shardmill.tasks.config.transform import Transform
from shardmill.tasks.executors.executor import Executor
from shardmill.tasks.maintenance.compact import CompactReport, compact_dataset
from shardmill.tasks.maintenance.delete import DeleteReport, delete_rows, read_values
from shardmill.tasks.maintenance.verify import VerifyReport, verify_dataset
from shardmill.tasks.report import Report


class DatasetSettings(StrictModel):
    """The dataset that a maintenance flow works on."""

    dataset: Location = Field(description="The directory or URL of the dataset.")


class RepairSettings(StrictModel):
    """The user code that a repair may run."""

    transform: Transform | None = Field(
        default=None, description="The dataset's transform, which a repair runs only if it is named here."
    )
    reader: str | None = Field(
        default=None, description="The dataset's reader, which a repair runs only if it is named here."
    )


class VerifySettings(StrictModel):
    """The options of `verify`."""

    repair: bool = Field(default=False, description="Convert the sources of damaged files again.")
    version: int | str | None = Field(
        default=None, description="The number or tag of the version to check. By default, the newest."
    )


class GcSettings(StrictModel):
    """The options of `gc`."""

    retention: Duration = Field(
        default=DEFAULT_RETENTION,
        description="Keep the versions superseded within this time, such as 12h or 7d.",
    )
    dry_run: bool = Field(default=False, description="Report what would be deleted, and change nothing.")


class CompactSettings(StrictModel):
    """The options of `compact`."""

    dry_run: bool = Field(default=False, description="Count the chunks, and change nothing.")


class DeleteSettings(StrictModel):
    """The options of `delete`. A pipeline's deployment has no `column` or `values`, so they have defaults."""

    column: str | None = Field(default=None, description="A column or field of text or integers. Required.")
    values: Location | None = Field(
        default=None,
        description="A file with one value per line, read with the sources' credentials. Required.",
    )
    dry_run: bool = Field(default=False, description="Count the rows, and change nothing.")


class _VerifyParameters(
    RetrySettings, SourceCredentialSettings, ExecutorSettings, RepairSettings, VerifySettings, DatasetSettings
):
    pass


class _GcParameters(RetrySettings, CredentialSettings, GcSettings, DatasetSettings):
    pass


class _CompactParameters(
    RetrySettings, CredentialSettings, ExecutorSettings, CompactSettings, DatasetSettings
):
    pass


class _DeleteParameters(
    RetrySettings, SourceCredentialSettings, ExecutorSettings, DeleteSettings, DatasetSettings
):
    pass


@define_flow(_VerifyParameters)
def verify(dataset: str, **parameters: Any) -> VerifyReport:
    """Check every checksum and count of a dataset.

    Args:
        dataset: The directory or URL of the dataset.
        **parameters: The options of `shardmill verify`, and the executor, credential and retry settings.

    Returns:
        What was checked and repaired.

    Raises:
        CorruptionError: A file is damaged or missing, and was not repaired.
    """
    install_log_filters(flow_run.id)
    settings = _VerifyParameters.parse({"dataset": dataset, **parameters}, "verify")
    operation = partial(
        verify_dataset,
        settings.dataset,
        version=settings.version,
        repair=settings.repair,
        transform=settings.transform,
        reader=settings.reader,
        observer=PrefectObserver(),
        options=load_storage_options(settings.credentials_block, [settings.dataset]),
        source_options=settings.load_source_options(),
    )
    report = settings.run_with_retries(partial(_run_on_executor, settings, operation))
    _record_result("verify", report.dataset, report.lines())
    if report.repair:
        _record_if_published(report.repair)
    report.raise_if_damaged()
    return report


@define_flow(_GcParameters)
def gc(dataset: str, **parameters: Any) -> GcReport:
    """Delete the files that only expired versions need. The newest version and tagged ones are always kept.

    Args:
        dataset: The directory or URL of the dataset.
        **parameters: The options of `shardmill gc`, and the credential and retry settings.

    Returns:
        The expired versions and the deleted files.

    Raises:
        StorageError: A file could not be deleted.
    """
    install_log_filters(flow_run.id)
    settings = _GcParameters.parse({"dataset": dataset, **parameters}, "gc")
    operation = partial(collect_garbage, _open_store(settings), settings.retention, dry_run=settings.dry_run)
    report = settings.run_with_retries(partial(PrefectObserver().run_stage, "collect", operation))
    _record_result("gc", report.dataset, report.format_lines())
    report.raise_if_failed()
    return report


@define_flow(_CompactParameters)
def compact(dataset: str, **parameters: Any) -> CompactReport:
    """Merge the small chunks of many appends. The rows keep their order and their sources.

    Args:
        dataset: The directory or URL of the dataset.
        **parameters: The options of `shardmill compact`, and the executor, credential and retry settings.

    Returns:
        The chunk counts, and the new version.
    """
    install_log_filters(flow_run.id)
    settings = _CompactParameters.parse({"dataset": dataset, **parameters}, "compact")
    operation = partial(compact_dataset, _open_store(settings), dry_run=settings.dry_run)
    report = _run_as_task("compact", settings, operation)
    _record_result("compact", report.dataset, report.lines())
    return report


@define_flow(_DeleteParameters)
def delete(dataset: str, **parameters: Any) -> DeleteReport:
    """Remove the rows that have certain values, and keep them out of every later version.

    Args:
        dataset: The directory or URL of the dataset.
        **parameters: The options of `shardmill delete`, and the executor, credential and retry settings.

    Returns:
        The row counts, and the new version.

    Raises:
        UsageError: `column` or `values` is not set.
    """
    install_log_filters(flow_run.id)
    settings = _DeleteParameters.parse({"dataset": dataset, **parameters}, "delete")
    column = settings.column
    values_url = settings.values
    if not (column and values_url):
        raise UsageError("delete requires `column`, and `values`: a file with one value per line.")
    store = _open_store(settings)
    values_options = settings.load_source_options([values_url])

    def delete_values(executor: Executor) -> DeleteReport:
        values = read_values(values_url, values_options)
        return delete_rows(store, column, values, executor, dry_run=settings.dry_run)

    report = _run_as_task("delete", settings, delete_values)
    _record_result("delete", report.dataset, report.lines())
    _record_if_published(
        Report(
            report.dataset,
            report.version,
            report.published,
            rows=report.rows,
            rows_removed=report.rows_deleted,
        )
    )
    return report


def _open_store(settings: _GcParameters | _CompactParameters | _DeleteParameters) -> Store:
    return Store(settings.dataset, load_storage_options(settings.credentials_block, [settings.dataset]))


def _run_on_executor[T](settings: ExecutorSettings, operation: Callable[[Executor], T]) -> T:
    with create_executor(settings, PrefectObserver()) as executor:
        return operation(executor)


def _run_as_task[T](
    name: str, settings: _CompactParameters | _DeleteParameters, operation: Callable[[Executor], T]
) -> T:
    run_operation = partial(_run_on_executor, settings, operation)
    return settings.run_with_retries(partial(PrefectObserver().run_stage, name, run_operation))


def _record_result(flow_name: str, dataset_url: str, lines: list[str]) -> None:
    log_lines(lines)
    markdown = format_section("Result", (format_code_span(line.strip()) for line in lines))
    create_report_artifact(flow_name, dataset_url, markdown)


def _record_if_published(report: Report) -> None:
    if report.published:
        PrefectObserver().run_stage("materialize", partial(record_version, report))
