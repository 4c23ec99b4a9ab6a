"""Map a range of a file into memory, so that reading it takes no copy and no memory beside the page cache.

pyarrow maps only whole files, and Python's `mmap` releases the GIL in each call.

Reading a mapping whose file has been truncated raises `SIGBUS`. The handler here replaces such a mapping with
zeros and records it, so that the read completes and `find_truncated_file` can report it. Callers check that
after they have read, and discard what they read.
"""

import ctypes
import mmap
import os
import signal
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_libc = ctypes.PyDLL(None)  # It keeps the GIL: reacquiring that would take longer than these calls.
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t]
_libc.write.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t]

_MAP_FIXED = 0x10
_MAX_UNEXPLAINED_FAULTS = 64
_SIGACTION_BYTES = 256
"""Enough for `struct sigaction`, which is only saved and restored."""


class _MappedRange(NamedTuple):
    path: str
    address: int
    size: int


_mapped_ranges: set[_MappedRange] = set()
_truncated_ranges: set[_MappedRange] = set()


class _Mapping:
    """Owns a mapped range, and unmaps it when the last buffer that refers to it is freed."""

    def __init__(self, mapped_range: _MappedRange) -> None:
        self._range = mapped_range
        # Bound now, since module globals may be gone when the interpreter exits.
        self._registries = (_mapped_ranges, _truncated_ranges)
        self._munmap = _libc.munmap
        _mapped_ranges.add(mapped_range)

    def __del__(self) -> None:
        for registry in self._registries:
            registry.discard(self._range)
        self._munmap(self._range.address, self._range.size)


def map_range(path: str, descriptor: int, offset: int, size: int) -> pa.Buffer | None:
    """Map a byte range of a file.

    Args:
        path: The file's path, for `find_truncated_file` to report.
        descriptor: The file, open for reading.
        offset: The offset of the first byte.
        size: The number of bytes.

    Returns:
        A read-only buffer that outlives `descriptor`, or None if the complete range cannot be mapped.
    """
    if offset + size > os.fstat(descriptor).st_size:
        return None
    _install_bus_error_handler(os.getpid())
    padding = offset % mmap.ALLOCATIONGRANULARITY
    # Without MAP_POPULATE, which holds a lock that keeps every other thread from mapping.
    address = _libc.mmap(None, padding + size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset - padding)
    if address == -1:
        return None
    return pa.foreign_buffer(address + padding, size, _Mapping(_MappedRange(path, address, padding + size)))


def find_truncated_file(end_addresses: NDArray[np.int64]) -> str | None:
    """Check whether the file behind any of some mappings was truncated.

    Args:
        end_addresses: The addresses of the mappings' last bytes. The caller reads those bytes first, since a
            file's last page holds zeros past its end, and raises no signal.

    Returns:
        The path of a truncated file, or None.
    """
    for path, address, size in list(_truncated_ranges):
        if ((address <= end_addresses) & (end_addresses < address + size)).any():
            return path
    return None


@cache
def _install_bus_error_handler(pid: int) -> object:
    """Install the handler once in each process, and return it so that the cache keeps it alive.

    Python's own `signal` module runs a handler only after the faulting instruction, which never completes.
    """
    previous_action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    _libc.sigaction(signal.SIGBUS, None, previous_action)

    unexplained_count = 0

    def handle_bus_error(_: int) -> None:
        nonlocal unexplained_count
        unexplained_count = 0 if _replace_truncated_mappings() else unexplained_count + 1
        # Several threads may fault on one mapping. A fault that keeps recurring has another cause.
        if not _truncated_ranges or unexplained_count > _MAX_UNEXPLAINED_FAULTS:
            _libc.sigaction(signal.SIGBUS, previous_action, None)
            signal.raise_signal(signal.SIGBUS)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(handle_bus_error)
    _libc.signal(signal.SIGBUS, handler)
    return handler


def _replace_truncated_mappings() -> bool:
    """Replace every mapping whose last byte cannot be read with zeros. Return whether there was one."""
    has_replaced = False
    for mapped_range in list(_mapped_ranges):
        _, address, size = mapped_range
        if not _is_readable(address + size - 1) and mapped_range in _mapped_ranges:
            _truncated_ranges.add(mapped_range)
            _libc.mmap(
                address, size, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0
            )
            has_replaced = True
    return has_replaced


def _is_readable(address: int) -> bool:
    """Have the kernel write the byte to a pipe: it gets EFAULT where this process would get `SIGBUS`."""
    descriptors = os.pipe()
    written_count = _libc.write(descriptors[1], address, 1)
    for descriptor in descriptors:
        _libc.close(descriptor)
    return bool(written_count == 1)
