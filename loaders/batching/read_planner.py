"""Tell a version which blocks a consumer's lanes will read, so that it keeps only their byte ranges."""

import numpy as np

from shardmill.format.planned_ranges import PlannedRanges
from shardmill.format.version import Version
from shardmill.loaders.plan.lane_assignment import LaneAssignment

_PLAN_BLOCKS = 1 << 18
"""A lane is planned in parts of this length, so that memory does not follow the lane's length."""


class ReadPlanner:
    """Holds the read plans for the current part of each lane of one source epoch.

    Args:
        version: The dataset version, or None for Parquet files, which have no pages.
        assignment: Its fragments must be blocks.
    """

    def __init__(self, version: Version | None, assignment: LaneAssignment) -> None:
        self._version = version
        self._assignment = assignment
        self._plans: dict[range, dict[int, PlannedRanges | None]] = {}
        """By a lane's fragments, and then by the index of a part of them."""

    def plan_reads(self, fragments: list[int]) -> None:
        """Plan the parts of lanes that contain `fragments`, and release the parts that are consumed.

        Args:
            fragments: Ascending indices into the assignment, which are about to be loaded.
        """
        if not (fragments and self._version and self._version.exceeds_page_cache):
            return
        for lane in self._assignment.created_lanes:
            if fragments[0] not in lane or fragments[-1] not in lane:
                continue
            first_part = lane.index(fragments[0]) // _PLAN_BLOCKS
            last_part = lane.index(fragments[-1]) // _PLAN_BLOCKS
            # The previous part may still have open fragments.
            plans = {
                index: plan for index, plan in self._plans.get(lane, {}).items() if index >= first_part - 1
            }
            self._plans[lane] = plans
            for part_index in range(first_part, last_part + 1):
                if part_index not in plans:
                    part = lane[part_index * _PLAN_BLOCKS :][:_PLAN_BLOCKS]
                    block_indices = self._assignment.fragment_ids[part.start : part.stop].astype(np.int64)
                    plans[part_index] = self._version.plan_reads(block_indices)
