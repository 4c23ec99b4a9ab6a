"""Verify that a tool did the complete job: every row once, in the agreed batch types."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.job import IMAGE_SIDE, SEQ_LEN, Job

_BATCH_TYPES = {
    "int64": "torch.int64()",
    "str": "list[str]",
    "bytes": "list[bytes]",
    "vector": "torch.int32(2048,)",
    "ragged": "list[",
}
"""For each column type, a prefix of its description in a batch."""
_DECODED_TYPES = {"jpg": f"torch.uint8{(3, IMAGE_SIDE, IMAGE_SIDE)}", "flac": "torch.float32"}


class WrongResultError(Exception):
    """A tool's output is wrong, so its time is not reported."""


def check_ids(job: Job, ids: np.ndarray) -> None:
    """Raise `WrongResultError` unless `ids` is a permutation of the workload's ids."""
    row_count = job.workload.count_rows(job.scale)
    if not np.array_equal(np.sort(ids), np.arange(row_count)):
        raise WrongResultError(f"Expected each of {row_count} rows once, got {len(ids)} other ids.")


def check_packed(sequence_count: int, token_count: int) -> None:
    """Raise `WrongResultError` if tokens are missing. A packer may drop 2%, or pad one sequence."""
    expected_count = token_count // SEQ_LEN
    if not 0.98 * expected_count <= sequence_count <= expected_count + 1:
        raise WrongResultError(f"Expected about {expected_count} sequences, got {sequence_count}.")


def check_batch_types(job: Job, batch: Mapping[str, Any]) -> None:
    """Raise `WrongResultError` if a column of `batch` has another dtype, shape or container than agreed."""
    for name, expected in _get_expected_types(job).items():
        actual = _describe_type(batch[name])
        if not actual.startswith(expected):
            raise WrongResultError(f"{name} arrives as {actual}, not {expected}")


def _get_expected_types(job: Job) -> dict[str, str]:
    if job.feature == "packed":
        return {"tokens": f"torch.int64({SEQ_LEN},)"}
    overrides = _DECODED_TYPES if job.feature == "decode" else {}
    return {
        name: overrides.get(name, _BATCH_TYPES[column_type])
        for name, column_type in job.workload.columns.items()
    }


def _describe_type(column: Any) -> str:
    if isinstance(column, list):
        return f"list[{type(column[0]).__name__}]"
    return f"{column.dtype}{tuple(column.shape[1:])}"


def measure_shuffle_quality(job: Job, batches: Sequence[np.ndarray]) -> float:
    """Return the number of distinct classes in a batch, relative to that under a full shuffle."""
    ids = np.concatenate(batches)
    batch_offsets = np.cumsum([len(batch) for batch in batches])[:-1]

    def count_distinct_classes(ordered_ids: np.ndarray) -> int:
        classes = job.workload.get_classes(ordered_ids, job.scale)
        return sum(len(np.unique(batch)) for batch in np.split(classes, batch_offsets))

    return count_distinct_classes(ids) / count_distinct_classes(np.random.default_rng(0).permutation(ids))
