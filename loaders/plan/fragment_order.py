"""The permuted order of a dataset's non-empty fragments, and the prefix sums of their counts in that order.

The permutation sorts the fragments by random keys. A consumer of a few lanes needs only a *span* of it. So
one pass over the keys totals the counts in *buckets* of equal leading bits, and another sorts only the
buckets that a span overlaps. Neither keeps an array with a value for every fragment.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.plan.hashing import generate_permutation, iter_random_keys, sort_indices_by_key
from shardmill.loaders.plan.lane import find_overlapping_intervals
from shardmill.offsets import compute_prefix_sums, find_interval

_MIN_LAZY_FRAGMENTS = 1 << 17
_MAX_SPAN_COUNT = 16
"""Each span takes a pass over all keys. Beyond this many, sorting them all is faster."""
_SPAN_GROWTH = 2
"""A new span is extended by this multiple of the earlier ones, so that many lanes take few passes."""
_MIN_LAZY_LANES = 4
_BUCKET_BITS = 14
_BUCKET_COUNT = 1 << _BUCKET_BITS
_BUCKET_SHIFT = np.uint64(64 - _BUCKET_BITS)
_STRIDE = 1 << 17
"""Long arrays are processed in slices of this length, which fit in the CPU cache."""


class FragmentSpan(NamedTuple):
    """Consecutive fragments of the order. The prefix sums are those of the complete order."""

    fragments: range
    fragment_ids: Counts
    item_starts: Indices
    element_starts: Indices


class LazyArray:
    """One array of `FragmentSpan` for the complete order, which computes only the spans that are indexed.

    Args:
        get_span: Returns a span that contains the fragments from a start to a stop.
        name: The array's attribute in a span.
    """

    def __init__(
        self,
        get_span: Callable[[int, int], FragmentSpan],
        name: Literal["fragment_ids", "item_starts", "element_starts"],
    ) -> None:
        self._get_span = get_span
        self._name = name
        self._stop_offset = int(name == "fragment_ids")  # Prefix sums have a value at the span's stop too.

    def __getitem__(self, index: int | slice | Sequence[int] | Indices) -> Any:
        """Index as in NumPy. Indices must be non-negative, and a slice needs both bounds."""
        indices = np.arange(index.start, index.stop) if isinstance(index, slice) else np.asarray(index)
        if not indices.size:
            return np.empty(0, np.int64)
        span = self._get_span(int(indices.min()), int(indices.max()) + self._stop_offset)
        return getattr(span, self._name)[indices - span.fragments.start]


class FragmentOrder:
    """Orders the non-empty fragments. The result is the same whether or not it is computed in spans.

    Args:
        item_counts: The number of rows, tokens or bins in each fragment, by id.
        seed: Seeds the permutation. None keeps the fragments in the order of their ids.
        items_per_element: The number of items that form one element.
        lane_count: The number of lanes that divide the order.

    Attributes:
        element_count: The number of complete elements.
        is_lazy: Whether spans are computed on demand. Otherwise every span is the complete order.
    """

    def __init__(
        self, item_counts: Counts, seed: int | None, items_per_element: int, lane_count: int
    ) -> None:
        self._item_counts = item_counts
        self._seed = seed
        self._items_per_element = items_per_element
        self.is_lazy = len(item_counts) >= _MIN_LAZY_FRAGMENTS and lane_count >= _MIN_LAZY_LANES
        self._spans: list[FragmentSpan] = []
        if self.is_lazy:
            self._bucket_fragment_starts, self._bucket_item_starts = self._count_buckets()
            self.element_count = int(self._bucket_item_starts[-1]) // items_per_element
        else:
            self.element_count = int(item_counts.sum()) // items_per_element
            self._spans = [self._sort_all()]

    def get_span(self, start: int, stop: int) -> FragmentSpan:
        """Return a span that contains some fragments.

        Args:
            start: The index in the order of the first.
            stop: One past the index of the last.
        """
        for span in self._spans:
            if span.fragments.start <= start and stop <= span.fragments.stop:
                return span
        buckets = find_overlapping_intervals(self._bucket_fragment_starts, start, max(stop, start + 1))
        return self._add_span(min(buckets.start, _BUCKET_COUNT - 1), min(buckets.stop, _BUCKET_COUNT))

    def find_span(self, start_item: int, stop_item: int) -> FragmentSpan:
        """Return a span that contains the fragments of some items.

        Args:
            start_item: The offset of the first item in the order.
            stop_item: One past the offset of the last, greater than `start_item`.
        """
        for span in self._spans:
            if span.item_starts[0] <= start_item and stop_item <= span.item_starts[-1]:
                return span
        buckets = find_overlapping_intervals(self._bucket_item_starts, start_item, stop_item)
        # The last fragment's last element may extend into later buckets.
        end_item = int(self._bucket_item_starts[buckets.stop]) + self._items_per_element
        last_bucket = find_interval(self._bucket_item_starts, end_item)
        return self._add_span(buckets.start, min(last_bucket + 1, _BUCKET_COUNT))

    def _add_span(self, start_bucket: int, stop_bucket: int) -> FragmentSpan:
        bucket_starts = self._bucket_fragment_starts
        spanned_count = sum(len(span.fragments) for span in self._spans)
        if spanned_count:
            # A consumer of several lanes visits adjacent ones in ascending order.
            extended_stop = int(bucket_starts[stop_bucket]) + _SPAN_GROWTH * spanned_count
            stop_bucket = find_interval(bucket_starts, extended_stop)
            spanned_count += int(bucket_starts[stop_bucket] - bucket_starts[start_bucket])
        if len(self._spans) >= _MAX_SPAN_COUNT or 2 * spanned_count > bucket_starts[-1]:
            self._spans = []  # Their memory is released first.
            span = self._sort_all()
        else:
            span = self._sort_buckets(start_bucket, stop_bucket)
        self._spans = [span, *self._spans]
        return span

    def _iter_keys(self) -> Iterator[tuple[int, NDArray[np.uint64]]]:
        """Yield the first id and the sort keys of each slice of the fragments."""
        count = len(self._item_counts)
        starts = range(0, count, _STRIDE)
        if self._seed is not None:
            yield from zip(starts, iter_random_keys(count, self._seed, _STRIDE), strict=True)
            return
        shift = np.uint64(64 - count.bit_length())
        for start in starts:
            yield start, np.arange(start, min(start + _STRIDE, count), dtype=np.uint64) << shift

    def _count_buckets(self) -> tuple[Indices, Indices]:
        """Return the prefix sums of the buckets' non-empty fragments, and those of their items."""
        fragment_counts, item_counts = np.zeros((2, _BUCKET_COUNT), np.int64)
        for start, keys in self._iter_keys():
            keys >>= _BUCKET_SHIFT
            buckets = keys.view(np.int64)
            counts = self._item_counts[start : start + len(keys)]
            # The weights are summed as float64, which is exact below 2**53.
            item_counts += np.bincount(buckets, counts, _BUCKET_COUNT).astype(np.int64)
            non_empty_buckets = buckets if counts.all() else buckets[counts > 0]
            fragment_counts += np.bincount(non_empty_buckets, minlength=_BUCKET_COUNT)
        return compute_prefix_sums(fragment_counts), compute_prefix_sums(item_counts)

    def _sort_buckets(self, start_bucket: int, stop_bucket: int) -> FragmentSpan:
        min_key = np.uint64(start_bucket) << _BUCKET_SHIFT
        max_key = np.uint64((stop_bucket << int(_BUCKET_SHIFT)) - 1)
        id_parts, key_parts = [], []
        for start, keys in self._iter_keys():
            offsets = np.flatnonzero((keys >= min_key) & (keys <= max_key))
            offsets = offsets[self._item_counts[start + offsets] > 0]
            id_parts.append((start + offsets).astype(np.uint32))
            key_parts.append(keys[offsets])
        fragment_ids = sort_indices_by_key(
            np.concatenate(id_parts), np.concatenate(key_parts), len(self._item_counts)
        )
        first_fragment = int(self._bucket_fragment_starts[start_bucket])
        first_item = int(self._bucket_item_starts[start_bucket])
        return self._create_span(fragment_ids.astype(np.int32), first_fragment, first_item)

    def _sort_all(self) -> FragmentSpan:
        item_counts = self._item_counts
        if self._seed is None:
            fragment_ids = np.arange(len(item_counts), dtype=np.int32)
        else:
            fragment_ids = generate_permutation(len(item_counts), self._seed).astype(np.int32)
        if not item_counts.all():
            fragment_ids = fragment_ids[item_counts[fragment_ids] > 0]
        return self._create_span(fragment_ids, 0, 0)

    def _create_span(self, fragment_ids: Counts, first_fragment: int, first_item: int) -> FragmentSpan:
        item_starts = np.empty(len(fragment_ids) + 1, np.int64)
        item_starts[0] = first_item
        for start in range(0, len(fragment_ids), _STRIDE):
            ids = fragment_ids[start : start + _STRIDE]
            item_starts[start + 1 : start + 1 + _STRIDE] = self._item_counts[ids]
        element_starts = np.cumsum(item_starts, out=item_starts)
        if self._items_per_element != 1:
            # A sequence belongs to the fragment in which it starts. An incomplete last sequence is dropped.
            element_starts = item_starts + (self._items_per_element - 1)
            element_starts //= self._items_per_element
            np.minimum(element_starts, self.element_count, out=element_starts)
        fragments = range(first_fragment, first_fragment + len(fragment_ids))
        return FragmentSpan(fragments, fragment_ids, item_starts, element_starts)
