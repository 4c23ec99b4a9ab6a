"""Parse a pipelines file: for each dataset, its ingestion settings and its schedules."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import available_timezones

from prefect.client.schemas.schedules import CronSchedule
from pydantic import BeforeValidator, Field, field_validator

from shardmill.errors import UsageError, format_suggestion
from shardmill.flows.credentials import (
    BLOCK_NAME_PATTERN,
    NESTED_OPTION_MESSAGE,
    CredentialSettings,
    SourceCredentialSettings,
)
from shardmill.flows.execution import ExecutorSettings
from shardmill.flows.maintenance import (
    CompactSettings,
    DatasetSettings,
    GcSettings,
    RepairSettings,
    VerifySettings,
)
from shardmill.flows.recovery import RetrySettings
from shardmill.storage.urls import redact_url
from shardmill.tasks.config.model import StrictModel, wrap_in_list
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.config.yaml_file import read_yaml

_PIPELINE_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")


class CronSettings(StrictModel):
    """The schedule of one deployment."""

    cron: str | None = Field(default=None, description='When to run, such as "30 2 * * *".')

    @field_validator("cron")
    @classmethod
    def _validate_cron(cls, cron: str | None) -> str | None:
        if cron is not None and not _is_valid_cron(cron):
            raise ValueError('expected minute, hour, day, month and weekday, such as "30 2 * * *"')
        return cron


def _is_valid_cron(cron: str) -> bool:
    # Prefect accepts seconds as a sixth field, but last, whereas other schedulers expect them first.
    if len(cron.split()) not in (1, 5):
        return False
    try:
        CronSchedule(cron=cron)
    except ValueError:
        return False
    return True


class VerifySchedule(CronSettings, VerifySettings):
    """The schedule and options of the verify flow."""


class GcSchedule(CronSettings, GcSettings):
    """The schedule and options of the gc flow."""


class CompactSchedule(CronSettings, CompactSettings):
    """The schedule and options of the compact flow."""


class PipelineSettings(Settings, SourceCredentialSettings, RetrySettings, CronSettings):
    """One dataset, and the runs that ingest and maintain it."""

    after: Annotated[list[str], BeforeValidator(wrap_in_list)] = Field(
        default=[], description="Also ingest whenever one of these pipelines publishes rows."
    )
    timezone: str = Field(default="UTC", description="The time zone of the schedules, such as Europe/Oslo.")
    concurrency_limit: int = Field(
        default=1, ge=1, description="The maximum number of concurrent ingestions."
    )
    retries: int = Field(
        default=2, ge=0, le=100, description=RetrySettings.model_fields["retries"].description
    )
    alert: str | None = Field(
        default=None,
        pattern=BLOCK_NAME_PATTERN,
        description="A Webhook block to call when a run fails or rejects data.",
    )
    verify: VerifySchedule = VerifySchedule()
    gc: GcSchedule = GcSchedule()
    compact: CompactSchedule = CompactSchedule()

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        if name != "UTC" and name not in available_timezones():
            raise ValueError(f"unknown time zone. {format_suggestion(name, sorted(available_timezones()))}")
        return name

    @field_validator("sources", "dataset", "exclude", "classes_from")
    @classmethod
    def _validate_public_urls(cls, value: str | list[str] | None) -> str | list[str] | None:
        if any(redact_url(url) != url for url in wrap_in_list(value or [])):
            raise _SecretError(
                "a URL holds a query or password, which Prefect would store. Store source URLs in a Secret "
                "block and write secret://BLOCK instead, or set credentials_block."
            )
        return value

    @field_validator("cluster_options")
    @classmethod
    def _validate_scalar_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        if any(isinstance(value, list | Mapping) for value in options.values()):
            raise _SecretError(NESTED_OPTION_MESSAGE)
        return options


class _SecretError(Exception):
    """A setting may hold a secret. This is not a `ValueError`, which would be reported with the value."""


@dataclass(frozen=True)
class DeploymentSpec:
    """One deployment of a pipeline.

    Attributes:
        flow_name: The flow that it runs.
        cron: Its schedule, or None if it runs only on demand.
        parameters: The flow's parameters.
    """

    flow_name: str
    cron: str | None
    parameters: dict[str, Any]


def list_deployments(pipeline: PipelineSettings) -> list[DeploymentSpec]:
    """Distribute a pipeline's settings among its deployments.

    Args:
        pipeline: The pipeline.

    Returns:
        One deployment for each flow, with `ingest` first.
    """
    common = {"retries": pipeline.retries}
    common |= _dump_fields(pipeline, DatasetSettings, CredentialSettings, RetrySettings)
    with_executor = common | _dump_fields(pipeline, ExecutorSettings)
    with_sources = with_executor | _dump_fields(pipeline, SourceCredentialSettings)
    verify_options = _dump_fields(pipeline, RepairSettings) | _dump_fields(pipeline.verify, VerifySettings)
    compact_options = _dump_fields(pipeline.compact, CompactSettings)
    return [
        DeploymentSpec("ingest", pipeline.cron, with_sources | _dump_fields(pipeline, Settings)),
        DeploymentSpec("verify", pipeline.verify.cron, with_sources | verify_options),
        DeploymentSpec("gc", pipeline.gc.cron, common | _dump_fields(pipeline.gc, GcSettings)),
        DeploymentSpec("compact", pipeline.compact.cron, with_executor | compact_options),
        DeploymentSpec("delete", None, with_sources),
    ]


def read_pipelines(path: str | os.PathLike[str]) -> dict[str, PipelineSettings]:
    """Read and validate a pipelines file.

    Args:
        path: The YAML file.

    Returns:
        The pipelines, by name.

    Raises:
        UsageError: The file or a setting is invalid, or `after` names an unknown pipeline or forms a cycle.
    """
    try:
        document = read_yaml(path)
    except UsageError as error:
        if "expected alphabetic or numeric" in str(error):  # YAML parses a leading * as an alias.
            raise UsageError(f"{error} Put a cron expression or glob in quotes.") from None
        raise
    entries = document.get("pipelines")
    if document.keys() != {"pipelines"} or not entries or not isinstance(entries, Mapping):
        raise UsageError(
            f'{path} must have the single key "pipelines", which maps names to settings:\n'
            "pipelines:\n  reviews:\n    sources: [raw/]\n    dataset: datasets/reviews"
        )
    pipelines = {str(name): _parse_pipeline(Path(path), str(name), entry) for name, entry in entries.items()}
    _validate_dependencies(path, {name: pipeline.after for name, pipeline in pipelines.items()})
    return pipelines


def _dump_fields(settings: StrictModel, *models: type[StrictModel]) -> dict[str, Any]:
    """Return the explicitly set values of `settings` that are fields of one of `models`."""
    names = {name for model in models for name in model.model_fields}
    return settings.model_dump(mode="json", include=names, exclude_unset=True)


def _validate_dependencies(path: str | os.PathLike[str], dependencies: Mapping[str, list[str]]) -> None:
    for name, upstream_names in dependencies.items():
        for upstream_name in upstream_names:
            if upstream_name not in dependencies:
                raise UsageError(
                    f'{path}, pipeline "{name}": `after` names the unknown pipeline "{upstream_name}". '
                    + format_suggestion(upstream_name, dependencies)
                )
    try:
        TopologicalSorter(dependencies).prepare()
    except CycleError as error:
        cycle = ", ".join(error.args[1][1:])
        raise UsageError(f"{path}: `after` forms a cycle of the pipelines {cycle}.") from None


def _parse_pipeline(path: Path, name: str, entry: Any) -> PipelineSettings:
    origin = f'{path}, pipeline "{name}"'
    if not _PIPELINE_NAME_PATTERN.fullmatch(name):
        raise UsageError(f"{origin}: a name may contain only letters, digits, dots, dashes and underscores.")
    if not isinstance(entry, Mapping):
        raise UsageError(f'{origin}: expected a mapping of settings, such as "sources:" and "dataset:".')
    try:
        return PipelineSettings.parse(entry, origin)
    except _SecretError as error:
        raise UsageError(f"{origin}: {error}") from None
