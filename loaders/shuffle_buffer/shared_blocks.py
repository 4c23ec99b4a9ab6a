"""Read a block once for all the datasets of a mixture that select rows from the same version.

Each dataset has its own order of blocks, so a block must be retained from its first read to its last. A
dataset's part of the shuffle buffer is sized for complete blocks. Here it holds a copy of only its selected
rows, and the memory that this saves retains blocks for the other datasets.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from shardmill.loaders.batching.policy import ElementBlock
from shardmill.loaders.plan.lane_assignment import ShuffleOrder
from shardmill.loaders.scan.dataset_scan import DatasetScan
from shardmill.loaders.scan.epoch_plan import EpochPlan
from shardmill.loaders.shuffle_buffer.address_table import get_end_address, validate_not_truncated
from shardmill.loaders.sources.block_source import Block
from shardmill.loaders.sources.read_context import ReadContext

ReadBlocks = Callable[[Sequence[int], ShuffleOrder | None], list[ElementBlock]]
"""`DatasetScan.read_blocks`, bound to a context."""


def create_block_readers(plan: EpochPlan, context: ReadContext) -> dict[int, ReadBlocks]:
    """Return the function that reads the blocks of each dataset in `plan.active_indices`.

    Args:
        plan: The epoch to read.
        context: Provides the thread pools, the cache and the counters.
    """
    indices_by_source = defaultdict(list)
    for index in plan.active_indices:
        source = plan.scans[index].source
        # The names differ if the datasets expose different fields as columns.
        indices_by_source[source.url, source.commit, *source.columns.schema.names].append(index)
    readers: dict[int, ReadBlocks] = {}
    for indices in indices_by_source.values():
        if len(indices) == 1:
            readers[indices[0]] = partial(plan.scans[indices[0]].read_blocks, context)
            continue
        consumers = [
            _Consumer(plan.scans[index], plan.interleave.get_buffer_size(index)) for index in indices
        ]
        shared_blocks = _SharedBlocks(consumers, context)
        for index, consumer in zip(indices, consumers, strict=True):
            readers[index] = partial(shared_blocks.read_blocks, consumer)
    return readers


@dataclass(eq=False)
class _Consumer:
    """One dataset of the mixture, and the total sizes of the blocks that it has read and of its copies."""

    scan: DatasetScan
    buffer_size: int
    read_nbytes: int = 0
    retained_nbytes: int = 0

    @property
    def free_nbytes(self) -> float:
        """The part of `buffer_size` that its open blocks leave unused."""
        open_fraction = min(1, self.buffer_size / max(1, self.read_nbytes))
        return self.buffer_size - open_fraction * self.retained_nbytes


@dataclass
class _CacheEntry:
    pending_consumers: set[_Consumer]
    """Those that select rows from the block, and have not requested it since it was cached."""
    future: Future[Block] = field(default_factory=Future)


class _SharedBlocks:
    """A thread-safe FIFO cache of the blocks of one version, within its consumers' unused buffer space."""

    def __init__(self, consumers: Sequence[_Consumer], context: ReadContext) -> None:
        self._consumers = consumers
        self._context = context
        self._source = consumers[0].scan.source
        names = dict.fromkeys(name for consumer in consumers for name in consumer.scan.read_column_names)
        self._schema = self._source.columns.select(list(names)).schema
        self._lock = threading.Lock()
        self._entries: OrderedDict[int, _CacheEntry] = OrderedDict()
        self._cached_nbytes = 0

    def read_blocks(
        self, consumer: _Consumer, block_indices: Sequence[int], order: ShuffleOrder | None
    ) -> list[ElementBlock]:
        futures, claimed_reads = self._claim_reads(consumer, block_indices)
        if claimed_reads:
            self._run_reads(claimed_reads)
        blocks = [future.result() for future in futures]
        # A cached block was verified long ago, and a copy of its rows is not checked when it is gathered.
        end_addresses = [get_end_address(buffer) for block in blocks for buffer in block.mapped_buffers]
        validate_not_truncated(np.array(end_addresses, np.int64))
        selections = consumer.scan.select_rows(block_indices, blocks, order)
        return list(map(partial(self._retain_selection, consumer), block_indices, selections, strict=True))

    def _claim_reads(
        self, consumer: _Consumer, block_indices: Sequence[int]
    ) -> tuple[list[Future[Block]], dict[int, Future[Block]]]:
        """Return the future of each block, and by block index those that the caller must complete."""
        futures, claimed_reads = [], {}
        with self._lock:
            for block_index in block_indices:
                entry = self._entries.get(block_index)
                if entry is None:
                    entry = self._insert_entry(block_index)
                    claimed_reads[block_index] = entry.future
                futures.append(entry.future)
                entry.pending_consumers.discard(consumer)
                if not entry.pending_consumers:
                    self._evict_entry(block_index)
            max_nbytes = sum(other.free_nbytes for other in self._consumers)
            while self._entries and self._cached_nbytes > max_nbytes:
                self._evict_entry(next(iter(self._entries)))
        return futures, claimed_reads

    def _run_reads(self, claimed_reads: dict[int, Future[Block]]) -> None:
        """A task completes its own reads before it waits for those of others, so tasks cannot deadlock."""
        try:
            blocks = self._source.read_blocks(list(claimed_reads), self._schema, self._context)
        except BaseException as error:
            for future in claimed_reads.values():
                future.set_exception(error)
            raise
        for future, block in zip(claimed_reads.values(), blocks, strict=True):
            future.set_result(block)

    def _retain_selection(self, consumer: _Consumer, block_index: int, block: ElementBlock) -> ElementBlock:
        """Return a copy of the selected rows, or `block` if all are selected, and count the size."""
        read_nbytes = retained_nbytes = int(self._source.block_nbytes[block_index])
        if len(block.row_order) < block.batch.num_rows:
            block = block.copy_rows()
            retained_nbytes = block.batch.get_total_buffer_size()
        with self._lock:
            consumer.read_nbytes += read_nbytes
            consumer.retained_nbytes += retained_nbytes
        return block

    def _insert_entry(self, block_index: int) -> _CacheEntry:
        consumers = {
            other for other in self._consumers if other.scan.selection_counts.row_counts[block_index]
        }
        entry = self._entries[block_index] = _CacheEntry(consumers)
        self._cached_nbytes += int(self._source.block_nbytes[block_index])
        return entry

    def _evict_entry(self, block_index: int) -> None:
        del self._entries[block_index]
        self._cached_nbytes -= int(self._source.block_nbytes[block_index])
