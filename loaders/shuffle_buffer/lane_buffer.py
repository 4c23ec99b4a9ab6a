"""The shuffle buffer of one lane."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from shardmill.loaders.plan.arrays import Indices
from shardmill.loaders.plan.buffer_limits import READ_AHEAD_DIVISOR
from shardmill.loaders.shuffle_buffer.fragment_reader import FragmentGroup, FragmentReader

_REQUESTS_BEFORE_PREFETCH = 2
"""Delays prefetching, so the first batch has all the bandwidth, and an isolated element fills no buffer."""


class ElementLocations(NamedTuple):
    """The locations of some elements of a lane."""

    fragments: Indices
    """The distinct fragments that contain the elements, ascending."""
    fragment_offsets: Indices
    """For each element, its fragment minus `fragments[0]`."""
    element_indices: Indices
    """For each element, its index in its fragment."""
    nbytes: float
    """The estimated total size of the elements."""


class RequestedElements(NamedTuple):
    """Some elements of a lane, and the groups that contain them. Those may still be loading."""

    groups: list[FragmentGroup]
    slots: Indices
    """For each element, the index of its fragment among those of all `groups`, plus the first slot."""
    element_indices: Indices
    """For each element, its index in what its group has loaded of that fragment."""


class LaneBuffer:
    """Holds the open fragments of lane `lane_index`, which it loads through `reader`.

    Args:
        reader: That of the lane's source epoch.
        lane_index: From 0 to the source epoch's lane count, exclusive.
        reads_ahead: Whether to load fragments before they open.
    """

    def __init__(self, reader: FragmentReader, lane_index: int, reads_ahead: bool) -> None:
        self._reads_ahead = reads_ahead
        self._reader = reader
        self.assignment = reader.assignment
        self._lane = reader.assignment.create_lane(lane_index)
        self._groups_by_fragment: dict[int, FragmentGroup] = {}
        self._request_count = 0
        self._prefetch_stop = 0

    def locate(self, lane_indices: Indices) -> ElementLocations:
        """Locate elements, without I/O.

        Args:
            lane_indices: Offsets from the lane's start. Ascending ones are located fastest.

        Returns:
            The fragment and index of each element, in the order of `lane_indices`.
        """
        fragment_offsets, element_indices = self._lane.locate(lane_indices)
        first_fragment = int(fragment_offsets.min())
        fragment_offsets -= first_fragment
        element_counts = np.bincount(fragment_offsets)
        distinct_offsets = np.flatnonzero(element_counts)
        fragments = first_fragment + distinct_offsets
        nbytes = (element_counts[distinct_offsets] * self.assignment.get_element_nbytes(fragments)).sum()
        return ElementLocations(fragments, fragment_offsets, element_indices, float(nbytes))

    def request_elements(self, locations: ElementLocations, first_slot: int) -> RequestedElements:
        """Start loading the fragments of some elements, unless they are buffered.

        Args:
            locations: A result of `locate`.
            first_slot: The slot in the address table of the first group's first fragment.

        Returns:
            The groups, and where in them each element is.
        """
        self._request_count += 1
        fragments = locations.fragments.tolist()
        self._submit_missing(fragments)
        groups = list(dict.fromkeys(map(self._groups_by_fragment.__getitem__, fragments)))
        loaded_fragments = np.fromiter(chain.from_iterable(group.fragments for group in groups), np.int64)
        min_fragment = loaded_fragments.min()
        fragment_slots = np.empty(loaded_fragments.max() - min_fragment + 1, np.int64)
        fragment_slots[loaded_fragments - min_fragment] = first_slot + np.arange(len(loaded_fragments))
        slots = fragment_slots[fragments[0] - min_fragment :].take(locations.fragment_offsets)
        return RequestedElements(groups, slots, locations.element_indices)

    def advance(self) -> None:
        """Release consumed fragments, and prefetch the remaining open ones and those that open next."""
        assignment = self.assignment
        open_fragments = self._lane.get_open_fragments()
        for fragment in list(filter(open_fragments.start.__gt__, self._groups_by_fragment)):
            del self._groups_by_fragment[fragment]
        if self._request_count <= _REQUESTS_BEFORE_PREFETCH:
            return
        stop = open_fragments.stop
        if self._reads_ahead:
            later_fragments = range(stop, self._lane.fragments.stop)
            read_ahead_nbytes = assignment.order.buffer_size // READ_AHEAD_DIVISOR
            stop += len(assignment.take_prefix(later_fragments, read_ahead_nbytes))
        fragments = np.arange(max(open_fragments.start, self._prefetch_stop), stop)
        has_elements = assignment.element_starts[fragments] < assignment.element_starts[fragments + 1]
        self._submit_missing(fragments[has_elements].tolist())
        self._prefetch_stop = max(self._prefetch_stop, stop)

    def _submit_missing(self, fragments: list[int]) -> None:
        missing = sorted(set(fragments).difference(self._groups_by_fragment))
        for group in self._reader.submit(missing, can_reorder=self._lane.fits_in_buffer):
            self._groups_by_fragment |= dict.fromkeys(group.fragments, group)
