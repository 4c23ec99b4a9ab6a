"""The immutable description of one consumer's pass, which any executor can run."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardmill.loaders.collate.builder import BatchBuilder
from shardmill.loaders.execution.schedules import Schedule
from shardmill.loaders.scan.dataset_scan import DatasetScan
from shardmill.loaders.scan.epoch_plan import EpochPlan
from shardmill.loaders.sources.counters import Counters
from shardmill.loaders.sources.read_context import ReadContext


@dataclass(frozen=True)
class PassPlan:
    """It holds none of the user's functions, apart from custom decoders."""

    epoch: EpochPlan
    schedules: Sequence[Schedule]
    """They are read one after another, each with a new shuffle buffer."""
    builder: BatchBuilder
    core_count: int
    """The cores that this consumer may keep busy. It affects only speed."""

    @property
    def element_count(self) -> int:
        """An upper bound on the elements that the pass reads."""
        return sum(schedule.step_count * schedule.step_size for schedule in self.schedules)


def open_context(
    scans: Sequence[DatasetScan], core_count: int, counters: Counters | None = None, min_thread_count: int = 1
) -> ReadContext:
    """Return the threads and the cache lease with which to read `scans`.

    Args:
        scans: This job's datasets, in the order of the mixture.
        core_count: The cores that this consumer may keep busy.
        counters: Receives the statistics. By default, a new instance.
        min_thread_count: A lower bound on the size of the read pool.
    """
    remote_sources = [scan.source for scan in scans if scan.source.is_remote]
    thread_count = max(min_thread_count, *(scan.source.get_read_thread_count(core_count) for scan in scans))
    return ReadContext(scans[0].cache_options, remote_sources, thread_count, counters, core_count)
