"""Which dataset of a mixture each element of a lane comes from.

A pattern gives each dataset an exact number of the lane's elements, and spreads them evenly. It also tells
how many elements of a dataset precede any index, without replaying the lane.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np

from shardmill.loaders.plan.arrays import Indices, group_by_value, scale_exact
from shardmill.offsets import compute_prefix_sums

_STRIDE_CANDIDATE_COUNT = 500
_MAX_WINDOW = 1 << 12
"""Strides are rated for runs of up to this many elements."""
_MAX_GAP = 256
"""Enumerating this many unused elements costs about as much as counting from a formula again."""


class LanePattern(Protocol):
    """Assigns each element of one lane to a dataset."""

    def assign(self, indices: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """Yield a dataset, which of `indices` are its elements, and how many of its elements precede each.

        Args:
            indices: Offsets from the lane's start.
        """

    def count_before(self, index: int) -> list[int]:
        """Return how many elements of each dataset precede `index`.

        Args:
            index: An offset from the lane's start, up to its length.
        """


@dataclass(frozen=True)
class NestedPattern:
    """Each dataset takes evenly spaced elements among those that the earlier datasets have left.

    It is the most even pattern for one lane. Several lanes would all take from one dataset at a time.
    """

    counts: Sequence[int]

    def assign(self, indices: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """Yield the datasets of `indices`, as `LanePattern.assign` describes.

        Args:
            indices: Offsets from the lane's start.
        """
        selection = np.arange(len(indices))
        for dataset_index, (count, remaining_count) in enumerate(self._iter_shares()):
            preceding = scale_exact(indices, count, remaining_count)
            is_taken = scale_exact(indices + 1, count, remaining_count) > preceding
            if is_taken.any():
                yield dataset_index, selection[is_taken], preceding[is_taken]
            selection, indices = selection[~is_taken], (indices - preceding)[~is_taken]

    def count_before(self, index: int) -> list[int]:
        """Return how many elements of each dataset precede `index`.

        Args:
            index: An offset from the lane's start, up to its length.
        """
        preceding_counts = []
        for count, remaining_count in self._iter_shares():
            preceding_counts.append(index * count // remaining_count)
            index -= preceding_counts[-1]
        return preceding_counts

    def _iter_shares(self) -> Iterator[tuple[int, int]]:
        remaining_count = sum(self.counts)
        for count in self.counts:
            yield count, max(1, remaining_count)
            remaining_count -= count


class RotationPattern:
    """Systematic sampling, which holds the proportions both along each lane and across the lanes.

    The datasets occupy consecutive arcs of a circle that has a point for each element of the lane. Element
    `i` is the point `phase + i * stride`. The phases of lanes of one length are equally spaced, so one index
    of all those lanes samples each arc in proportion to its length.

    Args:
        counts: The lane's elements from each dataset.
        lane_index: The lane's index among those of its length.
        lane_count: How many lanes have that length.
    """

    def __init__(self, counts: Sequence[int], lane_index: int, lane_count: int) -> None:
        self._arc_starts = compute_prefix_sums(counts)
        self._length = max(1, sum(counts))
        # Adjacent lanes round their counts alike, so they get distant phases.
        phase_index = lane_index * _choose_stride(lane_count, 1) % lane_count
        self._phase = phase_index * self._length // lane_count
        self._stride = _choose_stride(self._length, lane_count)

    def assign(self, indices: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """Yield the datasets of `indices`, as `LanePattern.assign` describes.

        Args:
            indices: Offsets from the lane's start.
        """
        dataset_indices = self._find_arcs(indices)
        preceding = np.empty_like(indices)
        order = indices.argsort(kind="stable")
        for run in np.split(order, np.flatnonzero(np.diff(indices[order]) > _MAX_GAP) + 1):
            start, stop = int(indices[run[0]]), int(indices[run[-1]]) + 1
            run_preceding = np.empty(stop - start, np.int64)
            for arc, offsets in group_by_value(self._find_arcs(np.arange(start, stop))):
                run_preceding[offsets] = self._count_in_arc(arc, start) + np.arange(len(offsets))
            preceding[run] = run_preceding[indices[run] - start]
        for dataset_index, selection in group_by_value(dataset_indices):
            yield dataset_index, selection, preceding[selection]

    def count_before(self, index: int) -> list[int]:
        """Return how many elements of each dataset precede `index`.

        Args:
            index: An offset from the lane's start, up to its length.
        """
        return [self._count_in_arc(arc, index) for arc in range(len(self._arc_starts) - 1)]

    def _find_arcs(self, indices: Indices) -> Indices:
        # Both products may wrap around, but their difference is less than the length.
        points = indices * self._stride - scale_exact(indices, self._stride, self._length) * self._length
        return self._arc_starts.searchsorted((points + self._phase) % self._length, side="right") - 1

    def _count_in_arc(self, arc: int, index: int) -> int:
        start, stop = self._arc_starts[arc : arc + 2].tolist()
        offset = self._phase + self._length
        passed_start = _sum_floors(index, self._stride, offset - start, self._length)
        return passed_start - _sum_floors(index, self._stride, offset - stop, self._length)


def _sum_floors(count: int, slope: int, offset: int, divisor: int) -> int:
    """Return the sum of `(slope * i + offset) // divisor` for `i` below `count`, by Euclid's algorithm."""
    total = 0
    while count:
        total += slope // divisor * count * (count - 1) // 2 + offset // divisor * count
        slope, offset = slope % divisor, offset % divisor
        count, offset = divmod(slope * count + offset, divisor)
        slope, divisor = divisor, slope
    return total


@lru_cache(64)
def _choose_stride(length: int, lane_count: int) -> int:
    """Return a stride that visits every point once, and spreads any run of steps evenly.

    All the lanes' points together repeat every `length / lane_count`, so `stride * lane_count` must be even
    too. Saved states depend on the result, so it uses only integer arithmetic.
    """
    golden_stride = (math.isqrt(5 * length**2) - length) // 2
    candidates = {
        next(
            stride
            for stride in range(multiple * golden_stride % length, length)
            if math.gcd(stride, length) == 1
        )
        for multiple in range(_STRIDE_CANDIDATE_COUNT)
    }
    return min(
        sorted(candidates),
        key=lambda stride: _rate_unevenness(stride, length) + _rate_unevenness(stride * lane_count, length),
    )


def _rate_unevenness(stride: int, length: int) -> int:
    """Sum the squared terms of the continued fraction of `stride / length`, which bound its discrepancy."""
    numerator, denominator = stride % length, length
    rating, period, previous_period = 0, 1, 0
    while numerator and period < _MAX_WINDOW:
        term, remainder = divmod(denominator, numerator)
        rating += term**2
        numerator, denominator = remainder, numerator
        period, previous_period = term * period + previous_period, period
    # A fraction that ends early returns to the same points too soon.
    return rating + (min(denominator, _MAX_WINDOW // period) if not numerator else 0) ** 2
