"""The order of elements in one lane.

A lane is a sequence of *fragments* whose elements are already permuted. It may cover only part of its first
and last fragment. `width` consecutive fragments are open at any time, and the lane interleaves them randomly.

    fragment 0  ==========                 Each fragment yields its elements at a constant rate while it is
    fragment 1  ===============            open. When one closes the next opens, so the download rate is
    fragment 2  ====================       steady and the shuffle buffer is full from the first element to
    fragment 3            ===============  the last.
    fragment 4                 ==========
    fragment 5                      =====

Time is measured in fragments, and advances in *rounds*. The number of elements that a fragment has yielded by
any time has a closed form, so any element is located without replaying earlier ones. A round permutes the
elements that the open fragments contribute to it. A range of the lane is therefore one slice of each open
fragment.
"""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from shardmill.loaders.plan.arrays import Indices
from shardmill.loaders.plan.hashing import derive_seed, generate_permutation, hash_integers
from shardmill.offsets import find_interval

_MAX_ROUND_ELEMENTS = 1 << 15
_MIN_ROUNDS_PER_BUFFER = 16


@dataclass(frozen=True)
class _Round:
    """The fragment and element index of each lane index from `start` to `stop`."""

    start: int
    fragments: Indices
    element_indices: Indices

    @property
    def stop(self) -> int:
        return self.start + len(self.fragments)


def find_overlapping_intervals(starts: Indices, start: int, stop: int) -> range:
    """Return the intervals of the prefix sums `starts` that overlap `range(start, stop)`.

    Args:
        starts: The start of each interval, followed by the end of the last.
        start: The inclusive lower bound.
        stop: The exclusive upper bound, greater than `start`.
    """
    return range(find_interval(starts, start), find_interval(starts, stop - 1) + 1)


