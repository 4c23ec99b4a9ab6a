"""Random access to rows, through an LRU cache of blocks, so a block is verified once while it is cached."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched

import numpy as np

from shardmill.loaders.batching.policy import LoadedFragments
from shardmill.loaders.plan.arrays import Indices
from shardmill.loaders.scan.dataset_scan import DatasetScan
from shardmill.loaders.shuffle_buffer.address_table import GatherPlan, RegisteredFragments, TableLayout
from shardmill.loaders.sources.read_context import ReadContext

_MAX_BLOCKS_PER_PLAN = 64
_LOCAL_BLOCKS_PER_TASK = 16
_MAX_MAPPED_BLOCKS = 16_384
"""Linux allows a process 65,530 mappings by default."""


class RandomAccessReader:
    """Loads rows by index. It is thread-safe.

    Args:
        scan: The dataset to read. Its elements must be rows.
        layout: The address table's layout.
        max_nbytes: The capacity of the LRU cache.
        open_context: Creates a context for each read of uncached blocks.
    """

    def __init__(
        self, scan: DatasetScan, layout: TableLayout, max_nbytes: int, open_context: Callable[[], ReadContext]
    ) -> None:
        self._scan = scan
        self._layout = layout
        self._max_nbytes = max_nbytes
        self._open_context = open_context
        self._lock = threading.Lock()
        self._cached_blocks: OrderedDict[int, RegisteredFragments] = OrderedDict()
        self._cached_nbytes = 0

    def load_rows(self, row_indices: Indices, seed: int) -> Iterator[tuple[Indices, GatherPlan]]:
        """Load rows, a few blocks at a time.

        Args:
            row_indices: Non-negative indices among the selected rows.
            seed: The source epoch's seed, from which the rows' seeds are derived.

        Yields:
            Offsets into `row_indices`, and the plan that gathers those rows.
        """
        block_starts = self._scan.selected_row_starts
        row_blocks = block_starts.searchsorted(row_indices, side="right") - 1
        for block_indices in batched(sorted(set(row_blocks.tolist())), _MAX_BLOCKS_PER_PLAN, strict=False):
            offsets = np.flatnonzero((row_blocks >= block_indices[0]) & (row_blocks <= block_indices[-1]))
            slots = np.searchsorted(block_indices, row_blocks[offsets])
            element_indices = row_indices[offsets] - block_starts[row_blocks[offsets]]
            blocks = self._get_blocks(block_indices)
            plan = GatherPlan.from_fragments(self._layout, blocks, slots, element_indices)
            plan.set_seed(seed)
            yield offsets, plan

    def _get_blocks(self, block_indices: tuple[int, ...]) -> list[RegisteredFragments]:
        blocks = {}
        for block_index in block_indices:
            cached_block = self._cached_blocks.get(block_index)
            if cached_block is not None:
                blocks[block_index] = cached_block
        missing = [block_index for block_index in block_indices if block_index not in blocks]
        if missing:
            blocks |= self._load_blocks(missing)
        self._update_cache(blocks)
        return [blocks[block_index] for block_index in block_indices]

    def _load_blocks(self, block_indices: list[int]) -> dict[int, RegisteredFragments]:
        group_size = 1 if self._scan.source.is_remote else _LOCAL_BLOCKS_PER_TASK
        groups = list(batched(block_indices, group_size, strict=False))
        with self._open_context() as context:
            map_groups = context.read_pool.map if len(groups) > 1 else map
            results = map_groups(partial(self._load_group, context), groups)
            return dict(zip(block_indices, (block for group in results for block in group), strict=True))

    def _load_group(self, context: ReadContext, block_indices: tuple[int, ...]) -> list[RegisteredFragments]:
        return [
            self._layout.register_buffers(LoadedFragments([block]), dataset_index=0, seed=0)
            for block in self._scan.read_blocks(context, block_indices)
        ]

    def _update_cache(self, blocks: dict[int, RegisteredFragments]) -> None:
        with self._lock:
            for block_index, block in blocks.items():
                if self._cached_blocks.pop(block_index, None) is None:
                    self._cached_nbytes += self._get_charge(block_index, block)
                self._cached_blocks[block_index] = block
            while self._cached_nbytes > self._max_nbytes and len(self._cached_blocks) > 1:
                self._cached_nbytes -= self._get_charge(*self._cached_blocks.popitem(last=False))

    def _get_charge(self, block_index: int, block: RegisteredFragments) -> int:
        """A mapped block lies in the page cache, which the kernel reclaims, so only its indices count."""
        nbytes = int(self._scan.source.block_nbytes[block_index])
        if not len(block.mapped_end_addresses):
            return nbytes
        row_order_nbytes = 4 * int(self._scan.source.block_row_counts[block_index])
        return min(nbytes, row_order_nbytes) + -(-self._max_nbytes // _MAX_MAPPED_BLOCKS)
