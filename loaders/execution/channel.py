"""Send Python objects between two processes: pickled over a socket, with large buffers in a shared ring."""

import io
import mmap
import os
import pickle
import socket
from collections import deque
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.loaders.execution.ring import ByteArray, SharedRing, Slot, lease_slot, map_slot
from shardmill.sizes import KiB

_MIN_SHARED_BYTES = 32 * KiB
"""A smaller buffer is copied through the socket, so that keeping it, as users keep labels, holds no slot."""
_ALIGNMENT = 64
_LENGTH_BYTES = 8
_MAX_DESCRIPTORS = 253
"""Linux passes at most this many in one message."""


class _Envelope(NamedTuple):
    payload: bytes
    buffer_ranges: list[tuple[int, int, int]]
    """The slot id, start and stop of each out-of-band buffer."""
    new_slot_ids: list[int]
    """The slots whose descriptors come with this message."""
    retired_slot_ids: list[int]
    released_slot_ids: list[int]
    """The receiver's slots to which the sender has dropped its last reference."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Copy a slice of an Arrow array, which would otherwise be pickled with all of its parent."""
        if isinstance(value, pa.Array) and value.get_total_buffer_size() > 2 * value.nbytes + KiB:
            return pa.concat_arrays([value]).__reduce__()
        return NotImplemented


class Channel:
    """One end of a duplex connection, for one thread at a time.

    Received arrays are writable views of the peer's ring, and stay valid for as long as they are referenced.
    The peer learns of freed slots with the next message that it receives.

    Args:
        connection: A connected Unix socket, which can pass file descriptors.

    Attributes:
        ring: Arrays that are allocated here are sent without a copy. Each may be sent in one message.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.ring = SharedRing()
        self._connection = connection
        self._sent_buffers: dict[int, ByteArray] = {}
        """For each slot that the peer refers to, an array that keeps it from being reused."""
        self._peer_mappings: dict[int, mmap.mmap] = {}
        self._released_ids: deque[int] = deque()

    def send(self, message: Any) -> None:
        """Send one message.

        Args:
            message: Any picklable object.

        Raises:
            ConnectionError: If the peer has closed its end.
        """
        self.send_serialized(*serialize_message(message, self.ring))

    def send_serialized(self, payload: bytes, buffers: list[ByteArray]) -> None:
        """Send what `serialize_message` returned for this channel's ring.

        Args:
            payload: The pickle, without its large buffers.
            buffers: Those buffers, which lie in `ring`.
        """
        buffer_ranges = []
        new_slots: dict[Slot, int] = {}
        for buffer in buffers:
            location = self.ring.locate(buffer)
            assert location is not None
            slot, start = location
            buffer_ranges.append((slot.id, start, start + len(buffer)))
            self._sent_buffers[slot.id] = buffer
            if slot.descriptor is not None:
                new_slots[slot], slot.descriptor = slot.descriptor, None
        new_slot_ids = [slot.id for slot in new_slots]
        envelope = _Envelope(
            payload, buffer_ranges, new_slot_ids, _drain(self.ring.retired_ids), _drain(self._released_ids)
        )
        data = pickle.dumps(envelope)
        socket.send_fds(self._connection, [len(data).to_bytes(_LENGTH_BYTES)], list(new_slots.values()))
        for descriptor in new_slots.values():
            os.close(descriptor)
        self._connection.sendall(data)

    def receive(self) -> Any:
        """Return the next message, and block until there is one.

        Raises:
            ConnectionError: If the peer has closed its end.
        """
        header, descriptors, *_ = socket.recv_fds(self._connection, _LENGTH_BYTES, _MAX_DESCRIPTORS)
        try:
            if not header:
                raise ConnectionResetError("The peer has closed the channel.")
            envelope: _Envelope = pickle.loads(self._receive_bytes(int.from_bytes(header)))
            self._peer_mappings.update(zip(envelope.new_slot_ids, map(map_slot, descriptors), strict=True))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        for slot_id in envelope.released_slot_ids:
            del self._sent_buffers[slot_id]
        for slot_id in envelope.retired_slot_ids:
            del self._peer_mappings[slot_id]
        leases = {
            slot_id: lease_slot(self._peer_mappings[slot_id], self._released_ids, slot_id)
            for slot_id in {slot_id for slot_id, _, _ in envelope.buffer_ranges}
        }
        buffers = [leases[slot_id][start:stop] for slot_id, start, stop in envelope.buffer_ranges]
        return pickle.loads(envelope.payload, buffers=buffers)

    def _receive_bytes(self, nbytes: int) -> bytearray:
        data = bytearray(nbytes)
        remainder = memoryview(data)
        while remainder:
            count = self._connection.recv_into(remainder)
            if not count:
                raise ConnectionResetError("The peer has closed the channel in mid-message.")
            remainder = remainder[count:]
        return data


def serialize_message(message: Any, ring: SharedRing) -> tuple[bytes, list[ByteArray]]:
    """Pickle `message`, and copy those of its large buffers that `ring` cannot adopt into one slot.

    It is thread-safe, so the copies of several messages can run in parallel.

    Args:
        message: Any picklable object.
        ring: That of the channel that will send it.

    Returns:
        The arguments of `Channel.send_serialized`.
    """
    buffers: list[ByteArray] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _MIN_SHARED_BYTES:
            return True
        buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    stream = io.BytesIO()
    _Pickler(stream, 5, buffer_callback=is_in_band).dump(message)
    private_indices = [index for index, buffer in enumerate(buffers) if not ring.adopt(buffer)]
    if private_indices:
        sizes = [-(-len(buffers[index]) // _ALIGNMENT) * _ALIGNMENT for index in private_indices]
        memory = ring.allocate(sum(sizes))
        for index, start in zip(private_indices, accumulate(sizes, initial=0), strict=False):
            shared_buffer = memory[start : start + len(buffers[index])]
            shared_buffer[:] = buffers[index]
            buffers[index] = shared_buffer
    return stream.getvalue(), buffers


def _drain(queue: deque[int]) -> list[int]:
    """Remove and return the items of `queue`, to which other threads may be appending."""
    return [queue.popleft() for _ in range(len(queue))]