class Lane:
    """The shuffled order of a contiguous range of elements. Lane indices are relative to `start`.

    Args:
        fragment_starts: Prefix sums of the element counts of consecutive fragments, which cover the lane.
        start: The lane's first element.
        stop: One past the lane's last element.
        width: The number of fragments that are open at a time.
        seed: Seeds the interleaving of the open fragments.
        first_fragment: The fragment that `fragment_starts` begins with.
    """

    def __init__(
        self, fragment_starts: Indices, start: int, stop: int, width: int, seed: int, first_fragment: int = 0
    ) -> None:
        intervals = find_overlapping_intervals(fragment_starts, start, stop)
        self.fragments = range(first_fragment + intervals.start, first_fragment + intervals.stop)
        self._fragment_starts = fragment_starts[intervals.start : intervals.stop + 1]
        """Those of the lane's own fragments."""
        self._start, self._stop = start, stop
        self._width = min(width, len(self.fragments))
        self.fits_in_buffer = self._width == len(self.fragments)
        self._seed = seed
        max_duration = _MAX_ROUND_ELEMENTS * len(self.fragments) // (stop - start)
        self._round_duration = max(1, min(max_duration, self._width // _MIN_ROUNDS_PER_BUFFER))
        self._round_indices = range(-(-len(self.fragments) // self._round_duration))
        self._round_index = -1
        self._round = _Round(0, np.empty(0, np.int64), np.empty(0, np.int64))

    def locate(self, lane_indices: Indices) -> tuple[Indices, Indices]:
        """Return the fragment of each lane index, and the element's index in that fragment.

        Args:
            lane_indices: Offsets from the lane's start. Ascending ones are located fastest.
        """
        if self._width == 1:  # Each round is one fragment in order, so it needs no arrays.
            elements = self._start + lane_indices
            offsets = self._fragment_starts.searchsorted(elements, side="right") - 1
            self._round_index = int(offsets.max(initial=0))
            return self.fragments.start + offsets, elements - self._fragment_starts[offsets]
        if (lane_indices[1:] < lane_indices[:-1]).any():
            ascending, inverse = np.unique(lane_indices, return_inverse=True)
            fragments, element_indices = self.locate(ascending)
            return fragments[inverse], element_indices[inverse]
        fragments, element_indices = np.empty_like(lane_indices), np.empty_like(lane_indices)
        start = 0
        while start < len(lane_indices):
            current_round = self._seek_round(int(lane_indices[start]))
            stop = int(lane_indices.searchsorted(current_round.stop))
            round_offsets = lane_indices[start:stop] - current_round.start
            fragments[start:stop] = current_round.fragments[round_offsets]
            element_indices[start:stop] = current_round.element_indices[round_offsets]
            start = stop
        return fragments, element_indices

    def get_open_fragments(self) -> range:
        """Return the fragments open in the round of the last located index. Earlier ones are consumed."""
        start_time = self._round_index * self._round_duration
        span = self._get_open_span(start_time, start_time + self._round_duration)
        return self.fragments[span.start : span.stop]

    def _seek_round(self, lane_index: int) -> _Round:
        if not self._round.start <= lane_index < self._round.stop:
            round_index = self._round_index + 1
            if lane_index < self._round.stop or lane_index >= self._get_round_start(round_index + 1):
                round_index = bisect_right(self._round_indices, lane_index, key=self._get_round_start) - 1
            self._round_index, self._round = round_index, self._shuffle_round(round_index)
        return self._round

    def _get_open_span(self, start_time: int, stop_time: int) -> range:
        """Return the fragments, relative to the lane's first, that are open during this time interval."""
        fragment_count = len(self.fragments)
        half_width = (self._width + 1) // 2
        start = min(max(start_time - half_width + 1, 0), fragment_count - self._width)
        stop = min(max(stop_time - half_width, 0) + self._width, fragment_count)
        return range(start, stop)

    def _get_next_elements(self, span: range, time: int) -> Indices:
        """Return the element that each fragment in `span` yields next at `time`, as a global offset."""
        fragment_count = len(self.fragments)
        width = self._width
        half_width = (width + 1) // 2
        fragments = np.arange(span.start, span.stop)
        open_times = np.where(fragments < width, 0, fragments - width + half_width)
        close_times = np.where(fragments < fragment_count - width, fragments + half_width, fragment_count)
        lifetimes = close_times - open_times
        bounds = self._fragment_starts[span.start : span.stop + 1].clip(self._start, self._stop)
        # Without a phase, fragments with fewer elements than rounds would all yield them in the same rounds.
        phases = (hash_integers(fragments, self._seed) % lifetimes.astype(np.uint64)).astype(np.int64)
        elapsed = (time - open_times).clip(0, lifetimes)
        next_elements: Indices = bounds[:-1] + (np.diff(bounds) * elapsed + phases) // lifetimes
        return next_elements

    def _get_round_start(self, round_index: int) -> int:
        time = round_index * self._round_duration
        span = self._get_open_span(time, time + 1)
        next_elements = self._get_next_elements(span, time)
        yielded_counts = next_elements - self._get_next_elements(span, 0)
        return int(next_elements[0] + yielded_counts[1:].sum()) - self._start

    def _shuffle_round(self, round_index: int) -> _Round:
        start_time = round_index * self._round_duration
        stop_time = start_time + self._round_duration
        span = self._get_open_span(start_time, stop_time)
        first = self.fragments.start + span.start
        first_elements = self._get_next_elements(span, start_time)
        counts = self._get_next_elements(span, stop_time) - first_elements
        fragments = np.arange(len(span), dtype=np.min_scalar_type(len(span))).repeat(counts)
        fragments = fragments[generate_permutation(len(fragments), derive_seed(self._seed, round_index))]
        # Each fragment yields its elements in ascending order, at whichever positions it was assigned.
        first_indices = first_elements - self._fragment_starts[span.start : span.stop]
        shifts = first_indices - (counts.cumsum() - counts)
        element_indices = np.empty(len(fragments), np.int64)
        element_indices[fragments.argsort(kind="stable")] = np.arange(len(fragments)) + shifts.repeat(counts)
        return _Round(self._get_round_start(round_index), fragments.astype(np.int64) + first, element_indices)
