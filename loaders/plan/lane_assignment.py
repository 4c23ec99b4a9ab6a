"""One epoch of one dataset: its fragments, permuted and partitioned into lanes of equal length.

A fragment's *id* is its block or pool index in the dataset. Elsewhere, a fragment is identified by its index
in the permuted order.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.plan.fragment_order import FragmentOrder, LazyArray
from shardmill.loaders.plan.hashing import derive_seed, generate_permutation
from shardmill.loaders.plan.lane import Lane, find_overlapping_intervals
from shardmill.offsets import compute_prefix_sums

_STRIDE = 1 << 20
"""Long arrays are processed in slices of this length, so ten million blocks need no large temporaries."""
_MAX_PREFIX_FRAGMENTS = 4096


@dataclass(frozen=True)
class ShuffleOrder:
    """The parameters that determine the order of one dataset's epoch, apart from the data."""

    shuffle: bool
    seed: int
    lane_count: int
    buffer_size: int
    """The size of each lane's shuffle buffer, in bytes."""

    def permute(self, count: int, *labels: str | int) -> Indices:
        """Return `range(count)`, permuted by the seed and `labels` if `shuffle` is set.

        Args:
            count: The length of the permutation.
            *labels: Distinguish this permutation from the epoch's others. Saved states depend on them.
        """
        if not self.shuffle:
            return np.arange(count)
        return generate_permutation(count, derive_seed(self.seed, *labels))


class LaneAssignment:
    """Permutes a dataset's non-empty fragments, and assigns a contiguous range of elements to each lane.

    Args:
        item_counts: The number of rows, tokens or bins in each fragment, by id.
        fragment_nbytes: The size of each fragment in memory, by id.
        order: The shuffle parameters.
        items_per_element: The number of items that form one element.
    """

    def __init__(
        self, item_counts: Counts, fragment_nbytes: Counts, order: ShuffleOrder, items_per_element: int = 1
    ) -> None:
        self.order = order
        self.items_per_element = items_per_element
        seed = derive_seed(order.seed, "blocks") if order.shuffle else None
        self._fragment_order = FragmentOrder(item_counts, seed, items_per_element, order.lane_count)
        self.element_count = self._fragment_order.element_count
        self.fragment_ids: Counts | LazyArray
        """The block or pool index of each fragment."""
        self.item_starts: Indices | LazyArray
        """Prefix sums of the fragments' item counts."""
        self.element_starts: Indices | LazyArray
        """Prefix sums of the fragments' element counts."""
        get_span = self._fragment_order.get_span
        if self._fragment_order.is_lazy:
            self.fragment_ids = LazyArray(get_span, "fragment_ids")
            self.item_starts = LazyArray(get_span, "item_starts")
            self.element_starts = LazyArray(get_span, "element_starts")
        else:
            _, self.fragment_ids, self.item_starts, self.element_starts = get_span(0, 0)
        self.created_lanes: set[range] = set()
        """The fragments of each lane that `create_lane` has returned."""
        self._nbytes_by_id = fragment_nbytes

    def create_lane(self, lane_index: int) -> Lane:
        """Return one lane, with as many open fragments as fit in the shuffle buffer.

        Args:
            lane_index: From 0 to the source epoch's lane count, exclusive.
        """
        start = get_partition_start(self.element_count, self.order.lane_count, lane_index)
        stop = get_partition_start(self.element_count, self.order.lane_count, lane_index + 1)
        # An element belongs to the fragment of its first item.
        start_item, last_item = start * self.items_per_element, (stop - 1) * self.items_per_element
        span = self._fragment_order.find_span(start_item, last_item + 1)
        fragments = self.find_fragments(start_item, last_item + 1)
        self.created_lanes.add(fragments)
        width = self._compute_width(fragments) if self.order.shuffle else 1
        seed = derive_seed(self.order.seed, "lane", lane_index)
        return Lane(span.element_starts, start, stop, width, seed, span.fragments.start)

    def find_fragments(self, start_item: int, stop_item: int) -> range:
        """Return the fragments that hold some items.

        Args:
            start_item: The offset of the first item in the permuted order.
            stop_item: One past the offset of the last, greater than `start_item`.
        """
        span = self._fragment_order.find_span(start_item, stop_item)
        offsets = find_overlapping_intervals(span.item_starts, start_item, stop_item)
        return span.fragments[offsets.start : offsets.stop]

    def take_prefix(self, fragments: range, max_nbytes: int) -> range:
        """Return the longest prefix of `fragments` within `max_nbytes`, and at least the first fragment.

        Args:
            fragments: Indices in the permuted order.
            max_nbytes: The limit on the prefix's total size in memory.
        """
        stop = min(fragments.stop, fragments.start + _MAX_PREFIX_FRAGMENTS)
        fragment_ids = self.fragment_ids[fragments.start : stop]
        count = int(self._nbytes_by_id[fragment_ids].cumsum().searchsorted(max_nbytes, side="right"))
        return fragments[: max(1, count)]

    def get_element_nbytes(self, fragments: Indices) -> NDArray[np.float64]:
        """Return the mean size of an element in each of `fragments`.

        Args:
            fragments: Indices in the permuted order, of fragments that have elements.
        """
        element_counts = self.element_starts[fragments + 1] - self.element_starts[fragments]
        return self._nbytes_by_id[self.fragment_ids[fragments]] / element_counts

    def group_fragments(
        self, fragments: list[int], max_nbytes: int, adjacent_only: bool
    ) -> Iterator[list[int]]:
        """Split `fragments` into groups of at most `max_nbytes`. A larger fragment forms its own group.

        If `adjacent_only` is set, the ids within each group are consecutive.

        Args:
            fragments: Indices in the permuted order.
            max_nbytes: The limit on a group's total size in memory.
            adjacent_only: Whether a gap between ids ends a group.

        Yields:
            Consecutive slices of `fragments`.
        """
        fragment_ids = self.fragment_ids[fragments].tolist()
        start = group_nbytes = 0
        for index, nbytes in enumerate(self._nbytes_by_id[fragment_ids].tolist()):
            has_gap = adjacent_only and fragment_ids[index] != fragment_ids[index - 1] + 1
            if group_nbytes and (has_gap or group_nbytes + nbytes > max_nbytes):
                yield fragments[start:index]
                start, group_nbytes = index, 0
            group_nbytes += nbytes
        if fragments:
            yield fragments[start:]

    def _compute_width(self, fragments: range) -> int:
        """Return the largest `n` such that any `n` consecutive fragments fit in the shuffle buffer."""
        buffer_size = self.order.buffer_size
        width = len(fragments)
        for start in fragments[::_STRIDE]:
            stop = min(start + _STRIDE + min(width, _STRIDE), fragments.stop)
            byte_offsets = compute_prefix_sums(self._nbytes_by_id[self.fragment_ids[start:stop]])
            buffer_starts = byte_offsets[: byte_offsets.searchsorted(byte_offsets[-1] - buffer_size)]
            stop_indices = byte_offsets.searchsorted(buffer_starts + buffer_size, side="right") - 1
            width = int((stop_indices - np.arange(len(buffer_starts))).min(initial=width))
        return max(1, width)


def get_partition_start(total: int, partition_count: int, index: int) -> int:
    """Return where partition `index` starts. Sizes differ by at most one, and larger partitions are first.

    Args:
        total: The number of items to partition.
        partition_count: At least 1.
        index: Up to `partition_count`, which gives `total`.
    """
    return index * (total // partition_count) + min(index, total % partition_count)
