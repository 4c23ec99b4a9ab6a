"""Iterating over a dataset's rows under PyTorch's `DataLoader`."""

import pytest
from torch.utils.data import DataLoader

from shardmill.errors import UsageError
from tests.loaders.numbered_rows import open_shuffled_version_1
from tests.support.loading import collect_ids, flatten, write_numbered_dataset

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "multiprocessing_context": "fork"},
        {"num_workers": 3, "multiprocessing_context": "fork", "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "forkserver", "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=["none", "fork", "persistent", "forkserver", "spawn"],
)
def test_each_epoch_yields_every_row_once_in_a_new_order(bucket, s3_endpoint, options):
    # The endpoint is explicit: a fork server may have copied the environment before the S3 server started.
    dataset = open_shuffled_version_1(
        write_numbered_dataset(f"{bucket}/data", 203), storage_options={"endpoint_url": s3_endpoint}
    )
    assert dataset[0]["id"] == 0  # The parent has open connections when the workers start.
    loader = DataLoader(dataset, batch_size=16, **options)
    first_epoch, second_epoch = flatten(collect_ids(loader)), flatten(collect_ids(loader))
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(203))
    assert first_epoch != second_epoch
    dataset.set_epoch(0)
    assert flatten(collect_ids(loader)) == first_epoch


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("row_count", "worker_count"), [(100, 2), (100, 3), (97, 3), (20, 3)])
def test_workers_yield_len_batches_and_only_the_last_is_partial(tmp_path, row_count, worker_count, drop_last):
    loader = DataLoader(
        open_shuffled_version_1(write_numbered_dataset(tmp_path, row_count), batch_size=16),
        16,
        num_workers=worker_count,
        drop_last=drop_last,
    )
    batches = collect_ids(loader)
    assert len(batches) == len(loader)
    assert (
        len(set(flatten(batches)))
        == len(flatten(batches))
        == (row_count - row_count % 16 if drop_last else row_count)
    )


def test_drop_last_on_the_dataset_requires_a_batch_size(tmp_path):
    url = write_numbered_dataset(tmp_path, 100)
    dataset = open_shuffled_version_1(url, drop_last=True, batch_size=16)
    assert len(flatten(collect_ids(DataLoader(dataset, 16)))) == 96
    with pytest.raises(UsageError, match="Give the dataset a batch_size"):
        list(open_shuffled_version_1(url, drop_last=True))
