"""A version's large arrays reach the reader process without a copy."""

import gc
import os
import socket

import numpy as np
import pytest

from shardmill.format.version import Version
from shardmill.loaders.execution import channel, ring
from shardmill.loaders.execution.channel import Channel
from shardmill.processes import shared_arrays
from shardmill.processes.shared_arrays import allocate_shared_array, find_shared_mapping
from tests.support.datasets import publish_tables


@pytest.fixture
def transfer(monkeypatch):
    """Return a function that sends a message through a channel, on which arrays of any size are shared."""
    for module in (shared_arrays, channel):
        monkeypatch.setattr(module, "_MIN_SHARED_BYTES", 1)
    sending_end, receiving_end = socket.socketpair()
    sender, receiver = Channel(sending_end), Channel(receiving_end)

    def transfer_message(message):
        sender.send(message)
        return receiver.receive()

    with sending_end, receiving_end:
        yield transfer_message


def test_a_received_index_maps_the_memory_of_the_sent_one(tmp_path, transfer):
    dataset_version = Version.open(publish_tables(tmp_path, {"id": [1, 2]}, {"id": [3]}))
    index = dataset_version.index
    received_index = transfer(dataset_version).index
    assert received_index.block_row_counts.tolist() == [2, 1]
    index.block_row_counts[1] = index.block_nbytes[1] = 7
    assert received_index.block_row_counts[1] == received_index.block_nbytes[1] == 7


def test_arrays_beyond_the_descriptor_limit_are_copied(transfer, monkeypatch):
    monkeypatch.setattr(ring, "_MAX_ADOPTED_ARRAYS", 1)
    first, second = (allocate_shared_array(4, np.int32) for _ in range(2))
    received = transfer([first[:2], first[2:], second])
    first[:] = range(4)
    second[:] = 1
    assert [array.tolist() for array in received] == [[0, 1], [2, 3], [0, 0, 0, 0]]


def test_the_descriptor_is_closed_with_the_last_view(transfer):
    view = allocate_shared_array(4, np.int32)[1:]
    descriptor = find_shared_mapping(view).descriptor
    gc.collect()
    assert os.fstat(descriptor).st_size == 16
    del view
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)
