"""`pin_memory`, with and without an accelerator."""

import threading

import pyarrow as pa
import pytest
import torch

from shardmill.loaders import Pack, StreamingDataLoader, StreamingDataset
from shardmill.loaders.execution import device
from tests.loaders.numbered_rows import ROW_COUNT, open_shuffled
from tests.support.datasets import publish_tables
from tests.support.loading import collect_ids, flatten


@pytest.fixture
def pinned_tensors(monkeypatch):
    """Simulates an accelerator whose current device is 3, and lists the tensors that are pinned for it."""
    thread_state, pinned_tensors = threading.local(), []
    thread_state.device = 3

    def pin_memory(tensor):
        assert thread_state.device == 3
        pinned_tensors.append(tensor)
        return tensor

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 3)
    monkeypatch.setattr(
        torch.accelerator, "set_device_index", lambda index: setattr(thread_state, "device", index)
    )
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(device, "_copy_to_pinned", lambda array: pin_memory(torch.tensor(array)))
    return pinned_tensors


def test_every_tensor_is_pinned_on_the_device_of_the_training_thread(numbered_url, pinned_tensors):
    batches = list(StreamingDataLoader(open_shuffled(numbered_url), 50, pin_memory=True))
    assert all(any(batch["id"] is tensor for tensor in pinned_tensors) for batch in batches)


@pytest.mark.usefixtures("pinned_tensors", "each_executor")
@pytest.mark.parametrize("item_type", [pa.int8(), pa.uint16(), pa.int32(), pa.uint64()])
def test_packed_columns_are_int64_with_and_without_pinning(tmp_path, item_type):
    documents = pa.array([[1, 2, 3], [4], [5, 6, 7, 8]], pa.list_(item_type))
    url = publish_tables(tmp_path, {"tokens": documents, "labels": documents})
    expected_batch = {
        "tokens": torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]]),
        "labels": torch.tensor([[-100, 2, 3, -100], [-100, 6, 7, 8]]),
        "position_ids": torch.tensor([[0, 1, 2, 0], [0, 1, 2, 3]]),
    }
    dataset = StreamingDataset(url, pack=Pack(["tokens", "labels"], 4))
    for pin_memory in (False, True):
        [batch] = StreamingDataLoader(dataset, 2, pin_memory=pin_memory)
        torch.testing.assert_close(batch, expected_batch)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")
def test_batches_are_pinned_on_an_accelerator(numbered_url):
    assert all(
        batch["id"].is_pinned()
        for batch in StreamingDataLoader(open_shuffled(numbered_url), 50, pin_memory=True)
    )


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
def test_pin_memory_without_an_accelerator_warns_and_yields_all_rows(numbered_url):
    with pytest.warns(UserWarning, match="no accelerator"):
        assert (
            len(flatten(collect_ids(StreamingDataLoader(open_shuffled(numbered_url), 50, pin_memory=True))))
            == ROW_COUNT
        )
