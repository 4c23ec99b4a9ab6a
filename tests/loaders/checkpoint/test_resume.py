"""`state_dict` and `load_state_dict` of `StreamingDataLoader`."""

import json
from functools import partial

import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import ShardmillError
from shardmill.loaders import StreamingDataLoader
from tests.loaders.numbered_rows import ROW_COUNT, open_shuffled
from tests.support.loading import collect_ids, flatten, make_rank_loaders, run_steps, write_numbered_dataset

pytestmark = pytest.mark.integration

MAX_STATE_BYTES = 600
"""A state holds settings and a position, and no row ids: those of 211 rows alone take over 900 bytes."""


@settings(max_examples=8)
@given(st.integers(1, 4), st.integers(8, 20), st.integers(1, 4), st.integers(2, 30), st.booleans())
def test_resume_from_every_step_on_any_world_size_and_batch_size_yields_the_remaining_rows(
    numbered_url, world_size, batch_size, resumed_world_size, resumed_batch_size, shuffle
):
    make_dataset = partial(open_shuffled, numbered_url, shuffle=shuffle)
    steps = list(run_steps(make_rank_loaders(make_dataset, world_size, batch_size)))
    assert sorted(flatten(flatten(batches for batches, _ in steps))) == list(range(ROW_COUNT))
    for step_count, (_, state) in enumerate(steps[:-1], 1):
        remaining_steps = [batches for batches, _ in steps[step_count:]]
        assert [
            batches
            for batches, _ in run_steps(make_rank_loaders(make_dataset, world_size, batch_size, state))
        ] == remaining_steps
        loaders = make_rank_loaders(make_dataset, resumed_world_size, resumed_batch_size, state)
        resumed_ids = flatten(flatten(collect_ids(loader) for loader in loaders))
        assert set(resumed_ids) >= set(flatten(flatten(remaining_steps)))
        assert (
            len(resumed_ids) == len(flatten(flatten(remaining_steps))) + loaders[0].stats()["rows_repeated"]
        )


def test_lane_count_returns_to_the_world_size_after_a_resumed_epoch(numbered_url):
    make_dataset = partial(open_shuffled, numbered_url)
    _, state = next(run_steps(make_rank_loaders(make_dataset, 3, 8)))
    resumed, fresh = make_rank_loaders(make_dataset, 2, 8, state), make_rank_loaders(make_dataset, 2, 8)
    list(run_steps(resumed))
    for loader in fresh:
        loader.set_epoch(1)
    assert list(run_steps(resumed)) == list(run_steps(fresh))


def test_state_from_the_end_of_an_epoch_resumes_in_the_next_epoch(numbered_url):
    loader = StreamingDataLoader(open_shuffled(numbered_url), batch_size=16)
    list(loader)
    state, next_epoch_ids = loader.state_dict(), collect_ids(loader)
    [resumed] = make_rank_loaders(partial(open_shuffled, numbered_url), 1, 16, state)
    assert collect_ids(resumed) == next_epoch_ids

    resumed.load_state_dict(state)
    resumed.set_epoch(0)  # A training loop that saved its epoch index at the last step does this.
    assert collect_ids(resumed) == []
    assert collect_ids(resumed) == next_epoch_ids


def test_set_epoch_to_the_resumed_epoch_keeps_the_position(numbered_url):
    (_, state), *remaining_steps = run_steps(make_rank_loaders(partial(open_shuffled, numbered_url), 1, 50))
    [resumed] = make_rank_loaders(partial(open_shuffled, numbered_url), 1, 50, state)
    resumed.set_epoch(0)
    assert resumed.state_dict() == state
    assert collect_ids(resumed) == flatten(batches for batches, _ in remaining_steps)
    assert len(json.dumps(state)) < MAX_STATE_BYTES


def test_state_keeps_its_version_and_shuffle_buffer_size_after_an_append(tmp_path):
    url = write_numbered_dataset(tmp_path, 100)
    (_, state), *remaining_steps = run_steps(make_rank_loaders(partial(open_shuffled, url), 1, 10))
    write_numbered_dataset(url, 50, first_id=100)
    [resumed] = make_rank_loaders(partial(open_shuffled, url, shuffle_buffer="1MB"), 1, 10, state)
    assert collect_ids(resumed) == flatten(batches for batches, _ in remaining_steps)
    assert (resumed.dataset.version, len(resumed.dataset)) == (1, 100)
    with pytest.raises(ShardmillError, match="version is 1 in the state, but 2 here"):
        make_rank_loaders(partial(open_shuffled, url, version=2), 1, 10, state)


def test_mismatched_state_raises_with_the_saved_and_current_values(numbered_url, tmp_path):
    even, odd = (pc.bit_wise_and(pc.field("id"), 1) == bit for bit in (0, 1))
    state = StreamingDataLoader(open_shuffled(numbered_url, filter=even), 4).state_dict()
    other_url = write_numbered_dataset(tmp_path, ROW_COUNT)
    for dataset, message in [
        (open_shuffled(numbered_url, filter=even, seed=7), "seed is 0 in the state, but 7 here"),
        (open_shuffled(numbered_url, filter=odd), r"== 0\) in the state, but .*== 1\) here"),
        (open_shuffled(numbered_url), "in the state, but all rows here"),
        (open_shuffled(other_url, filter=even), f"{numbered_url} .* in the state, but {other_url} "),
    ]:
        with pytest.raises(ShardmillError, match=message):
            StreamingDataLoader(dataset, 4).load_state_dict(state)
    with pytest.raises(ShardmillError, match="no state from a shardmill loader"):
        StreamingDataLoader(open_shuffled(numbered_url), 4).load_state_dict({"epoch": 1})
    with pytest.raises(ShardmillError, match="format 4"):
        StreamingDataLoader(open_shuffled(numbered_url), 4).load_state_dict(state | {"format": 4})
