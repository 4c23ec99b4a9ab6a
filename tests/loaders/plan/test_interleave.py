from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from shardmill.loaders.plan.cursor import Cursor
from shardmill.loaders.plan.interleave import Interleave
from shardmill.loaders.plan.lane_patterns import RotationPattern
from shardmill.loaders.plan.proportions import allocate_counts
from tests.support.loading import flatten

pytestmark = pytest.mark.integration


def list_epoch(dataset_sizes, element_counts, lane_count, epoch):
    """Return the dataset index, source epoch and source position of each position in an epoch."""
    cursors = [Cursor(key) for key in range(len(dataset_sizes))]
    interleave = Interleave(dataset_sizes, element_counts, lane_count, 0, cursors, epoch, is_legacy=False)
    elements = [None] * sum(element_counts)
    for mapped in interleave.map_positions(np.arange(len(elements))):
        for slot, position in zip(mapped.slots, mapped.positions, strict=True):
            elements[slot] = (mapped.dataset_index, mapped.source_epoch.index, position)
    return elements


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 70)), min_size=1, max_size=4), st.integers(1, 7))
def test_each_datasets_source_epochs_continue_across_epochs(datasets, lane_count):
    dataset_sizes, element_counts = zip(*datasets, strict=True)
    if not sum(element_counts):
        return
    elements = flatten(list_epoch(dataset_sizes, element_counts, lane_count, epoch) for epoch in range(3))
    expected = [
        (dataset_index, *divmod(position, size))
        for dataset_index, (size, element_count) in enumerate(datasets)
        for position in range(3 * element_count)
    ]
    assert sorted(elements) == expected


def test_proportions_hold_in_any_50_consecutive_elements():
    element_counts = allocate_counts([0.6, 0.3, 0.1], 3000)
    dataset_indices = [index for index, *_ in list_epoch([500, 700, 4000], element_counts, 1, 0)]
    for start in range(len(dataset_indices) - 50):
        counts = Counter(dataset_indices[start : start + 50])
        assert all(abs(counts[index] - expected) <= 2 for index, expected in enumerate((30, 15, 5)))


@pytest.mark.parametrize("lane_count", [2, 3, 8, 32, 34, 256])
@pytest.mark.parametrize("weights", [(0.7, 0.2, 0.1), (0.9, 0.099, 0.001), (1 / 12,) * 12])
def test_proportions_hold_in_every_global_step_and_every_batch(weights, lane_count):
    """The bounds are empirical. Independent draws would have a deviation of 15 in a step of 1,024."""
    element_counts = allocate_counts(weights, 20_003)
    elements = list_epoch([500] * len(weights), element_counts, lane_count, 0)
    dataset_indices = np.array([index for index, *_ in elements])
    for batch_size in (1, 4, 32):
        step_count = len(elements) // (lane_count * batch_size)
        steps = np.resize(dataset_indices, (step_count, batch_size, lane_count))
        for dataset_index, weight in enumerate(weights):
            batch_counts = (steps == dataset_index).sum(1)
            assert np.abs(batch_counts - weight * batch_size).max() < 4
            assert np.abs(batch_counts.sum(1) - weight * batch_size * lane_count).max() < 6


@given(st.integers(100, 10**12), st.integers(2, 1024))
@example(588, 23)
def test_rotation_is_even_along_a_lane_of_any_length(length, lane_count):
    pattern = RotationPattern([length // 2, length - length // 2], 0, lane_count)
    preceding_counts = [pattern.count_before(index)[0] for index in range(0, 97, 32)]
    assert np.abs(np.diff(preceding_counts) - 16).max() <= 4


@given(st.lists(st.integers(0, 900), min_size=1, max_size=5).filter(any), st.integers(1, 40), st.data())
def test_rotation_gives_any_indices_the_ranks_that_enumeration_gives(counts, lane_count, data):
    pattern = RotationPattern(counts, data.draw(st.integers(0, lane_count - 1)), lane_count)
    dataset_indices = np.empty(sum(counts), int)
    for dataset_index, selection, _ in pattern.assign(np.arange(sum(counts))):
        dataset_indices[selection] = dataset_index
    indices = np.array(data.draw(st.lists(st.integers(0, sum(counts) - 1), min_size=1, max_size=9)))
    assert pattern.count_before(sum(counts)) == counts
    for dataset_index, selection, preceding in pattern.assign(indices):
        assert (dataset_indices[indices[selection]] == dataset_index).all()
        expected = [
            np.count_nonzero(dataset_indices[:index] == dataset_index) for index in indices[selection]
        ]
        assert preceding.tolist() == expected


def test_rotation_is_exact_in_a_lane_of_a_trillion_elements():
    counts = [7 * 10**11 + 1, 2 * 10**11, 10**11]
    pattern, start = RotationPattern(counts, 5, 1024), sum(counts) - 1000
    for dataset_index, _, preceding in pattern.assign(np.arange(start, sum(counts))):
        assert preceding.tolist() == list(
            range(pattern.count_before(start)[dataset_index], counts[dataset_index])
        )
