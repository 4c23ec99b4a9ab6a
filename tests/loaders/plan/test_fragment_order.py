"""An order that is computed in spans equals the complete one, in a fraction of its memory."""

import tracemalloc

import numpy as np
import pytest

from shardmill.loaders import Pack, StreamingDataset
from shardmill.loaders.plan import fragment_order
from shardmill.loaders.plan.fragment_order import FragmentOrder
from shardmill.loaders.plan.lane_assignment import LaneAssignment, ShuffleOrder
from tests.support.datasets import publish_tables
from tests.support.effort import get_repeat_count

pytestmark = pytest.mark.integration


def describe_lane(assignment, lane_index):
    lane = assignment.create_lane(lane_index)
    lane_count = assignment.order.lane_count
    length = len(range(lane_index, assignment.element_count, lane_count))
    fragments, element_indices = lane.locate(np.arange(min(length, 50)))
    start, stop = lane.fragments.start, lane.fragments.stop
    first_item, last_item = assignment.element_starts[[start, stop]] * assignment.items_per_element
    arrays = [
        fragments,
        element_indices,
        assignment.fragment_ids[start:stop],
        assignment.item_starts[start : stop + 1],
        assignment.element_starts[start : stop + 1],
        assignment.fragment_ids[assignment.find_fragments(first_item, last_item)],
    ]
    return [array.tolist() for array in arrays]


@pytest.mark.parametrize("shuffle", [True, False])
def test_lanes_are_the_same_in_spans_as_in_the_complete_order(shuffle, monkeypatch):
    monkeypatch.setattr(fragment_order, "_STRIDE", 7001)
    rng = np.random.default_rng(0)
    for seed in range(get_repeat_count(12, 500)):
        # With 2**14 buckets, these range from mostly empty buckets to several fragments in each.
        fragment_count = int(rng.choice([300, 2**12, 2**14 - 1, 50_000]))
        item_counts = rng.integers(rng.integers(2), rng.choice([3, 100]), fragment_count, np.int16)
        fragment_nbytes = rng.integers(1, 100, fragment_count)
        items_per_element = int(rng.choice([1, 2, item_counts.sum() // 100]))
        order = ShuffleOrder(shuffle, seed, lane_count=int(rng.choice([4, 64])), buffer_size=1000)
        lane_indices = [order.lane_count - 1, 0, *rng.integers(order.lane_count, size=20).tolist()]
        results = []
        for min_lazy_fragments in (fragment_count + 1, 0):
            monkeypatch.setattr(fragment_order, "_MIN_LAZY_FRAGMENTS", min_lazy_fragments)
            assignment = LaneAssignment(item_counts, fragment_nbytes, order, items_per_element)
            results.append([describe_lane(assignment, lane_index) for lane_index in lane_indices])
        assert results[0] == results[1]
        expected_ids = order.permute(fragment_count, "blocks")
        expected_ids = expected_ids[item_counts[expected_ids] > 0]
        assignment = LaneAssignment(item_counts, fragment_nbytes, order, items_per_element)
        for index in (len(expected_ids) - 1, len(expected_ids) // 2, 0):
            assert assignment.item_starts[index + 1] == item_counts[expected_ids[: index + 1]].sum()
            assert assignment.fragment_ids[index] == expected_ids[index]


def test_one_lane_of_many_takes_less_memory_than_the_counts():
    fragment_count = 4_000_000
    item_counts = np.broadcast_to(np.int16(100), fragment_count)
    order = ShuffleOrder(shuffle=True, seed=0, lane_count=1024, buffer_size=64_000)
    tracemalloc.start()
    try:
        LaneAssignment(item_counts, item_counts, order, 2048).create_lane(500).locate(np.arange(10))
        _, peak_nbytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_nbytes < item_counts.nbytes  # The complete order takes ten times as much.


@pytest.mark.parametrize("pack", [None, Pack("tokens", 50)])
def test_a_rank_reads_the_same_rows_from_a_single_span(tmp_path, monkeypatch, pack):
    tokens = [[row_id] * (1 + row_id % 23) for row_id in range(400)]
    url = publish_tables(tmp_path, {"tokens": tokens}, block_bytes=300)
    span_lengths = []
    sort_buckets = FragmentOrder._sort_buckets

    def record_span(*arguments):
        span = sort_buckets(*arguments)
        span_lengths.append(len(span.fragments))
        return span

    def read_rank():
        options = {"shuffle": True, "shuffle_buffer": "4KiB", "rank": 2, "world_size": 4, "version": 1}
        return [np.asarray(row["tokens"]).tolist() for row in StreamingDataset(url, pack=pack, **options)]

    monkeypatch.setattr(FragmentOrder, "_sort_buckets", record_span)
    expected = read_rank()
    monkeypatch.setattr(fragment_order, "_MIN_LAZY_FRAGMENTS", 0)
    assert read_rank() == expected
    assert len(span_lengths) == 1
