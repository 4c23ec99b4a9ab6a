"""The final state of a run that rejected data within its limits, which decides whether it raises an alert.

Every run rejects an invalid shard again until it is fixed, so each deployment stores the rejects that it has
reported in an artifact. Losing that artifact repeats an alert, and never suppresses one.
"""

import json
from collections.abc import Sequence
from typing import Any

import xxhash
from prefect.artifacts import Artifact, create_table_artifact
from prefect.client.schemas.objects import State
from prefect.states import Completed

from shardmill.flows.events import get_flow_run
from shardmill.flows.logs import warn_on_error
from shardmill.flows.markdown import MAX_CHARACTERS
from shardmill.phrases import format_count, format_list
from shardmill.storage.urls import redact_url
from shardmill.tasks.report import Report

WITH_REJECTS = "CompletedWithRejects"
WITH_KNOWN_REJECTS = "CompletedWithKnownRejects"
"""The deployment has already reported all of the run's rejects, so this state raises no alert."""
MAX_LISTED_REJECTS = 10

type Reject = tuple[str, str]
"""A source and the cause of its rejection."""


def create_rejects_state(report: Report, sources: Sequence[str]) -> State[Any] | None:
    """Create the final state of a run, and record its rejects as reported.

    Args:
        report: The run's report.
        sources: The run's `sources` parameter. Known rejects are stored separately for each set of sources.

    Returns:
        A state whose message lists the rejects, new ones first, or None if there are none.
    """
    rejects = list_rejects(report)
    known_rejects = _replace_known_rejects(rejects, report.dataset, sources)
    if not rejects:
        return None
    rejects.sort(key=lambda reject: reject in known_rejects)
    shard_count = format_count(report.shards_rejected, "shard")
    row_count = format_count(report.rows_rejected, "row")
    lines = [f"Rejected {shard_count} and {row_count}."]
    lines += [f"{source}: {cause}" for source, cause in rejects[:MAX_LISTED_REJECTS]]
    name = WITH_KNOWN_REJECTS if known_rejects.issuperset(rejects) else WITH_REJECTS
    return Completed(name=name, message="\n".join(lines), data=report)


def list_rejects(report: Report) -> list[Reject]:
    """List what a run rejected.

    Args:
        report: The run's report.

    Returns:
        One entry for each rejected shard, and one for each reason for rejected rows, with their count.
    """
    rejects = [(url, cause[:MAX_CHARACTERS]) for url, cause in report.rejected_shards.items()]
    # Rows are rejected once, by the run that publishes their shard. Only an emptied shard is read every time.
    origin = f"of version {report.version}"
    if report.plan.get("emptied"):
        origin = f"of a run in which {format_list(report.plan['emptied'])} gave no rows"
    for reason, row_count in report.rejects_by_reason.items():
        rejects.append((f"{format_count(row_count, 'row')} {origin}", reason[:MAX_CHARACTERS]))
    return rejects


def _replace_known_rejects(rejects: list[Reject], dataset: str, sources: Sequence[str]) -> set[Reject]:
    """Store `rejects`, and return those of the deployment's last run on this dataset and these sources."""
    known_rejects: set[Reject] = set()
    deployment_id = get_flow_run().deployment_id
    if deployment_id is None:
        return known_rejects
    identity = json.dumps([str(deployment_id), dataset, sorted(map(redact_url, sources))])
    key = f"rejects-{xxhash.xxh3_64_hexdigest(identity.encode())}"
    with warn_on_error("compare the rejects with those of the previous run"):
        artifact: Any = Artifact.get(key)
        if artifact is not None:
            known_rejects = {(row["source"], row["cause"]) for row in json.loads(artifact.data)}
        if known_rejects != set(rejects):
            rows = [{"source": source, "cause": cause} for source, cause in rejects]
            create_table_artifact(rows, key=key, description="Rejects that have been reported")
    return known_rejects
