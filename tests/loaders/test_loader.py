"""`StreamingDataLoader`: the order of rows within and between epochs."""

from itertools import islice

import pytest

from shardmill.errors import UsageError
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from tests.loaders.numbered_rows import ROW_COUNT, open_shuffled
from tests.support.loading import collect_ids, flatten, write_numbered_dataset


def test_unshuffled_epoch_is_in_source_order(dataset_url):
    loader = StreamingDataLoader(StreamingDataset(write_numbered_dataset(dataset_url, 100)), batch_size=32)
    assert len(loader) == 4
    assert collect_ids(loader) == [list(range(start, min(start + 32, 100))) for start in range(0, 100, 32)]


def test_each_epoch_is_a_new_permutation_of_the_rows(dataset_url):
    loader = StreamingDataLoader(open_shuffled(write_numbered_dataset(dataset_url, ROW_COUNT)), batch_size=16)
    first_epoch, second_epoch = flatten(collect_ids(loader)), flatten(collect_ids(loader))
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(ROW_COUNT))
    assert first_epoch != second_epoch
    loader.set_epoch(0)
    assert flatten(collect_ids(loader)) == first_epoch


def test_order_depends_on_seed_but_not_on_batch_size_or_columns(numbered_url):
    def read_order(batch_size, **options):
        return flatten(collect_ids(StreamingDataLoader(open_shuffled(numbered_url, **options), batch_size)))

    assert read_order(7) == read_order(50) == read_order(7, columns=["id"]) != read_order(7, seed=1)


def test_reading_exactly_len_batches_completes_the_epoch(numbered_url):
    loader = StreamingDataLoader(open_shuffled(numbered_url), batch_size=16)
    list(islice(loader, len(loader)))
    assert loader.epoch == 1


@pytest.mark.parametrize(
    "name", ["batch_size", "collate_fn", "dataset", "device", "drop_last", "num_workers"]
)
def test_assigning_an_option_raises(numbered_url, name):
    loader = StreamingDataLoader(StreamingDataset(numbered_url), 8)
    with pytest.raises(AttributeError, match=f"{name} is read-only"):
        setattr(loader, name, 16)
    assert loader.batch_size == len(next(iter(loader))["id"]) == 8


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", "device is 'gpu'"), ("cuda:99", "finds . cuda devices")]
)
def test_a_device_that_does_not_exist_raises_at_construction(numbered_url, device, message):
    with pytest.raises(UsageError, match=message):
        StreamingDataLoader(StreamingDataset(numbered_url), 8, device=device)
