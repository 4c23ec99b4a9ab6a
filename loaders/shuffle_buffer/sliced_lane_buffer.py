"""The shuffle buffer of a lane that has no memory for a complete block."""

import math
from typing import override

import numpy as np

from shardmill.loaders.plan.arrays import group_by_value
from shardmill.loaders.shuffle_buffer.fragment_reader import FragmentGroup, FragmentReader
from shardmill.loaders.shuffle_buffer.lane_buffer import ElementLocations, LaneBuffer, RequestedElements

_MAX_SLICES_PER_FRAGMENT = 16
"""Limits how often a block is read."""


class SlicedLaneBuffer(LaneBuffer):
    """Holds one slice of each open fragment. A fragment yields its elements in order, so that suffices.

    Args:
        reader: That of the lane's source epoch. Its fragments must be blocks.
        lane_index: From 0 to the source epoch's lane count, exclusive.
        slice_nbytes: The target size of a slice.
    """

    def __init__(self, reader: FragmentReader, lane_index: int, slice_nbytes: float) -> None:
        super().__init__(reader, lane_index, reads_ahead=False)
        self._slice_nbytes = slice_nbytes
        self._slice_starts: dict[int, int] = {}
        """By fragment, the first element of the slice that its group holds."""

    @override
    def request_elements(self, locations: ElementLocations, first_slot: int) -> RequestedElements:
        groups: list[FragmentGroup] = []
        slots, element_indices = np.empty((2, len(locations.element_indices)), np.int64)
        for fragment, offsets in group_by_value(locations.fragments[0] + locations.fragment_offsets):
            slice_length = self._get_slice_length(fragment)
            slice_indices, element_indices[offsets] = np.divmod(
                locations.element_indices[offsets], slice_length
            )
            for slice_index, slice_offsets in group_by_value(slice_indices):
                slots[offsets[slice_offsets]] = first_slot + len(groups)
                groups.append(self._request_slice(fragment, slice_index * slice_length, slice_length))
        return RequestedElements(groups, slots, element_indices)

    @override
    def advance(self) -> None:
        """Release the slices of consumed fragments."""
        first_open_fragment = self._lane.get_open_fragments().start
        for fragment in list(filter(first_open_fragment.__gt__, self._slice_starts)):
            del self._slice_starts[fragment], self._groups_by_fragment[fragment]

    def _get_slice_length(self, fragment: int) -> int:
        start, stop = map(int, self.assignment.element_starts[fragment : fragment + 2])
        [element_nbytes] = self.assignment.get_element_nbytes(np.array([fragment])).tolist()
        slice_count: int = math.ceil((stop - start) * element_nbytes / self._slice_nbytes)
        return math.ceil((stop - start) / min(max(1, slice_count), _MAX_SLICES_PER_FRAGMENT))

    def _request_slice(self, fragment: int, start: int, length: int) -> FragmentGroup:
        if self._slice_starts.get(fragment) != start:
            self._slice_starts[fragment] = start
            self._groups_by_fragment[fragment] = self._reader.submit_slice(
                fragment, slice(start, start + length)
            )
        return self._groups_by_fragment[fragment]
