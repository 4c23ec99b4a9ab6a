"""Keep a mixture of many datasets within the memory bound.

A dataset holds a few blocks however small its part of the shuffle buffer is: the open one, the one that has
just closed, and the next. If that is too much in total, read-ahead is disabled. If it still is, the datasets
with the smallest parts hold only a slice of their open block, and read the block again for each slice.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from shardmill.format.block import BLOCK_BYTES
from shardmill.sizes import MiB

BUFFER_OVERHEAD_FACTOR = 1.3
"""The memory that a shuffle buffer takes, with its read-ahead, for each of its bytes."""
READ_AHEAD_DIVISOR = 6
"""A lane reads ahead by its buffer size divided by this, and by at least one fragment."""

_RESERVE_BYTES = 96 * MiB
"""The part of a rank's fixed overhead that blocks may take."""
_MAX_SLICED_BLOCK_BYTES = 2 * BLOCK_BYTES
"""A larger block is a Parquet row group or a single row, which slices would read too often or not divide."""


@dataclass(frozen=True)
class BufferDemand:
    """The sizes that determine the memory of one dataset in a lane."""

    buffer_size: int
    """The dataset's part of the shuffle buffer."""
    data_nbytes: int
    block_nbytes: float
    """The mean size of a block."""
    has_bins: bool
    """Whether its fragments are pools, which cannot be sliced."""
    spans_blocks: bool
    """Whether a fragment also holds the next block, in which its last element ends."""

    @property
    def is_sliceable(self) -> bool:
        """Whether one ordinary block is open at a time."""
        is_narrow = self.buffer_size < 2 * self.block_nbytes
        return is_narrow and self.block_nbytes <= _MAX_SLICED_BLOCK_BYTES and not self.has_bins

    def estimate_nbytes(self, shuffle: bool, reads_ahead: bool) -> float:
        """Return the dataset's peak memory, which it takes when a block closes.

        Args:
            shuffle: Whether the buffer is filled. Otherwise one block is open.
            reads_ahead: Whether blocks are loaded before they open.
        """
        # A few large row groups exceed any bound, and need their read-ahead the most.
        block_nbytes = min(self.block_nbytes, _MAX_SLICED_BLOCK_BYTES)
        open_nbytes = max(self.buffer_size, block_nbytes) if shuffle else block_nbytes
        nbytes = open_nbytes + block_nbytes
        if self.spans_blocks:
            nbytes += block_nbytes
        if reads_ahead:
            nbytes += max(self.buffer_size / READ_AHEAD_DIVISOR, block_nbytes)
        return min(nbytes, self.data_nbytes + block_nbytes)  # That block is of the next source epoch.


@dataclass(frozen=True)
class BufferLimits:
    """The restrictions on a lane's buffers. By default, there are none."""

    reads_ahead: bool = True
    sliced_datasets: frozenset[int] = frozenset()
    """The indices of the datasets that hold slices in place of blocks."""
    slice_nbytes: float = 0


def choose_buffer_limits(demands: Mapping[int, BufferDemand], shuffle: bool) -> BufferLimits:
    """Return the weakest restrictions under which a lane stays within the memory bound.

    Args:
        demands: By dataset index.
        shuffle: Whether the epoch is shuffled.
    """
    buffer_size = sum(demand.buffer_size for demand in demands.values())
    max_nbytes = BUFFER_OVERHEAD_FACTOR * buffer_size + _RESERVE_BYTES
    for reads_ahead in (True, False):
        if sum(demand.estimate_nbytes(shuffle, reads_ahead) for demand in demands.values()) <= max_nbytes:
            return BufferLimits(reads_ahead)
    sliced_datasets = frozenset(index for index, demand in demands.items() if demand.is_sliceable)
    if not sliced_datasets:
        return BufferLimits(reads_ahead=False)
    unsliced_nbytes = sum(
        demand.estimate_nbytes(shuffle, reads_ahead=False)
        for index, demand in demands.items()
        if index not in sliced_datasets
    )
    # A superbatch may hold the end of one slice and the start of the next, for all datasets at once.
    slice_nbytes = max(max_nbytes - unsliced_nbytes, _RESERVE_BYTES / 2) / (2 * len(sliced_datasets))
    return BufferLimits(False, sliced_datasets, slice_nbytes)
