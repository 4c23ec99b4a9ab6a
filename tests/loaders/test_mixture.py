"""`Mixture`: weights, repeats and options."""

import threading
from collections import Counter
from functools import partial
from itertools import islice

import pytest

from shardmill.errors import UsageError
from shardmill.format import version
from shardmill.loaders import Mixture, Pack, StreamingDataLoader, StreamingDataset
from tests.loaders import mixtures
from tests.loaders.mixtures import make_mixture
from tests.support.datasets import publish_tables
from tests.support.loading import collect_ids, flatten, make_rank_loaders, run_steps, write_numbered_dataset

pytestmark = pytest.mark.integration


def test_dataset_column_holds_the_dataset_index_of_each_row(mixture_urls):
    for batch in StreamingDataLoader(
        make_mixture(mixture_urls, {0: 1, 1: 1, 2: 1}, dataset_column="from"), 16
    ):
        assert batch["from"].tolist() == (batch["id"] // 1000).tolist()
    assert all(
        row["from"] == row["id"] // 1000
        for row in make_mixture(mixture_urls, {0: 1, 1: 1}, dataset_column="from")
    )
    with pytest.raises(UsageError, match="a column already"):
        make_mixture(mixture_urls, {0: 1}, dataset_column="id")


@pytest.fixture
def mixture_factory(tmp_path):
    urls = [
        write_numbered_dataset(tmp_path / "large", 301),
        write_numbered_dataset(tmp_path / "small", 43, first_id=1000),
    ]
    datasets = [StreamingDataset(url, version=1, shuffle=True, shuffle_buffer="8kB") for url in urls]
    return partial(Mixture, datasets)


def test_repeats_yield_each_row_exactly_that_often_across_a_resume(mixture_factory):
    make_dataset = partial(mixture_factory, repeats=[1, 3])
    steps_before = list(run_steps(make_rank_loaders(make_dataset, 2, 8)))[:9]
    steps_after = run_steps(make_rank_loaders(make_dataset, 5, 3, steps_before[-1][1]))
    yield_counts = Counter(flatten(flatten(batches for batches, _ in [*steps_before, *steps_after])))
    assert yield_counts == dict.fromkeys(range(301), 1) | dict.fromkeys(range(1000, 1043), 3)


def test_weights_hold_in_every_batch_of_every_rank(mixture_factory):
    loaders = make_rank_loaders(partial(mixture_factory, weights=[3, 1], epoch_size=480), 3, 16)
    assert len(loaders[0]) == 10
    min_rows, max_rows = 3, 5  # A quarter of a batch of 16, plus or minus one row of rounding.
    for batch in flatten(batches for batches, _ in run_steps(loaders)):
        assert min_rows <= sum(row_id >= 1000 for row_id in batch) <= max_rows


def test_undersampled_dataset_is_exhausted_before_any_row_repeats(mixture_factory):
    loader = StreamingDataLoader(mixture_factory(weights=[1, 1], epoch_size=86), 10)
    large_dataset_ids = [row_id for _ in range(7) for row_id in flatten(collect_ids(loader)) if row_id < 1000]
    assert sorted(large_dataset_ids) == list(range(301))


def test_options_are_inherited_from_the_datasets_unless_they_conflict(tmp_path):
    urls = [
        write_numbered_dataset(tmp_path / "a", 50),
        publish_tables(tmp_path / "b", {"id": [0.5], "other": [1]}),
    ]
    datasets = [
        StreamingDataset(url, columns=["id"], seed=seed, shuffle=True) for seed, url in enumerate(urls)
    ]
    with pytest.raises(UsageError, match="seed is 0 in one dataset and 1 in another"):
        Mixture(datasets)
    ids = [row["id"] for row in Mixture(datasets, seed=3)]
    assert sorted(ids) == [0, 0.5, *range(1, 50)]
    assert [row_id for row_id in ids if row_id != 0.5] != list(range(50))
    with pytest.raises(UsageError, match="columns="):
        Mixture([StreamingDataset(url) for url in urls])


@pytest.mark.parametrize(
    "options",
    [{"weights": [1]}, {"weights": [0, 0]}, {"repeats": [1, -1]}, {"repeats": [1, 1], "epoch_size": 5}],
)
def test_invalid_weights_or_repeats_raise(mixture_factory, options):
    with pytest.raises(UsageError, match=r"weights|repeats"):
        mixture_factory(**options)


@pytest.mark.parametrize("world_size", [2, 32])
def test_every_global_step_has_the_proportions_also_after_a_resume(mixture_urls, world_size):
    """Each of the two lane lengths may round a dataset's count by one row, and its arc by another."""
    weights = {0: 0.7, 1: 0.2, 2: 0.1}
    make_dataset = partial(mixtures.make_mixture, mixture_urls, weights, epoch_size=330)
    steps = list(islice(run_steps(make_rank_loaders(make_dataset, world_size, 32 // world_size)), 4))
    steps += islice(run_steps(make_rank_loaders(make_dataset, 8, 4, steps[-1][1])), 5)
    for batches, _ in steps:
        counts = Counter(row_id // 1000 for row_id in flatten(batches))
        assert [counts[index] for index in weights] == pytest.approx([22.4, 6.4, 3.2], abs=3)


@pytest.mark.parametrize("pack", [None, Pack("tokens", 2)], ids=["rows", "packed"])
def test_manifests_are_read_concurrently_and_once_for_each_version(tmp_path, monkeypatch, pack):
    urls = [publish_tables(tmp_path / name, {"tokens": [[1, 2], [3, 4]]}) for name in "abc"]
    datasets = [StreamingDataset(url, pack=pack) for url in urls * 2]
    barrier, read_urls, read_manifests = threading.Barrier(len(urls)), [], version.read_manifests

    def read_with_other_datasets(store, *arguments):
        read_urls.append(store.url)
        barrier.wait(timeout=30)
        return read_manifests(store, *arguments)

    monkeypatch.setattr(version, "read_manifests", read_with_other_datasets)
    StreamingDataLoader(Mixture(datasets))
    reads_per_version = 2 if pack else 1  # Packing also reads the statistics.
    assert sorted(read_urls) == sorted(urls * reads_per_version)
