"""A random-access file object for pyarrow, built on range reads."""

import io
from collections.abc import Callable, Mapping
from typing import override

import pyarrow as pa

FetchRange = Callable[[int, int], pa.Buffer]
"""Returns a file's bytes from a start offset to a stop offset."""


class SeekableFile(io.RawIOBase):
    """Serves a read from a buffered range that contains it, and otherwise fetches it.

    Args:
        size: The file's size in bytes.
        fetch_range: Reads a range that is not buffered.
        buffered_ranges: Ranges that are already in memory, by start offset.
    """

    def __init__(
        self, size: int, fetch_range: FetchRange, buffered_ranges: Mapping[int, pa.Buffer] | None = None
    ) -> None:
        self.size = size
        self.buffered_ranges = buffered_ranges or {}
        self.fetch_range = fetch_range
        self._position = 0

    @override
    def readable(self) -> bool:
        """Return True."""
        return True

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Set the position, clamped to the file's bounds, and return it."""
        origin = (0, self._position, self.size)[whence]
        self._position = min(max(0, origin + offset), self.size)
        return self._position

    @override
    def tell(self) -> int:
        """Return the position."""
        return self._position

    @override
    def read(self, size: int = -1) -> bytes | pa.Buffer:
        """Read up to `size` bytes, without copying those that are buffered."""
        start = self._position
        stop = self.seek(self.size if size < 0 else start + size)
        for buffer_start, buffer in self.buffered_ranges.items():
            if buffer_start <= start and stop <= buffer_start + len(buffer):
                return buffer.slice(start - buffer_start, stop - start)
        if stop > start:
            return self.fetch_range(start, stop)
        return b""
