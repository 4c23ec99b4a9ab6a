"""A ring of reusable shared-memory slots, through which one process passes large buffers to another.

Each slot is a `memfd`. It has no name in the file system, so a killed job leaves nothing, and the size of
`/dev/shm` does not matter. A slot is reused only when no array refers to it in either process. A consumer
that keeps its arrays therefore makes the ring grow, and never stalls it.
"""

import itertools
import mmap
import os
import threading
import weakref
from bisect import bisect_right, insort
from collections import deque
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from shardmill.processes.memory_file import create_memory_file
from shardmill.processes.shared_arrays import find_shared_mapping
from shardmill.sizes import MiB

ByteArray = NDArray[np.uint8]

_MIN_SLOT_BYTES = MiB
_MAX_IDLE_ALLOCATIONS = 32
"""A free slot is retired once this many allocations have passed it over."""
_MAX_ADOPTED_ARRAYS = 200
"""Each adds a descriptor to a message, and Linux passes at most 253."""

_get_address = attrgetter("address")


@dataclass(eq=False)
class Slot:
    """One memory file of the ring, and its mapping in the producer."""

    id: int
    mapping: mmap.mmap
    address: int
    descriptor: int | None
    """Open until the consumer has received it."""
    last_allocation: int = 0


def map_slot(descriptor: int) -> mmap.mmap:
    """Return a slot's mapping, which keeps no descriptor, since a consumer may keep thousands of slots.

    Args:
        descriptor: The slot's memory file. The caller still owns it.
    """
    return mmap.mmap(descriptor, 0, trackfd=False)


def lease_slot[Token](mapping: mmap.mmap, released: deque[Token], token: Token) -> ByteArray:
    """Return a slot as an array, and report when that and all its views are freed.

    Args:
        mapping: The slot's memory.
        released: The queue that receives `token`.
        token: Identifies the slot.
    """
    lease = np.frombuffer(mapping, np.uint8)
    weakref.finalize(lease, released.append, token).atexit = False
    return lease


class SharedRing:
    """The producer's side of the ring. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._allocation_ids = itertools.count()
        self._released: deque[Slot] = deque()
        self._adopted_count = 0
        self._free_slots: list[Slot] = []
        self._slots: list[Slot] = []
        """All slots, sorted by address."""
        self.retired_ids: deque[int] = deque()
        """The slots that the consumer should unmap."""

    def allocate(self, nbytes: int) -> ByteArray:
        """Return uninitialised shared memory.

        Args:
            nbytes: Its size.
        """
        with self._lock:
            allocation_id = next(self._allocation_ids)
            while self._released:
                self._free_slots.append(self._released.popleft())
            slot = self._take_free_slot(nbytes) or self._create_slot(allocation_id, nbytes)
            slot.last_allocation = allocation_id
            self._retire_idle_slots(allocation_id)
        return lease_slot(slot.mapping, self._released, slot)[:nbytes]

    def adopt(self, buffer: ByteArray) -> bool:
        """Make a buffer part of the ring without a copy, if possible. An adopted slot is never reused.

        Args:
            buffer: Any array.

        Returns:
            Whether it lies in the ring now. It does if it did, or if it comes from `allocate_shared_array`.
        """
        if self.locate(buffer) is not None:
            return True
        mapping = find_shared_mapping(buffer)
        with self._lock:
            if mapping is None or self._adopted_count >= _MAX_ADOPTED_ARRAYS:
                return False
            self._adopted_count += 1
            slot = Slot(next(self._allocation_ids), mapping, mapping.address, os.dup(mapping.descriptor))
            insort(self._slots, slot, key=_get_address)
        return True

    def locate(self, buffer: ByteArray) -> tuple[Slot, int] | None:
        """Return the slot that contains a buffer and its offset there, or None if no slot does.

        Args:
            buffer: Any array.
        """
        address = buffer.ctypes.data
        with self._lock:
            index = bisect_right(self._slots, address, key=_get_address) - 1
            if index < 0:
                return None
            slot = self._slots[index]
        offset = address - slot.address
        return (slot, offset) if offset < len(slot.mapping) else None

    def _create_slot(self, slot_id: int, nbytes: int) -> Slot:
        descriptor = create_memory_file("shardmill-ring")
        os.ftruncate(descriptor, _round_capacity(nbytes))
        mapping = map_slot(descriptor)
        slot = Slot(slot_id, mapping, np.frombuffer(mapping, np.uint8).ctypes.data, descriptor)
        insort(self._slots, slot, key=_get_address)
        return slot

    def _take_free_slot(self, nbytes: int) -> Slot | None:
        """Take the most recently used slot that fits, so that surplus slots fall idle."""
        max_capacity = 2 * _round_capacity(nbytes)
        candidates = [slot for slot in self._free_slots if nbytes <= len(slot.mapping) <= max_capacity]
        if not candidates:
            return None
        slot = max(candidates, key=lambda slot: slot.last_allocation)
        self._free_slots.remove(slot)
        return slot

    def _retire_idle_slots(self, allocation_id: int) -> None:
        for slot in list(self._free_slots):
            if allocation_id - slot.last_allocation > _MAX_IDLE_ALLOCATIONS:
                self._free_slots.remove(slot)
                self._slots.remove(slot)
                if slot.descriptor is None:
                    self.retired_ids.append(slot.id)
                else:
                    os.close(slot.descriptor)


def _round_capacity(nbytes: int) -> int:
    """Round up generously, so that messages of similar size share slots. Untouched pages take no memory."""
    return max(_MIN_SLOT_BYTES, 1 << (nbytes * 5 // 4).bit_length())
