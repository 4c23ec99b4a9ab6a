"""Pinned batches, and batches that arrive on the device. These tests require a GPU."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from shardmill.loaders import DecodeArray, DecodeImage, Pack, Pad, StreamingDataLoader, StreamingDataset
from tests.support.datasets import publish_tables
from tests.support.media import encode_image

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def add_doubled_id(batch):
    return batch | {"twice": 2 * batch["id"]}


@pytest.fixture
def url(tmp_path):
    features = np.random.default_rng(0).normal(size=(20_000, 64)).astype(np.float32)
    columns = {
        "id": range(len(features)),
        "x": pa.FixedSizeListArray.from_arrays(features.ravel(), 64),
        "y": (features[:, 0] > 0).astype(np.int64),
        "tokens": [[row_id] * (1 + row_id % 7) for row_id in range(len(features))],
    }
    return publish_tables(tmp_path, columns)


@pytest.mark.parametrize(
    ("dataset_options", "loader_options"),
    [
        ({"pad": Pad("tokens")}, {}),
        ({"pad": Pad("tokens")}, {"batch_transform": add_doubled_id, "num_workers": 2}),
        ({"pack": Pack("tokens", 64)}, {}),
    ],
)
def test_pinned_batches_reach_the_gpu_unchanged(url, dataset_options, loader_options):
    def make_loader(**extra_options):
        return StreamingDataLoader(
            StreamingDataset(url, shuffle=True, **dataset_options), 256, **loader_options, **extra_options
        )

    gpu_batches = []
    for batch in make_loader(pin_memory=True):
        assert all(tensor.is_pinned() for tensor in batch.values())
        gpu_batches.append({name: tensor.cuda(non_blocking=True) for name, tensor in batch.items()})
    for gpu_batch, expected in zip(gpu_batches, make_loader(), strict=True):
        assert all(torch.equal(gpu_batch[name].cpu(), expected[name]) for name in expected)


@pytest.mark.parametrize("loader_class", [StreamingDataLoader, DataLoader])
def test_model_converges_on_pinned_batches(url, loader_class):
    model = torch.nn.Linear(64, 2).cuda()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for batch in loader_class(StreamingDataset(url, shuffle=True, columns=["x", "y"]), 256, pin_memory=True):
        x, y = batch["x"].cuda(non_blocking=True), batch["y"].cuda(non_blocking=True)
        (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
        optimizer.step()
        optimizer.zero_grad()
    max_loss = 0.3  # An untrained classifier of two classes has a loss of ln 2 = 0.69.
    assert loss < max_loss


def add_custom_containers(batch):
    return {"pair": (batch["id"], [None, batch["x"]]), "name": "text"}


@pytest.mark.parametrize("is_subprocess", [False, True])
@pytest.mark.parametrize(
    ("dataset_options", "loader_options"),
    [
        ({"pad": Pad("tokens")}, {"pad_last": True}),
        ({"pack": Pack("tokens", 64)}, {}),
        ({"decode": {"tokens": DecodeArray()}, "dataset_column": "dataset"}, {}),
        (
            {"columns": ["id"]},
            {"batch_transform": add_doubled_id, "num_workers": 2, "multiprocessing_context": "fork"},
        ),
        ({"columns": ["id", "x"], "transform": dict}, {}),
    ],
)
def test_device_batches_equal_the_cpu_batches(url, request, is_subprocess, dataset_options, loader_options):
    if is_subprocess:
        request.getfixturevalue("use_subprocesses")

    def read_batches(**options):
        dataset = StreamingDataset(url, shuffle=True, **dataset_options)
        return list(StreamingDataLoader(dataset, 256, **loader_options, **options))

    batches = read_batches(device="cuda")
    assert all(tensor.is_cuda for tensor in tree_leaves(batches))
    torch.testing.assert_close(batches, read_batches(), rtol=0, atol=0, check_device=False)


def test_tensors_in_the_users_containers_reach_the_device(url):
    loader = StreamingDataLoader(
        StreamingDataset(url), 4, batch_transform=add_custom_containers, device="cuda"
    )
    batch = next(iter(loader))
    assert (batch["pair"][0].is_cuda, batch["pair"][1][1].is_cuda, batch["name"]) == (True, True, "text")


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}])
@pytest.mark.usefixtures("use_subprocesses")
def test_a_dropped_batch_is_not_overwritten_while_the_gpu_lags(url, options):
    """Each step queues milliseconds of work first, so the batch is read long after Python has dropped it."""
    dataset = StreamingDataset(url, columns=["id", "x"], shuffle_buffer="512KiB")
    matrix, sums = torch.ones(4096, 4096, device="cuda"), []
    for batch in StreamingDataLoader(dataset, 256, **options):
        matrix @ matrix
        sums.append(batch["x"].cuda(non_blocking=True).double().sum())
    expected = [batch["x"].double().sum() for batch in StreamingDataLoader(dataset, 256)]
    torch.testing.assert_close(sums, expected, check_device=False)


def test_decoding_stays_within_the_documented_device_memory(tmp_path):
    """The manual allows 2 GB beside five batches, whatever the sizes of the images."""
    sizes = [
        (2048, 2048),
        (4096, 1024),
        (1024, 4096),
        (500, 375),
        (40, 30),
        (6000, 4000),
        (2048, 2047),
        (2000, 2000),
    ]
    files = [encode_image(np.full((height, width, 3), 90, np.uint8), "JPEG") for width, height in sizes]
    dataset = StreamingDataset(
        publish_tables(tmp_path, {"jpg": files * 128}), decode={"jpg": DecodeImage(224)}
    )
    torch.cuda.reset_peak_memory_stats()
    allocated_before = torch.cuda.memory_allocated()
    for batch in StreamingDataLoader(dataset, 256, device="cuda"):
        assert batch["jpg"].aminmax() == (90, 90)
    assert torch.cuda.max_memory_allocated() - allocated_before < 2e9 + 5 * batch["jpg"].nbytes
