"""The last steps split bins, and look up only the sizes that they need."""

from unittest import mock

import numpy as np
import pytest

from shardmill.loaders.plan.last_steps import SplitSteps
from tests.support.loading import flatten


def create_steps(bin_sizes, consumer_count, start=0):
    count_bin_rows = mock.Mock(side_effect=bin_sizes.__getitem__)
    return SplitSteps(len(bin_sizes), consumer_count, 1, consumer_count, start, count_bin_rows=count_bin_rows)


def list_looked_up_positions(steps):
    return flatten(call.args[0].tolist() for call in steps.count_bin_rows.mock_calls)


def test_few_sizes_are_looked_up_until_the_last_step_is_read():
    steps = create_steps(np.full(100 * 1024 + 1000, 16), 1024)
    assert (len(steps), steps.count_steps(0)) == (101, 101)
    assert not list_looked_up_positions(steps)
    assert steps.repeated_count == 0
    steps.get_positions(7, range(100))
    assert len(list_looked_up_positions(steps)) == 1024 // 8
    steps.get_positions(7, range(100, 101))
    assert sorted(list_looked_up_positions(steps)) == list(range(100 * 1024, 100 * 1024 + 1000))


@pytest.mark.parametrize("seed", range(30))
def test_consumers_receive_each_row_once_unless_there_are_too_few(seed):
    rng = np.random.default_rng(seed)
    consumer_count, start = int(rng.integers(2, 40)), int(rng.integers(3))
    bin_sizes = rng.integers(1, rng.integers(2, 6), rng.integers(3, 80))
    steps = create_steps(bin_sizes, consumer_count, start)
    expected = [(index, row) for index in range(start, len(bin_sizes)) for row in range(bin_sizes[index])]
    if steps.repeated_count:
        assert bin_sizes[start:].mean() < 2 or len(expected) < len(steps) * consumer_count
        return
    batches = []
    for consumer in range(consumer_count):
        positions, _ = steps.get_positions(consumer, range(len(steps)))
        for step, position in enumerate(positions):
            rows = range(bin_sizes[position])[steps.get_row_slice(consumer, step)]
            batches.append([(position, row) for row in rows])
    assert all(batches)
    assert sorted(flatten(batches)) == expected
