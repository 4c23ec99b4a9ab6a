"""The default policy, in which each row is an element and each block is a fragment."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import override

from shardmill.loaders.batching.policy import (
    BatchingPolicy,
    ElementBlock,
    FragmentIndex,
    FragmentLoader,
    LoadContext,
    LoadedFragments,
    LoadTask,
)
from shardmill.loaders.batching.read_planner import ReadPlanner
from shardmill.loaders.plan.arrays import Counts
from shardmill.loaders.sources.selection_reader import SelectionReader


@dataclass(frozen=True)
class RowPolicy(BatchingPolicy):
    """Each selected row is one element."""

    elements_are_rows = True

    @override
    def build_index(self, reader: SelectionReader, shuffle: bool) -> FragmentIndex:
        return _RowIndex(reader)


class BlockIndex(FragmentIndex):
    """The base of indexes in which each fragment is one block.

    Args:
        reader: Provides the source, and the counts of its selected rows.
    """

    def __init__(self, reader: SelectionReader) -> None:
        self._reader = reader

    @property
    @override
    def fragment_nbytes(self) -> Counts:
        return self._reader.source.block_nbytes


class _RowIndex(BlockIndex):
    @property
    @override
    def item_counts(self) -> Counts:
        return self._reader.counts.row_counts

    @cached_property
    @override
    def element_count(self) -> int:
        if self._reader.selection.selects_all_rows:
            return self._reader.source.row_count  # This avoids reading the manifests.
        return super().element_count

    @override
    def create_loader(self, context: LoadContext) -> FragmentLoader:
        return BlockLoader(context)


class BlockLoader(FragmentLoader):
    """Loads fragments that are single blocks, several in each task.

    Args:
        context: The source epoch's lane assignment, and the means to read blocks.
    """

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self._assignment = context.assignment
        self._read_planner = ReadPlanner(context.source.dataset_version, context.assignment)

    @override
    def create_tasks(self, fragments: list[int], can_reorder: bool) -> Iterator[LoadTask]:
        self._read_planner.plan_reads(fragments)
        # Adjacent remote blocks are fetched in one request.
        is_remote = self._context.source.is_remote
        if is_remote and can_reorder:
            fragments = sorted(fragments, key=self._assignment.fragment_ids.__getitem__)
        max_nbytes = self._context.max_read_nbytes
        for group in self._assignment.group_fragments(fragments, max_nbytes, adjacent_only=is_remote):
            yield LoadTask(group, partial(self._load_fragments, group))

    def create_slice_task(self, fragment: int, elements: slice) -> LoadTask:
        """Return a task that reads a fragment, and retains a copy of only some of its elements.

        Args:
            fragment: An index into the lane assignment.
            elements: Indices in the fragment's iteration order.
        """
        self._read_planner.plan_reads([fragment])
        return LoadTask([fragment], partial(self._load_slice, fragment, elements))

    def _load_slice(self, fragment: int, elements: slice) -> LoadedFragments:
        [block] = self._read_blocks([fragment])
        return LoadedFragments([self._context.copy_pool.submit(block.copy_rows, elements).result()])

    def _load_fragments(self, fragments: list[int]) -> LoadedFragments:
        return LoadedFragments(self._read_blocks(fragments))

    def _read_blocks(self, fragments: list[int]) -> Iterator[ElementBlock]:
        """Read in groups again, because a packed sequence may extend far beyond its task's blocks."""
        assignment = self._assignment
        max_nbytes = self._context.max_read_nbytes
        for group in assignment.group_fragments(fragments, max_nbytes, adjacent_only=False):
            yield from self._context.read_blocks(assignment.fragment_ids[group].tolist(), assignment.order)
