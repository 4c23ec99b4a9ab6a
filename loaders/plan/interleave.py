"""Interleave the streams of several datasets evenly.

Each dataset is an infinite stream of source epochs, each in a new order. An epoch of the mixture takes the
next `element_counts[i]` elements of dataset `i`. A count of three times a dataset's size yields each element
three times, and an undersampled dataset continues where the previous epoch stopped. For a single dataset, an
epoch is a source epoch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.loaders.plan.arrays import Indices, group_by_value
from shardmill.loaders.plan.cursor import Cursor, SourceEpoch
from shardmill.loaders.plan.lane_patterns import LanePattern, NestedPattern, RotationPattern


@dataclass(frozen=True)
class SourcePositions:
    """Those of the requested positions that fall in one source epoch of one dataset."""

    dataset_index: int
    source_epoch: SourceEpoch
    slots: Indices
    """Which of the requested positions these are."""
    positions: Indices
    """Their positions in the source epoch."""


@dataclass(frozen=True)
class Interleave:
    """Maps the positions of one epoch's global stream to positions in its datasets."""

    dataset_sizes: Sequence[int]
    """The number of elements in one source epoch of each dataset."""
    element_counts: Sequence[int]
    """The number of elements that each dataset contributes to an epoch."""
    lane_count: int
    buffer_size: int
    cursors: Sequence[Cursor]
    elapsed_epochs: int
    """The number of epochs between `cursors` and this epoch."""
    is_legacy: bool
    """Whether to keep the order of state formats 1 and 2, in which all lanes have the same pattern."""

    def get_buffer_size(self, dataset_index: int) -> int:
        """Return a dataset's part of the shuffle buffer, which is proportional to its part of each batch.

        Args:
            dataset_index: The dataset's index in its mixture.
        """
        return self.buffer_size * self.element_counts[dataset_index] // sum(self.element_counts)

    def map_positions(self, positions: Indices) -> Iterator[SourcePositions]:
        """Map positions in the global stream to positions in source epochs.

        Args:
            positions: Offsets in the epoch's global stream.

        Yields:
            Groups that each lie in one source epoch, and together cover `positions`.
        """
        lane_count, cursor = self.lane_count, self.cursors[0]
        is_identity = len(self.cursors) == 1 and self.dataset_sizes[0] == self.element_counts[0]
        if is_identity and not cursor.partial_epochs:
            epoch = SourceEpoch(cursor.next_epoch + self.elapsed_epochs, lane_count, self.buffer_size)
            yield SourcePositions(0, epoch, np.arange(len(positions)), positions)
            return
        for lane, slots in group_by_value(positions % lane_count):
            first_positions, pattern = self._create_pattern(lane)
            for dataset_index, selection, preceding in pattern.assign(positions[slots] // lane_count):
                stream_positions = first_positions[dataset_index] + preceding * lane_count
                yield from self._split_by_epoch(dataset_index, slots[selection], stream_positions)

    def get_cursors_at(self, position: int) -> list[Cursor]:
        """Return each dataset's cursor after the first `position` elements of the epoch have been read.

        Args:
            position: An offset in the epoch's global stream.
        """
        lane_count = self.lane_count
        next_positions = [[0] * lane_count for _ in self.element_counts]
        for lane in range(lane_count):
            first_positions, pattern = self._create_pattern(lane)
            read_counts = pattern.count_before(len(range(lane, position, lane_count)))
            for positions, first, read_count in zip(
                next_positions, first_positions, read_counts, strict=True
            ):
                positions[first % lane_count] = first + read_count * lane_count
        cursors = list(self.cursors)
        for index, cursor in enumerate(self.cursors):
            if self.element_counts[index]:
                buffer_size = self.get_buffer_size(index)
                cursors[index] = cursor.advance(next_positions[index], self.dataset_sizes[index], buffer_size)
        return cursors

    def _split_by_epoch(
        self, dataset_index: int, slots: Indices, stream_positions: Indices
    ) -> Iterator[SourcePositions]:
        size, buffer_size = self.dataset_sizes[dataset_index], self.get_buffer_size(dataset_index)
        groups = self.cursors[dataset_index].group_by_epoch(
            stream_positions, size, self.lane_count, buffer_size
        )
        for epoch, indices, epoch_start in groups:
            yield SourcePositions(
                dataset_index, epoch, slots[indices], stream_positions[indices] - epoch_start
            )

    def _create_pattern(self, lane: int) -> tuple[list[int], LanePattern]:
        """Return where the lane starts in each dataset's infinite stream, and the lane's pattern."""
        first_positions, lane_counts, assigned_count = [], [], 0
        for count in self.element_counts:
            # Round-robin assignment continues across datasets, so the lanes' totals differ by at most one.
            offset = (lane - assigned_count) % self.lane_count
            first_positions.append(self.elapsed_epochs * count + offset)
            lane_counts.append(len(range(offset, count, self.lane_count)))
            assigned_count += count
        if self.lane_count == 1 or len(lane_counts) == 1 or self.is_legacy:
            return first_positions, NestedPattern(lane_counts)
        long_lane_count = assigned_count % self.lane_count
        if lane < long_lane_count:
            return first_positions, RotationPattern(lane_counts, lane, long_lane_count)
        short_lane_count = self.lane_count - long_lane_count
        return first_positions, RotationPattern(lane_counts, lane - long_lane_count, short_lane_count)
