"""`prepare`: choose where the counting scans run, and store their results."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from shardmill.loaders.batching.binning import PoolIndex
from shardmill.loaders.execution.count_workers import DaskRunner, ProcessRunner
from shardmill.loaders.scan.dataset_scan import DatasetScan
from shardmill.loaders.sources.count_runner import CountRunner
from shardmill.processes.cgroups import count_usable_cores
from shardmill.sizes import MiB

_BYTES_PER_WORKER = 128 * MiB
"""Less is scanned in about the time that a process takes to start."""


def prepare_scans(scans: Sequence[DatasetScan], scheduler: Any, worker_count: int | None) -> None:
    """Store the counts of each scan's selection, and its pools if it has any.

    Args:
        scans: This job's datasets.
        scheduler: The address of a Dask scheduler, a `distributed.Client`, or None for local processes.
        worker_count: The number of local processes. By default, it follows the cores and the dataset's size.

    Raises:
        UsageError: If a length is invalid, or the counts have no writable location.
    """
    if scheduler is not None:
        with closing(DaskRunner(scheduler)) as runner:
            for scan in scans:
                _prepare_scan(scan, runner)
        return
    for scan in scans:
        useful_count = 1 + scan.source.nbytes // _BYTES_PER_WORKER
        _prepare_scan(scan, ProcessRunner(worker_count or min(useful_count, count_usable_cores())))


def _prepare_scan(scan: DatasetScan, runner: CountRunner) -> None:
    scan.selection_reader.prepare(runner)
    if isinstance(scan.index, PoolIndex):
        scan.index.table.prepare(runner)
