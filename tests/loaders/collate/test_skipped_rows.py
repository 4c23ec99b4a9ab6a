"""`on_error="skip"`: rows whose decoder or transform raises."""

import json
from functools import partial
from itertools import islice

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shardmill.errors import ShardmillError
from shardmill.loaders import DecodeImage, StreamingDataLoader, StreamingDataset
from tests.support.datasets import publish_tables
from tests.support.loading import collect_ids, flatten, make_rank_loaders, run_steps
from tests.support.media import make_solid_jpeg

pytestmark = pytest.mark.integration

FAILING_IDS = {0, 1, 2, 3, 17, 39}
VALID_IDS = [n for n in range(40) if n not in FAILING_IDS]


@pytest.fixture(scope="module")
def make_dataset(tmp_path_factory):
    columns = {"id": range(40), "__key__": [f"k{n}" for n in range(40)]}
    columns["jpg"] = [b"broken" if n in FAILING_IDS - {17} else make_solid_jpeg(n) for n in range(40)]
    url = publish_tables(tmp_path_factory.mktemp("skipping"), columns, block_bytes=4096)
    return partial(
        StreamingDataset,
        url,
        version=1,
        decode={"jpg": DecodeImage(4)},
        transform=fail_on_row_17,
        on_error="skip",
    )


def fail_on_row_17(row):
    return row | {"inverse": 1 / (row["id"] - 17)}


@pytest.mark.parametrize("worker_count", [0, 2])
def test_failed_rows_are_skipped_logged_and_counted(make_dataset, worker_count, caplog):
    loader = StreamingDataLoader(make_dataset(), 8, num_workers=worker_count)
    batches = list(loader)
    assert (
        flatten(collect_ids(batches))
        == flatten(batch["jpg"][:, 0, 0, 0].tolist() for batch in batches)
        == VALID_IDS
    )
    assert loader.stats()["rows_skipped"] == len(caplog.messages) == len(FAILING_IDS)
    assert (
        'index 17 (row 18 from source-1-0), key "k17": transform failed with ZeroDivisionError' in caplog.text
    )


def test_every_column_skips_the_same_rows_without_a_transform(make_dataset):
    for batch in StreamingDataLoader(make_dataset(transform=None), 8):
        assert (
            batch["id"].tolist()
            == batch["jpg"][:, 0, 0, 0].tolist()
            == [int(key[1:]) for key in batch["__key__"]]
        )


@pytest.mark.parametrize("batch_size", [1, 2])
def test_ranks_keep_equal_steps_and_resume_when_an_entire_batch_fails(make_dataset, batch_size):
    loaders = make_rank_loaders(make_dataset, 2, batch_size)
    steps = list(run_steps(loaders))
    assert len(steps) == len(loaders[0])
    yielded_ids = flatten(flatten(batches for batches, _ in steps))
    assert set(yielded_ids) == set(VALID_IDS)
    assert len(yielded_ids) - len(VALID_IDS) == sum(loader.stats()["rows_repeated"] for loader in loaders)
    assert list(run_steps(make_rank_loaders(make_dataset, 2, batch_size, steps[0][1]))) == steps[1:]


@pytest.mark.parametrize("transform", [None, fail_on_row_17])
def test_drop_last_and_pad_last_keep_the_batch_size(make_dataset, transform):
    make_transformed_dataset = partial(make_dataset, transform=transform)
    assert {
        len(batch["jpg"]) for batch in StreamingDataLoader(make_transformed_dataset(), 3, drop_last=True)
    } == {3}
    batches = list(StreamingDataLoader(make_transformed_dataset(), 3, pad_last=True))
    assert {len(batch["jpg"]) for batch in batches} == {3}
    unpadded_ids = flatten(batch["id"][batch["__valid__"]].tolist() for batch in batches)
    assert unpadded_ids == (VALID_IDS if transform else sorted([*VALID_IDS, 17]))


def test_skipping_can_be_enabled_on_resume_after_an_error(make_dataset):
    loader, yielded_ids = StreamingDataLoader(make_dataset(on_error="raise", shuffle=True), 2), []
    with pytest.raises(ShardmillError, match='set on_error="skip"'):
        yielded_ids.extend(batch["id"].tolist() for batch in loader)
    resumed = StreamingDataLoader(make_dataset(shuffle=True), 2)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert yielded_ids + collect_ids(resumed) == collect_ids(
        StreamingDataLoader(make_dataset(shuffle=True), 2)
    )


def test_too_many_failed_rows_raise(make_dataset):
    with pytest.raises(ShardmillError, match="6 failed rows of 40 in this pass, and the limit is 5"):
        list(StreamingDataLoader(make_dataset(max_skipped=5), 8))
    with pytest.raises(ShardmillError, match="from all over the dataset failed too"):
        list(StreamingDataLoader(make_dataset(transform=lambda row: row["misspelt"]), 8))


def test_rows_are_skipped_under_a_plain_dataloader(make_dataset):
    assert flatten(collect_ids(DataLoader(make_dataset(), 4))) == VALID_IDS
    ids_by_rank = [
        flatten(collect_ids(DataLoader(make_dataset(rank=rank, world_size=2), 4))) for rank in range(2)
    ]
    assert ([len(ids) for ids in ids_by_rank], set(flatten(ids_by_rank))) == ([20, 20], set(VALID_IDS))
    with pytest.raises(ShardmillError, match="index 17"):
        make_dataset()[17]


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_stateful_dataloader_resumes_after_skipped_rows(make_dataset):
    loader, resumed = (StatefulDataLoader(make_dataset(), 4) for _ in range(2))
    yielded_ids = collect_ids(islice(loader, 4))
    resumed.load_state_dict(loader.state_dict())
    assert flatten(yielded_ids + collect_ids(resumed)) == VALID_IDS
