"""Look up the sizes of the bins that an epoch's last steps may split."""

import numpy as np

from shardmill.loaders.batching.binning import PoolIndex
from shardmill.loaders.execution.pass_plan import open_context
from shardmill.loaders.plan.arrays import Indices, group_by_value
from shardmill.loaders.scan.epoch_plan import EpochPlan
from shardmill.loaders.shuffle_buffer.address_table import TableLayout
from shardmill.loaders.shuffle_buffer.epoch_stream import EpochStream, LaneRequest
from shardmill.threads import map_concurrently


def count_bin_rows(plan: EpochPlan, positions: Indices) -> Indices:
    """Return the row count of the bin at each position, without loading any fragment.

    Args:
        plan: An epoch whose policy has bins.
        positions: Offsets in its global stream.
    """
    policy = plan.scans[0].policy
    layout = TableLayout(policy, policy.get_tracing_columns(), is_tracked=False)
    with open_context(plan.scans, core_count=1) as context:
        requests = EpochStream(plan, layout, context).locate(positions)

    def read_lane_sizes(request: LaneRequest) -> Indices:
        index, assignment = plan.scans[request.dataset_index].index, request.buffer.assignment
        assert isinstance(index, PoolIndex)
        locations = request.locations
        sizes = np.empty_like(locations.element_indices)
        for fragment, offsets in group_by_value(locations.fragments[0] + locations.fragment_offsets):
            pool_sizes = index.read_bin_sizes(int(assignment.fragment_ids[fragment]), assignment.order)
            sizes[offsets] = pool_sizes[locations.element_indices[offsets]]
        return sizes

    row_counts = np.empty_like(positions)
    for request, sizes in zip(requests, map_concurrently(read_lane_sizes, requests), strict=True):
        row_counts[request.slots] = sizes
    return row_counts
