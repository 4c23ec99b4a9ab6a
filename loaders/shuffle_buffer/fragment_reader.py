"""Load the fragments of one source epoch on the read pool, and register them in the address table."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from shardmill.loaders.batching.policy import LoadContext, LoadTask
from shardmill.loaders.batching.rows import BlockLoader
from shardmill.loaders.plan.lane_assignment import ShuffleOrder
from shardmill.loaders.scan.dataset_scan import DatasetScan
from shardmill.loaders.shuffle_buffer.address_table import RegisteredFragments, TableLayout
from shardmill.loaders.shuffle_buffer.shared_blocks import ReadBlocks
from shardmill.loaders.sources.read_context import ReadContext
from shardmill.sizes import MiB

_LOCAL_READ_BYTES = 16 * MiB
_REMOTE_READ_BYTES = 4 * MiB


@dataclass(frozen=True, eq=False)
class FragmentGroup:
    """Fragments that are loaded together and released together."""

    fragments: list[int]
    future: Future[RegisteredFragments]


class FragmentReader:
    """Loads fragments asynchronously.

    Args:
        scan: The dataset to read.
        dataset_index: The dataset's index in its mixture.
        order: The shuffle parameters of the source epoch.
        layout: The address table's layout.
        context: Provides the thread pools.
        read_blocks: Reads the selected rows of the scan's blocks.
    """

    def __init__(
        self,
        scan: DatasetScan,
        dataset_index: int,
        order: ShuffleOrder,
        layout: TableLayout,
        context: ReadContext,
        read_blocks: ReadBlocks,
    ) -> None:
        self.assignment = scan.index.assign_lanes(order)
        self._dataset_index = dataset_index
        self._layout = layout
        self._context = context
        read_nbytes = _REMOTE_READ_BYTES if scan.source.is_remote else _LOCAL_READ_BYTES
        load_context = LoadContext(
            assignment=self.assignment,
            source=scan.source,
            stored_columns=layout.stored_columns,
            read_blocks=read_blocks,
            read_pool=context.read_pool,
            copy_pool=context.copy_pool,
            max_read_nbytes=min(read_nbytes, order.buffer_size // 16),
        )
        self._loader = scan.index.create_loader(load_context)

    def submit(self, fragments: list[int], can_reorder: bool) -> Iterator[FragmentGroup]:
        """Start loading `fragments`.

        Args:
            fragments: Ascending indices into `assignment`.
            can_reorder: Whether all of them stay in the buffer together.

        Yields:
            Each group, once its task has been submitted.
        """
        for task in self._loader.create_tasks(fragments, can_reorder):
            yield FragmentGroup(task.fragments, self._context.read_pool.submit(self._run_task, task))

    def submit_slice(self, fragment: int, elements: slice) -> FragmentGroup:
        """Start loading a fragment, of which only some elements are retained.

        Args:
            fragment: An index into `assignment`.
            elements: Indices in the fragment's iteration order.

        Returns:
            A group of one block, whose first element is `elements.start`.
        """
        assert isinstance(self._loader, BlockLoader), "A pool cannot be sliced."
        task = self._loader.create_slice_task(fragment, elements)
        return FragmentGroup(task.fragments, self._context.slice_pool.submit(self._run_task, task))

    def _run_task(self, task: LoadTask) -> RegisteredFragments:
        return self._layout.register_buffers(task.load(), self._dataset_index, self.assignment.order.seed)
