"""Write a large file with `O_DIRECT`, which bypasses the page cache.

A chunk is synced anyway, and is not read again soon. In the page cache it would cost newly allocated memory
for every byte, and evict the sources, or the data of a training job on the same machine.
"""

import fcntl
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from shardmill.sizes import MiB

BUFFER_BYTES = 2 * MiB


def write_direct(descriptor: int, parts: Iterable[Any]) -> None:
    """Write buffers through one page-aligned buffer, as `O_DIRECT` requires.

    Args:
        descriptor: An empty file that is open for writing.
        parts: The bytes-like objects to concatenate.
    """
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    with suppress(OSError):  # On a file system without O_DIRECT, the same writes use the page cache.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
    with mmap.mmap(-1, BUFFER_BYTES, mmap.MAP_PRIVATE) as buffer:
        for part in parts:
            remaining = memoryview(part)
            while remaining:
                copied_bytes = buffer.write(remaining[: BUFFER_BYTES - buffer.tell()])
                remaining = remaining[copied_bytes:]
                if buffer.tell() == BUFFER_BYTES:
                    _flush_buffer(descriptor, buffer)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)  # The last write is not a multiple of the sector size.
        _flush_buffer(descriptor, buffer)


def _flush_buffer(descriptor: int, buffer: mmap.mmap) -> None:
    size = buffer.tell()
    written_bytes = 0
    while written_bytes < size:
        with memoryview(buffer)[written_bytes:size] as view:
            written_bytes += os.write(descriptor, view)
    buffer.seek(0)
