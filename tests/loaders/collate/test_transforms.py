"""`transform` and `collate_fn`: random state and errors."""

import random
from functools import partial

import numpy as np
import pytest
import torch

from shardmill.errors import ShardmillError
from shardmill.loaders import StreamingDataLoader
from tests.loaders.numbered_rows import ROW_COUNT, add_row_noise, open_shuffled
from tests.support.loading import flatten, make_rank_loaders, run_steps

pytestmark = pytest.mark.integration


def test_random_transform_repeats_after_a_resume_and_differs_between_rows_and_epochs(numbered_url):
    def collect_noise_by_id(loaders):
        return {
            row_id: noise
            for loader in loaders
            for batch in loader
            for row_id, noise in zip(batch["id"].tolist(), batch["noise"].tolist(), strict=True)
        }

    make_dataset = partial(open_shuffled, numbered_url, transform=add_row_noise)
    _, state = next(run_steps(make_rank_loaders(make_dataset, 1, 50)))
    loaders = make_rank_loaders(make_dataset, 1, 50)
    first_epoch, second_epoch = collect_noise_by_id(loaders), collect_noise_by_id(loaders)
    assert collect_noise_by_id(make_rank_loaders(make_dataset, 3, 7, state)).items() < first_epoch.items()
    assert len({*first_epoch.values(), *second_epoch.values()}) == 2 * ROW_COUNT


def draw_random_value(rows):
    return random.random() + np.random.rand() + torch.rand(()).item()


def test_random_collate_fn_varies_with_step_epoch_rank_and_seed_but_not_worker_count(numbered_url):
    def collect_draws(seed, worker_count):
        loaders = make_rank_loaders(
            partial(open_shuffled, numbered_url, seed=seed),
            2,
            50,
            collate_fn=draw_random_value,
            num_workers=worker_count,
        )
        return flatten(list(loader) + list(loader) for loader in loaders)

    assert collect_draws(0, worker_count=2) == collect_draws(0, worker_count=0)
    assert len({*collect_draws(0, worker_count=2), *collect_draws(1, worker_count=2)}) == 2 * 2 * 2 * 3


def test_transforms_preserve_the_global_random_state(numbered_url):
    def draw_after(action):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        action()
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert draw_after(
        lambda: list(StreamingDataLoader(open_shuffled(numbered_url, transform=add_row_noise), 50))
    ) == draw_after(list)


def fail_on_row_100(row):
    return {"inverse": 1 / (row["id"] - 100)}


@pytest.mark.parametrize("worker_count", [0, 2])
def test_transform_error_names_the_row_and_its_source(numbered_url, worker_count):
    loader = StreamingDataLoader(
        open_shuffled(numbered_url, transform=fail_on_row_100), 16, num_workers=worker_count
    )
    with pytest.raises(
        ShardmillError, match=r"index 100 \(row 31 from source-1-1\): transform .* ZeroDivision"
    ):
        list(loader)
