"""A dataset's progress in a mixture, in a form that can be resumed with any lane count and weights.

The order of a source epoch depends on its lane count and buffer size, so a partly read epoch keeps those. Its
unread elements are a few ranges of its lanes. These ranges are concatenated, and partitioned among the new
lanes like a complete epoch, so each new lane reads one original lane at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from shardmill.loaders.plan.arrays import Indices, group_by_value
from shardmill.loaders.plan.lane import find_overlapping_intervals
from shardmill.loaders.plan.lane_assignment import get_partition_start
from shardmill.offsets import compute_prefix_sums

LaneRange = tuple[int, int, int]
"""A lane index, and the start and stop of a range of elements in that lane."""


class RemappedIndices(NamedTuple):
    """Those of a new lane's indices that fall in one unread range."""

    range_index: int
    original_lane: int
    slots: Indices
    """Which of the requested indices these are."""
    lane_indices: Indices
    """Their indices in the original lane."""


class SourceEpoch(msgspec.Struct, frozen=True):
    """One iteration over all elements of one dataset. The field names in saved states are fixed."""

    index: int = msgspec.field(name="number")
    lane_count: int = msgspec.field(name="lanes")
    buffer_size: int = msgspec.field(name="window")
    unread_ranges: list[LaneRange] | None = msgspec.field(default=None, name="left")
    """None if the entire epoch is unread."""

    def remap_indices(self, lane: int, lane_count: int, lane_indices: Indices) -> Iterator[RemappedIndices]:
        """Map indices in `lane`, one of `lane_count` new lanes, to indices in the original lanes.

        Args:
            lane: The new lane's index.
            lane_count: The lanes among which the unread elements are partitioned.
            lane_indices: Offsets from the start of the new lane.

        Yields:
            One group for each unread range that the indices fall in.
        """
        if self.unread_ranges is None:
            yield RemappedIndices(0, lane, np.arange(len(lane_indices)), lane_indices)
            return
        range_starts = _compute_range_starts(self.unread_ranges)
        offsets = get_partition_start(int(range_starts[-1]), lane_count, lane) + lane_indices
        for range_index, slots in group_by_value(range_starts.searchsorted(offsets, side="right") - 1):
            original_lane, start, _ = self.unread_ranges[range_index]
            original_indices = offsets[slots] - range_starts[range_index] + start
            yield RemappedIndices(range_index, original_lane, slots, original_indices)

    def drop_consumed(self, yielded_counts: list[int], element_count: int) -> SourceEpoch:
        """Return the unread ranges after new lane `i` has yielded `yielded_counts[i]` elements.

        Args:
            yielded_counts: One for each new lane.
            element_count: The elements in a complete source epoch.
        """
        lane_count = len(yielded_counts)
        ranges = self.unread_ranges or [
            (lane, 0, len(range(lane, element_count, lane_count))) for lane in range(lane_count)
        ]
        range_starts = _compute_range_starts(ranges)
        total = int(range_starts[-1])
        unread_ranges = []
        for lane, yielded_count in enumerate(yielded_counts):
            unread_start = get_partition_start(total, lane_count, lane) + yielded_count
            unread_stop = get_partition_start(total, lane_count, lane + 1)
            if unread_start >= unread_stop:
                continue
            for range_index in find_overlapping_intervals(range_starts, unread_start, unread_stop):
                original_lane, start, stop = ranges[range_index]
                shift = start - int(range_starts[range_index])
                unread_ranges.append(
                    (original_lane, max(start, unread_start + shift), min(stop, unread_stop + shift))
                )
        return msgspec.structs.replace(self, unread_ranges=unread_ranges)


class Cursor(msgspec.Struct, frozen=True):
    """The start of a dataset's infinite stream: the rest of `partial_epochs`, then complete epochs."""

    key: int
    """Distinguishes this dataset's shuffle seeds from those of the mixture's other datasets."""
    partial_epochs: list[SourceEpoch] = msgspec.field(default_factory=list, name="begun")
    next_epoch: int = msgspec.field(default=0, name="fresh")
    """The index of the first source epoch that has not started."""

    def group_by_epoch(
        self, stream_positions: Indices, element_count: int, lane_count: int, buffer_size: int
    ) -> Iterator[tuple[SourceEpoch, Indices, int]]:
        """Group positions in the infinite stream by source epoch.

        Args:
            stream_positions: Offsets from this cursor.
            element_count: The elements in a complete source epoch.
            lane_count: That of the source epochs that have not started.
            buffer_size: Likewise, in bytes.

        Yields:
            A source epoch, the indices of the `stream_positions` in it, and the position of its start.
        """
        unread_counts = [
            _compute_range_starts(epoch.unread_ranges or [])[-1] for epoch in self.partial_epochs
        ]
        epoch_starts = compute_prefix_sums(unread_counts)
        complete_epochs = np.maximum(stream_positions - epoch_starts[-1], 0) // element_count
        ordinals = epoch_starts.searchsorted(stream_positions, side="right") - 1 + complete_epochs
        for ordinal, slots in group_by_value(ordinals):
            epoch_offset = ordinal - len(self.partial_epochs)
            if epoch_offset < 0:
                yield self.partial_epochs[ordinal], slots, int(epoch_starts[ordinal])
            else:
                epoch = SourceEpoch(self.next_epoch + epoch_offset, lane_count, buffer_size)
                yield epoch, slots, int(epoch_starts[-1]) + epoch_offset * element_count

    def advance(self, next_positions: list[int], element_count: int, buffer_size: int) -> Cursor:
        """Return the cursor after part of the stream has been read.

        Args:
            next_positions: For each residue modulo the lane count, the first unread stream position.
            element_count: The number of elements in a complete source epoch.
            buffer_size: The buffer size of the source epochs that have started since this cursor.
        """
        lane_count = len(next_positions)
        positions = np.arange(min(next_positions), max(next_positions) + 1)
        partial_epochs = []
        first_unreached = 0
        for epoch, _, start in self.group_by_epoch(positions, element_count, lane_count, buffer_size):
            first_unreached = epoch.index
            if start > max(next_positions) - lane_count:
                break
            yielded_counts = [
                len(range(start + lane, next_positions[(start + lane) % lane_count], lane_count))
                for lane in range(lane_count)
            ]
            partial_epochs.append(epoch.drop_consumed(yielded_counts, element_count))
            first_unreached += 1
        partial_epochs += [epoch for epoch in self.partial_epochs if epoch.index >= first_unreached]
        unfinished_epochs = [epoch for epoch in partial_epochs if epoch.unread_ranges]
        return Cursor(self.key, unfinished_epochs, max(self.next_epoch, first_unreached))


def _compute_range_starts(ranges: list[LaneRange]) -> Indices:
    return compute_prefix_sums([stop - start for _, start, stop in ranges])
