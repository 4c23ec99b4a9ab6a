"""Prefix sums of consecutive intervals, and operations on them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray


def compute_prefix_sums(counts: NDArray[np.integer[Any]] | Sequence[int]) -> NDArray[np.int64]:
    """Compute the offsets of consecutive intervals.

    Args:
        counts: The length of each interval.

    Returns:
        The start of each interval, followed by the total length.
    """
    sums = np.zeros(len(counts) + 1, np.int64)
    sums[1:] = counts
    return np.cumsum(sums, out=sums)


def find_interval(starts: NDArray[np.int64], index: int) -> int:
    """Find the interval that contains an index.

    Args:
        starts: The result of `compute_prefix_sums`.
        index: An index into the concatenated intervals.

    Returns:
        The index of the interval.
    """
    return bisect_right(starts, index) - 1  # `np.searchsorted` would release the GIL.


def group_by_size(sizes: Iterable[int], target_size: int, max_count: int | None = None) -> Iterator[range]:
    """Partition items into consecutive groups.

    Args:
        sizes: The size of each item.
        target_size: A group ends as soon as its total size reaches this.
        max_count: A group also ends at this number of items.

    Yields:
        The indices of each group's items.
    """
    start = stop = group_size = 0
    for stop, size in enumerate(sizes, 1):
        group_size += size
        if group_size >= target_size or stop - start == max_count:
            yield range(start, stop)
            start = stop
            group_size = 0
    if start < stop:
        yield range(start, stop)


def get_common_prefix_length(sequences: Sequence[Any]) -> int:
    """Measure the longest common prefix.

    Args:
        sequences: At least one string or tuple.

    Returns:
        The number of leading items that are equal in all `sequences`.
    """
    pairs = zip(min(sequences), max(sequences), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
