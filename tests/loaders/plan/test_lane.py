import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardmill.loaders.plan.arrays import scale_exact
from shardmill.loaders.plan.hashing import generate_permutation
from shardmill.loaders.plan.lane import Lane
from shardmill.loaders.plan.lane_assignment import LaneAssignment, ShuffleOrder
from shardmill.offsets import compute_prefix_sums

ELEMENT_COUNTS = st.lists(st.integers(0, 40), min_size=1, max_size=80).filter(any)


@given(ELEMENT_COUNTS, st.integers(1, 100), st.data())
def test_a_lane_yields_each_element_once_and_supports_random_access(element_counts, width, data):
    fragment_starts = compute_prefix_sums(element_counts)
    start = data.draw(st.integers(0, fragment_starts[-1] - 1))
    stop = data.draw(st.integers(start + 1, fragment_starts[-1]))

    def locate_elements(lane_indices):
        fragments, element_indices = Lane(fragment_starts, start, stop, width, seed=1).locate(lane_indices)
        return fragment_starts[fragments] + element_indices

    elements = locate_elements(np.arange(stop - start))
    assert sorted(elements) == list(range(start, stop))

    sampled_indices = np.array(sorted(data.draw(st.sets(st.integers(0, stop - start - 1), min_size=1))))
    assert locate_elements(sampled_indices).tolist() == elements[sampled_indices].tolist()


@given(ELEMENT_COUNTS, st.integers(1, 100))
def test_a_lane_reads_elements_in_order_from_a_bounded_number_of_fragments(element_counts, width):
    fragment_starts = compute_prefix_sums(element_counts)
    lane = Lane(fragment_starts, 0, fragment_starts[-1], width, seed=2)
    yielded_counts = [0] * len(element_counts)
    for lane_index in range(fragment_starts[-1]):
        [fragment], [element_index] = lane.locate(np.array([lane_index]))
        assert element_index == yielded_counts[fragment]
        yielded_counts[fragment] += 1
        open_fragments = lane.get_open_fragments()
        assert fragment in open_fragments
        # A round lasts at most a sixteenth of the width, and that many more fragments open during it.
        assert len(open_fragments) <= width + width // 16
        assert yielded_counts[: open_fragments.start] == element_counts[: open_fragments.start]


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=60), st.integers(1, 5000))
def test_the_open_fragments_fit_in_the_buffer_unless_one_exceeds_it(fragment_nbytes, buffer_size):
    fragment_nbytes = np.array(fragment_nbytes)
    order = ShuffleOrder(shuffle=True, seed=3, lane_count=1, buffer_size=buffer_size)
    assignment = LaneAssignment(np.full(len(fragment_nbytes), 3), fragment_nbytes, order)
    lane = assignment.create_lane(0)
    for lane_index in range(assignment.element_count):
        lane.locate(np.array([lane_index]))
        open_nbytes = fragment_nbytes[assignment.fragment_ids[lane.get_open_fragments()]]
        assert len(open_nbytes) == 1 or open_nbytes[: -(len(open_nbytes) // 16) or None].sum() <= buffer_size


def test_with_the_default_buffer_batches_have_80_percent_of_a_full_shuffles_classes():
    block_count, rows_per_block, class_count = 4000, 100, 1000
    order = ShuffleOrder(shuffle=True, seed=4, lane_count=1, buffer_size=640 * 2**20)
    assignment = LaneAssignment(np.full(block_count, rows_per_block), np.full(block_count, 2**20), order)
    fragments, _ = assignment.create_lane(0).locate(np.arange(assignment.element_count))
    labels = assignment.fragment_ids[fragments] * class_count // block_count
    batches = labels[: assignment.element_count // 256 * 256].reshape(-1, 256)
    distinct_counts = np.array([len(set(batch)) for batch in batches])
    full_shuffle_count = class_count * (1 - (1 - 1 / class_count) ** 256)
    for consecutive_counts in np.array_split(distinct_counts, 50):
        assert consecutive_counts.mean() > 0.8 * full_shuffle_count


def test_a_permutation_distributes_each_value_uniformly():
    permutations = np.array([generate_permutation(5, seed) for seed in range(5000)])
    frequencies = np.array([np.bincount(column) for column in permutations.T])
    # Each frequency is binomial with a standard deviation of 28, so the bound is about four of those.
    assert np.abs(frequencies - 1000).max() < 120


@given(st.lists(st.integers(0, 10**13), min_size=1), st.integers(1, 10**13), st.data())
def test_scaling_is_exact_when_the_product_overflows_64_bits(values, denominator, data):
    numerator = data.draw(st.integers(0, denominator))
    expected = [value * numerator // denominator for value in values]
    assert scale_exact(np.array(values), numerator, denominator).tolist() == expected
