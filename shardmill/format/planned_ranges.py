"""Keep a reader's own rows of the `blocks` manifest, so that it reads each page once.

A shuffled epoch visits the pages in random order, so a cache of complete pages would have to hold them all.
"""

import numpy as np
from numpy.typing import NDArray

from shardmill.offsets import find_interval

_RANGE_FIELD_COUNT = 6
"""The offset, size and checksum of a block in its chunk, and in its outline."""


class PlannedRanges:
    """The byte ranges of blocks that will be read. Threads may use it concurrently for different pages.

    Args:
        block_indices: The blocks' indices in the version, in any order.
    """

    def __init__(self, block_indices: NDArray[np.int64]) -> None:
        self._block_indices = np.sort(block_indices)
        self._ranges = np.empty((len(block_indices), _RANGE_FIELD_COUNT), np.uint64)
        self._is_retained = np.zeros(len(block_indices), bool)

    def __len__(self) -> int:
        return len(self._block_indices)

    def __contains__(self, block_index: int) -> bool:
        return self._find_index(block_index) is not None

    def get_ranges(self, block_index: int) -> NDArray[np.uint64] | None:
        """Look up a block.

        Args:
            block_index: The block's index in the version.

        Returns:
            Its row of the manifest, or None if it is not planned, or its page has not been retained.
        """
        index = self._find_index(block_index)
        if index is None or not self._is_retained[index]:
            return None
        ranges: NDArray[np.uint64] = self._ranges[index]
        return ranges

    def retain_page(self, first_block_index: int, page: NDArray[np.uint64]) -> None:
        """Copy the rows of the planned blocks from a page.

        Args:
            first_block_index: The index in the version of the page's first block.
            page: A row for each of its blocks.
        """
        start, stop = self._block_indices.searchsorted([first_block_index, first_block_index + len(page)])
        self._ranges[start:stop] = page[self._block_indices[start:stop] - first_block_index]
        self._is_retained[start:stop] = True

    def _find_index(self, block_index: int) -> int | None:
        index = find_interval(self._block_indices, block_index)
        if index < 0 or self._block_indices[index] != block_index:
            return None
        return index
