"""The plan of one epoch."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardmill.loaders.plan.buffer_limits import BufferDemand, BufferLimits, choose_buffer_limits
from shardmill.loaders.plan.cursor import SourceEpoch
from shardmill.loaders.plan.hashing import derive_seed
from shardmill.loaders.plan.interleave import Interleave
from shardmill.loaders.plan.lane_assignment import ShuffleOrder
from shardmill.loaders.scan.dataset_scan import DatasetScan


def derive_epoch_seed(seed: int, cursor_key: int, source_epoch: int) -> int:
    """Return the seed of one source epoch of the dataset whose cursor has `cursor_key`.

    Args:
        seed: The dataset's `seed` option.
        cursor_key: Distinguishes the datasets of a mixture.
        source_epoch: The source epoch's index.
    """
    return derive_seed(seed, cursor_key, source_epoch)


@dataclass(frozen=True)
class EpochPlan:
    """Everything that an epoch's order depends on. It is picklable, and holds no threads or open files."""

    scans: Sequence[DatasetScan]
    interleave: Interleave
    shuffle: bool
    seed: int

    def get_shuffle_order(self, dataset_index: int, source_epoch: SourceEpoch) -> ShuffleOrder:
        """Return the shuffle parameters of one source epoch of one dataset.

        Args:
            dataset_index: The dataset's index in its mixture.
            source_epoch: Provides the index, the lane count and the buffer size.
        """
        seed = derive_epoch_seed(self.seed, self.interleave.cursors[dataset_index].key, source_epoch.index)
        return ShuffleOrder(self.shuffle, seed, source_epoch.lane_count, source_epoch.buffer_size)

    @property
    def active_indices(self) -> list[int]:
        """The indices of the datasets that contribute elements to the epoch."""
        return [index for index, count in enumerate(self.interleave.element_counts) if count]

    def choose_buffer_limits(self) -> BufferLimits:
        """Return what each lane must forgo to stay within the memory bound. It never affects the order."""
        if len(self.scans) == 1:
            return BufferLimits()
        demands = {}
        for index in self.active_indices:
            scan = self.scans[index]
            data_nbytes = scan.source.nbytes
            demands[index] = BufferDemand(
                buffer_size=self.interleave.get_buffer_size(index),
                data_nbytes=data_nbytes,
                block_nbytes=data_nbytes / len(scan.source.block_nbytes),
                has_bins=scan.policy.has_bins,
                spans_blocks=scan.index.items_per_element > 1,
            )
        return choose_buffer_limits(demands, self.shuffle)

    def estimate_lane_nbytes(self) -> float:
        """Return the total size of one lane's shuffle buffers. Each is limited by the size of its data."""
        if not self.shuffle:
            return 0
        interleave = self.interleave
        buffer_sizes = []
        for index in self.active_indices:
            scan = self.scans[index]
            resumed_sizes = [epoch.buffer_size for epoch in interleave.cursors[index].partial_epochs]
            buffer_size = max([interleave.get_buffer_size(index), *resumed_sizes])
            data_nbytes = scan.source.nbytes / interleave.lane_count
            buffer_sizes.append(min(buffer_size, data_nbytes))
        return sum(buffer_sizes)
