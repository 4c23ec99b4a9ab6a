"""Large arrays in memory files, which another process can map, so that they are not in memory twice."""

import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardmill.processes.memory_file import create_memory_file
from shardmill.sizes import MiB

_MIN_SHARED_BYTES = 16 * MiB
"""A smaller array is not worth a file descriptor."""


class SharedMapping(mmap.mmap):
    """The memory of one shared array."""

    descriptor: int
    """Its memory file, which is open for as long as the mapping exists."""
    address: int


_mappings: weakref.WeakSet[SharedMapping] = weakref.WeakSet()


def allocate_shared_array(length: int, dtype: DTypeLike) -> NDArray[Any]:
    """Allocate an array of zeros. It must not change once it has been sent to another process.

    Args:
        length: The number of values.
        dtype: Their type.

    Returns:
        An array in a memory file if it is large and the system has those, and otherwise a private one.
    """
    nbytes = length * np.dtype(dtype).itemsize
    if nbytes < _MIN_SHARED_BYTES or sys.platform != "linux":
        return np.zeros(length, dtype)
    descriptor = create_memory_file("shardmill-array")
    os.ftruncate(descriptor, nbytes)
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE  # The caller writes every page, and each would fault.
    mapping = SharedMapping(descriptor, nbytes, flags, trackfd=False)
    weakref.finalize(mapping, os.close, descriptor).atexit = False
    array: NDArray[Any] = np.frombuffer(mapping, dtype)
    mapping.descriptor, mapping.address = descriptor, array.ctypes.data
    _mappings.add(mapping)
    return array


def find_shared_mapping(buffer: NDArray[Any]) -> SharedMapping | None:
    """Find the shared array of which a buffer is a view.

    Args:
        buffer: Any contiguous array.

    Returns:
        That array's mapping, or None if the buffer lies in none.
    """
    address = buffer.ctypes.data
    return next((mapping for mapping in _mappings if 0 <= address - mapping.address < len(mapping)), None)
