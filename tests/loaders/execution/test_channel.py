"""Messages between processes, and the reuse of their shared memory."""

import gc
import socket

import numpy as np
import psutil
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.format.dtypes import BFLOAT16
from shardmill.loaders.execution.channel import Channel


def count_mapped_slots():
    return sum("shardmill-ring" in mapping.path for mapping in psutil.Process().memory_maps(grouped=False))


class ChannelPair:
    def __init__(self):
        self.sockets = socket.socketpair()
        self.producer, self.consumer = map(Channel, self.sockets)

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        for connection in self.sockets:
            connection.close()

    def transfer(self, message):
        """Send and acknowledge one message, which also reports the slots that the consumer has released."""
        self.producer.send(message)
        received = self.consumer.receive()
        self.consumer.send(None)
        self.producer.receive()
        return received


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 3_000_000), st.booleans(), st.integers(0, 6)), max_size=50))
def test_an_array_is_intact_for_as_long_as_any_view_of_it_is_kept(messages):
    kept_views = []
    with ChannelPair() as pair:
        for index, (nbytes, is_in_ring, kept_count) in enumerate(messages):
            array = pair.producer.ring.allocate(nbytes) if is_in_ring else np.empty(nbytes, np.uint8)
            array[:] = index
            kept_views = [*kept_views, (index, pair.transfer({"array": array})["array"][1::4097])][
                -kept_count:
            ]
            assert all((view == expected).all() for expected, view in kept_views)


def test_slots_are_reused_and_surplus_slots_are_unmapped():
    gc.collect()
    initial_count, array = count_mapped_slots(), np.zeros(100_000, np.uint8)
    with ChannelPair() as pair:
        kept = [pair.transfer(array) for _ in range(20)]
        assert count_mapped_slots() - initial_count == 2 * len(kept)  # Both ends are in this process.
        kept.clear()
        for _ in range(60):
            pair.transfer(array)
        assert count_mapped_slots() - initial_count <= 2 * 3


def test_a_small_array_holds_no_slot():
    gc.collect()
    initial_count = count_mapped_slots()
    with ChannelPair() as pair:
        labels = [pair.transfer((np.zeros(10**6), np.full(256, index)))[1] for index in range(20)]
        assert count_mapped_slots() - initial_count <= 2 * 3
    assert [array[0] for array in labels] == list(range(20))


def test_arrays_keep_their_dtype_and_a_slice_is_sent_without_its_parent():
    texts = pa.array([f"row {index}" for index in range(200_000)])
    bits = np.arange(100_000, dtype=np.int16).view(BFLOAT16)
    with ChannelPair() as pair:
        received_texts, received_bits = pair.transfer((texts[70_000:70_003], bits))
    assert received_texts.to_pylist() == ["row 70000", "row 70001", "row 70002"]
    assert received_texts.get_total_buffer_size() < 100
    assert received_bits.dtype == BFLOAT16
    assert received_bits.flags.writeable
    assert (received_bits == bits).all()


def test_receiving_from_a_closed_peer_raises():
    with ChannelPair() as pair:
        pair.sockets[0].close()
        with pytest.raises(ConnectionError):
            pair.consumer.receive()
