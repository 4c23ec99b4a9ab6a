"""A job is one run of one tool. It travels as JSON to a process in that tool's environment."""

from dataclasses import dataclass, field
from typing import Any

from benchmarks.workloads import WORKLOADS, Workload

SEQ_LEN = 2048
IMAGE_SIDE = 224
SAMPLE_RATE, BUDGET_SECONDS = 16_000, 120


@dataclass(frozen=True)
class Job:
    """The arguments of one run."""

    action: str
    """`convert`, or the suffix of a `measure_` function in `benchmarks.actions`."""
    workload_name: str
    scale: float
    path: str
    """The tool's copy, on disk or S3. A conversion writes there."""
    shards: list[str] = field(default_factory=list)
    """The raw files."""
    feature: str | None = None
    """packed, decode, tokenise or torch."""
    options: dict[str, Any] = field(default_factory=dict)
    """The tool's settings for this run, such as its worker count."""
    scratch: str = ""
    """An empty directory, for caches."""
    endpoint: str | None = None

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.workload_name]

    @property
    def workers(self) -> int:
        return self.options.get("workers", 0)
