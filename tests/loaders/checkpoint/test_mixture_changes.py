"""Resuming a `Mixture` with different datasets, weights or world size."""

from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import ShardmillError
from tests.loaders.mixtures import MIXTURE_ROW_COUNTS, make_mixture_loaders
from tests.support.loading import collect_ids, flatten, run_steps

pytestmark = pytest.mark.integration

STAGES = st.tuples(
    st.dictionaries(st.integers(0, 2), st.integers(1, 5), min_size=1), st.integers(1, 4), st.integers(1, 14)
)

MAX_BOUNDARY_ROWS = 2 * 4
"""Two rows for each of at most 4 lanes: a lane may start a source epoch before another ends the last."""


def run_steps_across_epochs(loaders):
    while True:
        yield from run_steps(loaders)


@settings(max_examples=40)
@given(st.lists(STAGES, min_size=3, max_size=4))
def test_no_row_repeats_before_its_dataset_is_exhausted_across_any_changes(mixture_urls, stages):
    state, yield_counts = None, Counter()
    for weights, world_size, step_count in stages:
        loaders = make_mixture_loaders(mixture_urls, weights, world_size, state)
        for batches, state in islice(run_steps_across_epochs(loaders), step_count):  # noqa: B007
            yield_counts.update(flatten(batches))
            for dataset_index, row_count in MIXTURE_ROW_COUNTS.items():
                row_yield_counts = [
                    yield_counts[1000 * dataset_index + row_index] for row_index in range(row_count)
                ]
                assert (
                    sum(count > min(row_yield_counts) + 1 for count in row_yield_counts) < MAX_BOUNDARY_ROWS
                )
                assert sum(row_yield_counts) > row_count - MAX_BOUNDARY_ROWS or max(row_yield_counts) <= 1
        assert loaders[0].stats()["rows_repeated"] == 0


def test_two_changes_of_weights_and_world_size_exhaust_each_dataset_exactly(mixture_urls):
    state, yielded_ids = None, []
    for weights, world_size, step_count in [
        ({0: 3, 1: 1}, 3, 4),
        ({1: 1, 2: 1}, 2, 3),
        ({2: 1, 0: 1, 1: 2}, 1, 200),
    ]:
        steps = list(
            islice(
                run_steps_across_epochs(make_mixture_loaders(mixture_urls, weights, world_size, state)),
                step_count,
            )
        )
        yielded_ids, state = yielded_ids + flatten(flatten(batches for batches, _ in steps)), steps[-1][1]
    for dataset_index in (0, 1):
        row_indices = [
            row_id - 1000 * dataset_index for row_id in yielded_ids if row_id // 1000 == dataset_index
        ]
        assert sorted(row_indices[: MIXTURE_ROW_COUNTS[dataset_index]]) == list(
            range(MIXTURE_ROW_COUNTS[dataset_index])
        )


def test_state_saved_after_a_change_resumes_with_the_same_batches(mixture_urls):
    *_, (_, state) = islice(run_steps(make_mixture_loaders(mixture_urls, {0: 3, 1: 1}, 3, None)), 3)
    steps = list(
        islice(run_steps_across_epochs(make_mixture_loaders(mixture_urls, {0: 1, 1: 1}, 2, state)), 25)
    )
    for step_count in (1, 9, 10, 11):
        resumed = make_mixture_loaders(mixture_urls, {0: 1, 1: 1}, 2, steps[step_count - 1][1], strict=True)
        assert list(islice(run_steps_across_epochs(resumed), 25 - step_count)) == steps[step_count:]


@pytest.mark.parametrize("has_read", [False, True])
def test_changed_mixture_resumes_in_the_epoch_that_the_trainer_sets(mixture_urls, has_read):
    *_, (_, state) = islice(
        run_steps_across_epochs(make_mixture_loaders(mixture_urls, {0: 3, 1: 1}, 1, None)), 45
    )
    [reference], [renumbered] = (make_mixture_loaders(mixture_urls, {0: 1, 1: 1}, 1, state) for _ in range(2))
    if has_read:
        list(renumbered)
    for epoch in range(3):
        renumbered.set_epoch(epoch)
        assert collect_ids(renumbered) == collect_ids(reference)


def test_strict_resume_error_names_the_weights_and_the_strict_parameter(mixture_urls):
    state = make_mixture_loaders(mixture_urls, {0: 3, 1: 1}, 1, None)[0].state_dict()
    with pytest.raises(
        ShardmillError, match=r"weights are \[0.75, 0.25\] .* but \[0.5, 0.5\] .*strict=False"
    ):
        make_mixture_loaders(mixture_urls, {0: 1, 1: 1}, 1, state, strict=True)
    with pytest.raises(ShardmillError, match=r"2 datasets in the state, but 1 here.*strict=False"):
        make_mixture_loaders(mixture_urls, {0: 1}, 1, state, strict=True)
