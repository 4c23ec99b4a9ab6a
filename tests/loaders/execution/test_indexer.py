"""The seeds of rows that are read by index."""

import random

import pytest
from torch.utils.data import ConcatDataset, DataLoader, random_split

from shardmill.loaders import DecodeImage, StreamingDataset
from tests.support.datasets import publish_tables
from tests.support.media import encode_image, make_pixels

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:This DataLoader will create")]


def add_noise(row):
    return {"noise": random.random(), "crop": hash(row["jpg"].numpy().tobytes()) % 2**60}


@pytest.fixture
def dataset(tmp_path):
    url = publish_tables(tmp_path, {"jpg": [encode_image(make_pixels(64, 48), "JPEG")] * 12})
    return StreamingDataset(url, decode={"jpg": DecodeImage(8, crop="random")}, transform=add_noise)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent workers"],
)
@pytest.mark.parametrize("wrapper", ["Subset", "ConcatDataset"])
def test_a_samplers_epochs_draw_new_augmentations(dataset, wrapper, options):
    subset = random_split(dataset, [8, 4])[0]
    wrapped = subset if wrapper == "Subset" else ConcatDataset([subset])
    start_method = {"multiprocessing_context": "fork"} if options else {}
    loader = DataLoader(wrapped, batch_size=4, shuffle=wrapper == "Subset", **options, **start_method)
    batches = [batch for _ in range(3) for batch in loader]
    for name in ("noise", "crop"):
        assert len({value for batch in batches for value in batch[name].tolist()}) == 3 * 8


def test_a_rows_first_read_in_an_epoch_matches_the_pass_and_set_epoch_repeats_it(dataset):
    dataset.set_epoch(3)
    assert dataset[5] == dataset[5]
    dataset.set_epoch(3)
    indexed_rows = dataset[:]
    assert dataset[5] != indexed_rows[5]
    assert indexed_rows == list(dataset)
