from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.loaders.plan.steps import Steps
from shardmill.loaders.plan.worker_assignment import WorkerAssignment
from tests.support.loading import flatten

pytestmark = pytest.mark.integration

SMALL_INTEGERS = st.integers(1, 7)
CONFIGURATIONS = list(product(range(1, 60), (1, 2, 3), (1, 2, 3), (1, 2, 4)))
"""Row count, world size, worker count and batch size."""


def get_batches(steps, consumer):
    positions, batch_sizes = steps.get_positions(consumer, range(len(steps)))
    return [batch.tolist() for batch in np.split(positions, np.cumsum(batch_sizes)[:-1])]


def get_rows(assignment, start=0):
    row_ranges = assignment.iter_row_ranges(start)
    return flatten(row_range.get_positions(0, row_range.row_count).tolist() for row_range in row_ranges)


@settings(max_examples=400)
@given(st.integers(1, 150), SMALL_INTEGERS, SMALL_INTEGERS, SMALL_INTEGERS, st.data())
def test_all_ranks_take_equal_steps_with_the_minimum_of_repeats(
    row_count, world_size, batch_size, lane_count, data
):
    start = data.draw(st.integers(0, row_count - 1))
    steps = Steps(row_count, world_size, batch_size, lane_count, start)
    batches = flatten(get_batches(steps, rank) for rank in range(world_size))
    assert len(batches) == world_size * len(steps)
    assert all(1 <= len(batch) <= batch_size for batch in batches)
    assert set(flatten(batches)) >= set(range(start, row_count))
    remaining_count = row_count - start
    assert (
        len(flatten(batches)) == max(remaining_count, len(batches)) == remaining_count + steps.repeated_count
    )


@given(st.integers(50, 150), SMALL_INTEGERS, SMALL_INTEGERS, SMALL_INTEGERS)
def test_drop_last_leaves_full_batches_of_distinct_rows(row_count, world_size, batch_size, lane_count):
    steps = Steps(row_count, world_size, batch_size, lane_count, drop_last=True)
    batches = flatten(get_batches(steps, rank) for rank in range(world_size))
    assert {len(batch) for batch in batches} == {batch_size}
    assert sorted(flatten(batches)) == list(range(row_count - row_count % (world_size * batch_size)))


@given(st.integers(50, 150), SMALL_INTEGERS, st.integers(2, 7))
def test_each_rank_reads_one_lane_when_lane_count_equals_world_size(row_count, world_size, batch_size):
    steps = Steps(row_count, world_size, batch_size, lane_count=world_size)
    for rank in range(world_size):
        assert {position % world_size for position in flatten(get_batches(steps, rank)[:-2])} <= {rank}


@pytest.mark.parametrize("drop_last", [False, True])
def test_data_loader_workers_take_the_ranks_steps_with_the_minimum_of_repeats(drop_last):
    for row_count, world_size, worker_count, batch_size in CONFIGURATIONS:
        steps = Steps(row_count, world_size, batch_size, world_size * worker_count, drop_last=drop_last)
        assignments_by_rank = [
            [WorkerAssignment.from_steps(steps, rank, worker, worker_count) for worker in range(worker_count)]
            for rank in range(world_size)
        ]
        for assignments in assignments_by_rank:
            assert sum(-(-len(assignment) // batch_size) for assignment in assignments) == len(steps)
        rows = flatten(map(get_rows, flatten(assignments_by_rank)))
        repeated_count = assignments_by_rank[0][0].repeated_count
        assert set(rows) == set(range(row_count - drop_last * (row_count % (world_size * batch_size))))
        assert len(rows) == len(set(rows)) + repeated_count
        assert repeated_count == steps.repeated_count or worker_count == 1
        assignment = assignments_by_rank[-1][0]
        for start in range(len(assignment) + 1):
            assert get_rows(assignment, start) == get_rows(assignment)[start:]


def test_a_worker_reads_one_lane_at_a_time():
    for row_count, world_size, worker_count, batch_size in CONFIGURATIONS:
        lane_count = world_size * worker_count
        steps = Steps(row_count, world_size, batch_size, lane_count)
        for worker in range(worker_count):
            for row_range in WorkerAssignment.from_steps(steps, 0, worker, worker_count).iter_row_ranges(0):
                assert len(set(row_range.get_positions(0, row_range.row_count) % lane_count)) == 1
