"""Pad batches or split bins, so that all consumers take equal steps and no row is counted twice."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import override

import numpy as np

from shardmill.loaders.plan.arrays import Indices
from shardmill.loaders.plan.steps import Steps
from shardmill.offsets import compute_prefix_sums, find_interval

_MAX_SPLIT_STEPS = 16
_LOOKUP_DIVISORS = (8, 2, 1)
"""An eighth of a step's bins usually has enough rows for all consumers."""


@dataclass(frozen=True)
class PaddedSteps(Steps):
    """Steps in which every batch is full. The last batch is padded with copies of an element."""

    equal_steps: bool = False

    @override
    def count_steps(self, consumer: int) -> int:
        return len(self)

    @override
    def get_positions(self, consumer: int, steps: range) -> tuple[Indices, list[int]]:
        positions, batch_sizes = super().get_positions(consumer, steps)
        padding_position = positions[-1] if batch_sizes[-1] else self.element_count - 1
        padding = np.full(self.batch_size - batch_sizes[-1], padding_position)
        return np.append(positions, padding), [self.batch_size] * len(batch_sizes)

    @override
    def get_valid_count(self, consumer: int, step: int) -> int:
        if step != len(self) - 1:
            return self.batch_size
        _, [batch_size] = super().get_positions(consumer, range(step, step + 1))
        return batch_size


@dataclass(frozen=True)
class SplitSteps(Steps):
    """Steps in which each batch is one bin. If too few bins remain, consumers split a bin's rows.

    A bin's size may cost a request, so each is looked up only when it is needed: a few to plan the steps, and
    the others when a split step is read.
    """

    count_bin_rows: Callable[[Indices], Indices] = field(kw_only=True, compare=False, repr=False)
    """Returns the row count of the bin at each position. It is picklable."""
    _sizes_by_position: dict[int, int] = field(default_factory=dict, init=False, compare=False, repr=False)

    @cached_property
    def _split_steps(self) -> dict[int, range]:
        """The positions of each step that has fewer bins than consumers.

        A step with too few rows takes bins from the previous step. Empty if that cannot avoid repeats.
        """
        if not super().repeated_count:
            return {}
        split_steps = {}
        stop = self.element_count
        for step in reversed(range(len(self))[-_MAX_SPLIT_STEPS:]):
            regular_start = self.start + step * self.consumer_count
            candidates = range(max(self.start, stop - self.consumer_count), stop)
            bin_count = max(stop - regular_start, self._count_required_bins(candidates))
            if bin_count > len(candidates):
                break
            split_steps[step] = candidates[-bin_count:]
            stop -= bin_count
            if stop == regular_start:
                return split_steps
        return {}

    def _count_required_bins(self, positions: range) -> int:
        """Return how many of the last `positions` have a row for each consumer, or else one more than all."""
        for divisor in _LOOKUP_DIVISORS:
            row_counts = self._get_bin_sizes(positions[-max(1, len(positions) // divisor) :])
            if row_counts.sum() >= self.consumer_count:
                break
        return int(row_counts[::-1].cumsum().searchsorted(self.consumer_count)) + 1

    def _get_bin_sizes(self, positions: range) -> Indices:
        sizes = self._sizes_by_position
        missing_positions = [position for position in positions if position not in sizes]
        if missing_positions:
            missing_sizes = self.count_bin_rows(np.array(missing_positions))
            sizes.update(zip(missing_positions, missing_sizes.tolist(), strict=True))
        return np.array([sizes[position] for position in positions], np.int64)

    @property
    @override
    def repeated_count(self) -> int:
        return 0 if self._split_steps else super().repeated_count

    @override
    def get_span(self, step: int) -> tuple[int, int]:
        if not self._split_steps:
            return super().get_span(step)
        if step in self._split_steps:
            positions = self._split_steps[step]
            return positions.start, positions.stop
        start = self.start + step * self.consumer_count
        return start, start + self.consumer_count

    @override
    def get_positions(self, consumer: int, steps: range) -> tuple[Indices, list[int]]:
        first_split_step = min(self._split_steps, default=len(self))
        regular_steps = steps[: max(0, first_split_step - steps.start)]
        split_positions = [self._assign_bin(consumer, step)[0] for step in steps[len(regular_steps) :]]
        regular_positions, _ = super().get_positions(consumer, regular_steps)
        return np.append(regular_positions, np.array(split_positions, np.int64)), [1] * len(steps)

    @override
    def get_row_slice(self, consumer: int, step: int) -> slice:
        if step not in self._split_steps:
            return slice(None)
        return self._assign_bin(consumer, step)[1]

    def _assign_bin(self, consumer: int, step: int) -> tuple[int, slice]:
        """Return the position of a consumer's bin in a split step, and its slice of the bin's rows.

        Each surplus consumer is assigned to the bin that has the most rows per consumer.
        """
        positions = self._split_steps[step]
        row_counts = self._get_bin_sizes(positions)
        consumer_counts = [1] * len(row_counts)
        heap = sorted((-float(row_count), bin_index) for bin_index, row_count in enumerate(row_counts))
        for _ in range(self.consumer_count - len(row_counts)):
            _, bin_index = heap[0]
            consumer_counts[bin_index] += 1
            heapq.heapreplace(heap, (-row_counts[bin_index] / consumer_counts[bin_index], bin_index))
        first_consumers = compute_prefix_sums(consumer_counts)
        bin_index = find_interval(first_consumers, consumer)
        rows = slice(consumer - first_consumers[bin_index], None, consumer_counts[bin_index])
        return positions[bin_index], rows
