"""Partition the global stream into steps, and each step into one batch for each consumer.

A consumer is a rank, or a worker of a plain `DataLoader`. Position `p` of the stream is in lane
`p % lane_count`. A step's elements are grouped by lane before they are partitioned, so each consumer reads
few lanes: exactly one if `lane_count == consumer_count`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.loaders.plan.arrays import Indices, group_by_value
from shardmill.loaders.plan.lane_assignment import get_partition_start
from shardmill.offsets import compute_prefix_sums


@dataclass(frozen=True)
class Steps:
    """The steps that cover the global stream from position `start` to `element_count`."""

    element_count: int
    consumer_count: int
    batch_size: int
    lane_count: int
    start: int = 0
    drop_last: bool = False
    equal_steps: bool = True
    """Whether every consumer must receive at least one element in the last step."""

    def __len__(self) -> int:
        return self._last_step + 1

    def count_steps(self, consumer: int) -> int:
        """Return a consumer's number of steps. Without `equal_steps`, the last step may not reach it.

        Args:
            consumer: An index below `consumer_count`.
        """
        step_count = len(self)
        if self.equal_steps or not step_count:
            return step_count
        start, stop = self.get_span(self._last_step)
        return step_count - (consumer >= stop - start)

    @cached_property
    def _last_step(self) -> int:
        remaining_count = self.element_count - self.start
        if self.drop_last:
            return remaining_count // self._step_size - 1
        return -(-remaining_count // self._step_size) - 1

    @cached_property
    def _step_size(self) -> int:
        return self.consumer_count * self.batch_size

    @property
    def repeated_count(self) -> int:
        """The number of elements that are repeated so that every consumer has one in every step."""
        if not self.equal_steps:
            return 0
        return max(0, len(self) * self.consumer_count - (self.element_count - self.start))

    def get_span(self, step: int) -> tuple[int, int]:
        """Return a step's start and stop. A last step with too few elements takes some from the previous.

        Args:
            step: Counted from the step that begins at `start`.
        """
        start = self.start + step * self._step_size
        stop = min(start + self._step_size, self.element_count)
        if step >= self._last_step - 1 and self.equal_steps and not self.drop_last:
            max_last_start = self.element_count - self.consumer_count
            if step == self._last_step:
                start = min(start, max_last_start)
            elif not self.repeated_count:
                stop = min(stop, max_last_start)
        return start, stop

    def get_position_after(self, step: int) -> int:
        """Return the position from which to resume after `step`.

        Args:
            step: Counted from the step that begins at `start`.
        """
        if step == self._last_step:
            return self.element_count
        return self.get_span(step)[1]

    def get_positions(self, consumer: int, steps: range) -> tuple[Indices, list[int]]:
        """Return a consumer's positions in `steps`, concatenated, and the size of each batch.

        Args:
            consumer: An index below `consumer_count`.
            steps: Consecutive step indices.
        """
        full_steps = steps[: max(0, self._last_step - 1 - steps.start)]
        step_starts = self.start + np.arange(full_steps.start, full_steps.stop) * self._step_size
        full_batches = np.empty((len(full_steps), self.batch_size), np.int64)
        if full_steps:
            for first_lane, indices in group_by_value(step_starts % self.lane_count):
                offsets = self._get_batch_offsets(consumer, first_lane, self._step_size)
                full_batches[indices] = step_starts[indices, None] + offsets
        last_batches = []
        for start, stop in map(self.get_span, steps[len(full_steps) :]):
            offsets = self._get_batch_offsets(consumer, start % self.lane_count, stop - start)
            last_batches.append((start + offsets) % self.element_count)
        batch_sizes = [self.batch_size] * len(full_steps) + list(map(len, last_batches))
        return np.concatenate([full_batches.ravel(), *last_batches]), batch_sizes

    def get_valid_count(self, consumer: int, step: int) -> int | None:
        """Return how many of a batch's elements are not padding, or None if batches are never padded.

        Args:
            consumer: An index below `consumer_count`.
            step: Counted from the step that begins at `start`.
        """
        return None

    def get_row_slice(self, consumer: int, step: int) -> slice:
        """Return the rows of its bin that a consumer takes, if a batch is one bin.

        Args:
            consumer: An index below `consumer_count`.
            step: Counted from the step that begins at `start`.
        """
        return slice(None)

    def _get_batch_offsets(self, consumer: int, first_lane: int, step_size: int) -> Indices:
        """Return a consumer's offsets into a step of `step_size` elements that starts in `first_lane`."""
        slots = np.arange(
            get_partition_start(step_size, self.consumer_count, consumer),
            get_partition_start(step_size, self.consumer_count, consumer + 1),
        )
        first_offsets = (np.arange(self.lane_count) - first_lane) % self.lane_count
        lane_starts = compute_prefix_sums(-((first_offsets - step_size) // self.lane_count))
        lanes = lane_starts.searchsorted(slots, side="right") - 1
        offsets: Indices = first_offsets[lanes] + (slots - lane_starts[lanes]) * self.lane_count
        return offsets
