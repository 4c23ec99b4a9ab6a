"""Report a run's result to Prefect: an artifact for people, and events and assets for automations."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

import xxhash
from prefect.artifacts import create_markdown_artifact

from shardmill.flows.assets import materialize_dataset
from shardmill.flows.events import send_event
from shardmill.flows.logs import warn_on_error
from shardmill.flows.markdown import MAX_CHARACTERS, render_report
from shardmill.tasks.report import Report

PUBLISHED_EVENT = "shardmill.dataset.published"
SHARDS_REJECTED_EVENT = "shardmill.shards.rejected"

MAX_EVENT_SHARDS = 200
"""Prefect drops an event that is too large."""

_PUBLISHED_FIELDS = ("version", "rows", "rows_added", "rows_removed", "rows_rejected", "shards_converted")


def record_ingestion(report: Report) -> None:
    """Store an ingestion's report as an artifact, and send the event for its rejected shards.

    Args:
        report: The report of a completed or failed run.
    """
    create_report_artifact("ingest", report.dataset, render_report(report))
    if report.rejected_shards:
        listed_shards = islice(report.rejected_shards.items(), MAX_EVENT_SHARDS)
        shards = [{"source": url, "cause": cause[:MAX_CHARACTERS]} for url, cause in listed_shards]
        payload = {"count": len(report.rejected_shards), "shards": shards}
        _send_dataset_event(SHARDS_REJECTED_EVENT, report.dataset, payload)


def record_version(report: Report, sources: Iterable[str] = ()) -> None:
    """Send the event for a published version, and materialize the dataset's asset. Call this in a task.

    Args:
        report: The report of a run that published a version.
        sources: The run's `sources` parameter.
    """
    payload = {name: getattr(report, name) for name in _PUBLISHED_FIELDS}
    _send_dataset_event(PUBLISHED_EVENT, report.dataset, payload)
    with warn_on_error("materialize the dataset's asset"):
        materialize_dataset(report, sources)


def create_report_artifact(flow_name: str, dataset_url: str, markdown: str) -> None:
    """Attach a report to the current run. One flow's reports on one dataset form a series in the UI.

    Args:
        flow_name: The flow that the report is about.
        dataset_url: The dataset's normalized URL.
        markdown: The report.
    """
    dataset_name = re.sub(r"[^a-z0-9]+", "-", dataset_url.rpartition("/")[2].lower())[:40]
    key = f"{flow_name}-{dataset_name}-{xxhash.xxh3_64_hexdigest(dataset_url.encode())[:6]}"
    with warn_on_error("store the report"):
        create_markdown_artifact(markdown, key=key, description=f"Report of {flow_name}")


def get_resource_id(dataset_url: str) -> str:
    """Identify a dataset in Prefect's events.

    Args:
        dataset_url: The dataset's normalized URL.

    Returns:
        The value of `prefect.resource.id`.
    """
    return f"shardmill.dataset.{dataset_url}"


def _send_dataset_event(name: str, dataset_url: str, payload: dict[str, Any]) -> None:
    resource = {"prefect.resource.id": get_resource_id(dataset_url), "prefect.resource.name": dataset_url}
    send_event(name, resource, {"dataset": dataset_url, **payload})
