"""The global stream of one epoch, from which a consumer reads its own positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardmill.loaders.plan.arrays import Indices, group_by_value
from shardmill.loaders.plan.cursor import SourceEpoch
from shardmill.loaders.scan.epoch_plan import EpochPlan
from shardmill.loaders.shuffle_buffer.address_table import GatherPlan, TableLayout
from shardmill.loaders.shuffle_buffer.fragment_reader import FragmentGroup, FragmentReader
from shardmill.loaders.shuffle_buffer.lane_buffer import ElementLocations, LaneBuffer
from shardmill.loaders.shuffle_buffer.shared_blocks import create_block_readers
from shardmill.loaders.shuffle_buffer.sliced_lane_buffer import SlicedLaneBuffer
from shardmill.loaders.sources.read_context import ReadContext


class LaneRequest(NamedTuple):
    """Those of the requested positions that fall in one lane of one source epoch of one dataset."""

    dataset_index: int
    lane: int
    progress: tuple[int, int]
    """The source epoch's index, and the index of its unread range. A lane visits these in ascending order."""
    buffer: LaneBuffer
    locations: ElementLocations
    slots: Indices | slice
    """Which of the requested positions these are."""


class EpochStream:
    """Provides the elements at any positions. It is efficient if each lane's positions ascend.

    Args:
        plan: The epoch to read.
        layout: The address table's layout.
        context: Provides the read pool and the cache. The caller closes it.
    """

    def __init__(self, plan: EpochPlan, layout: TableLayout, context: ReadContext) -> None:
        self._plan = plan
        self._layout = layout
        self._context = context
        self._limits = plan.choose_buffer_limits()
        self._block_readers = create_block_readers(plan, context)
        self._readers: dict[tuple[int, int], FragmentReader] = {}
        """By dataset index and source epoch index."""
        self._buffers: dict[tuple[int, int, tuple[int, int]], LaneBuffer] = {}
        """By dataset index, lane and `LaneRequest.progress`."""

    def locate(self, positions: Indices) -> list[LaneRequest]:
        """Locate the elements at `positions`, without loading any fragment.

        Args:
            positions: Offsets in the epoch's global stream.

        Returns:
            One request for each lane and source epoch that the positions fall in.
        """
        lane_count = self._plan.interleave.lane_count
        requests = []
        for mapped in self._plan.interleave.map_positions(positions):
            epoch = mapped.source_epoch
            reader = self._get_reader(mapped.dataset_index, epoch)
            lane_indices = mapped.positions // lane_count
            for lane, lane_slots in group_by_value(mapped.positions - lane_indices * lane_count):
                for remapped in epoch.remap_indices(lane, lane_count, lane_indices[lane_slots]):
                    key = (mapped.dataset_index, lane, (epoch.index, remapped.range_index))
                    if key not in self._buffers:
                        self._buffers[key] = self._create_buffer(
                            mapped.dataset_index, reader, remapped.original_lane
                        )
                    buffer = self._buffers[key]
                    slots: Indices | slice = slice(None)
                    if len(remapped.lane_indices) != len(positions):
                        slots = mapped.slots[lane_slots][remapped.slots]
                    requests.append(LaneRequest(*key, buffer, buffer.locate(remapped.lane_indices), slots))
        return requests

    def load_elements(self, requests: Sequence[LaneRequest]) -> GatherPlan:
        """Wait until the fragments of `requests` are loaded. They must come from the last `locate` call.

        Args:
            requests: Fragments that precede these in their lanes are released.

        Returns:
            A plan that gathers the elements in the order of their positions.
        """
        element_count = sum(len(request.locations.element_indices) for request in requests)
        slots, element_indices = np.empty((2, element_count), np.int64)
        slot_count = 0
        groups: list[FragmentGroup] = []
        for request in requests:
            requested = request.buffer.request_elements(request.locations, slot_count)
            slots[request.slots] = requested.slots
            element_indices[request.slots] = requested.element_indices
            slot_count += sum(len(group.fragments) for group in requested.groups)
            groups += requested.groups
        for request in requests:  # Prefetch only now, so that all required fragments are queued first.
            request.buffer.advance()
        self._release_consumed(requests)
        registered = [group.future.result() for group in groups]
        return GatherPlan.from_fragments(self._layout, registered, slots, element_indices)

    def _create_buffer(self, dataset_index: int, reader: FragmentReader, lane_index: int) -> LaneBuffer:
        if dataset_index in self._limits.sliced_datasets:
            return SlicedLaneBuffer(reader, lane_index, self._limits.slice_nbytes)
        return LaneBuffer(reader, lane_index, self._limits.reads_ahead)

    def _get_reader(self, dataset_index: int, epoch: SourceEpoch) -> FragmentReader:
        key = (dataset_index, epoch.index)
        if key not in self._readers:
            scan = self._plan.scans[dataset_index]
            order = self._plan.get_shuffle_order(dataset_index, epoch)
            self._readers[key] = FragmentReader(
                scan, dataset_index, order, self._layout, self._context, self._block_readers[dataset_index]
            )
        return self._readers[key]

    def _release_consumed(self, requests: Sequence[LaneRequest]) -> None:
        """Release the buffers and readers that precede all of `requests`."""
        # In descending order, the minimum of each key is inserted last.
        descending = sorted(requests, key=lambda request: request.progress, reverse=True)
        min_epochs = {request.dataset_index: request.progress[0] for request in descending}
        min_progress = {(request.dataset_index, request.lane): request.progress for request in descending}
        for key in list(self._buffers):
            dataset_index, lane, progress = key
            if progress < min_progress.get((dataset_index, lane), (min_epochs.get(dataset_index, 0), 0)):
                del self._buffers[key]
        self._readers = {
            (dataset_index, epoch_index): reader
            for (dataset_index, epoch_index), reader in self._readers.items()
            if epoch_index >= min_epochs.get(dataset_index, 0)
        }
