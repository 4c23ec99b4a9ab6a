"""Exact-size reads over buffers of any size, so that results never depend on how the bytes arrived."""

from collections.abc import Iterable, Iterator


class ByteStream:
    """A forward-only stream. A read returns fewer bytes than requested only at the end of the stream.

    Args:
        buffers: The stream's content, which is consumed lazily. Empty buffers are skipped.
    """

    def __init__(self, buffers: Iterable[bytes]) -> None:
        self._buffers = filter(None, buffers)
        self._buffer = b""
        self._view = memoryview(b"")
        self._offset = 0

    def read(self, size: int) -> bytes:
        """Return a copy of the next bytes.

        Args:
            size: The number of bytes.
        """
        start = self._offset
        stop = start + size
        if stop > len(self._buffer):
            return b"".join(self.iter_views(size))
        self._offset = stop
        return self._buffer[start:stop]

    def read_view(self, size: int, padding: int = 0) -> bytes | memoryview:
        """Read without a copy where possible.

        Args:
            size: The number of bytes to return.
            padding: The number of bytes to skip after them.

        Returns:
            A view if the bytes lie within one buffer, and otherwise a copy.
        """
        start = self._offset
        stop = start + size
        if stop + padding <= len(self._buffer):
            self._offset = stop + padding
            return self._view[start:stop]
        data = self.read(size)
        self.skip(padding)
        return data

    def read_lines(self, size: int, max_line_bytes: int) -> bytes | None:
        """Read a block of complete lines.

        Args:
            size: The number of bytes to read before looking for a newline.
            max_line_bytes: The maximum number of further bytes up to that newline.

        Returns:
            The block, which is empty at the end of the stream. None if `max_line_bytes` is exceeded.
        """
        views = list(self.iter_views(size))
        extra_bytes = 0
        while self._has_unread_bytes():
            line_end = self._buffer.find(b"\n", self._offset) + 1
            view = self._view[self._offset : line_end or None]
            views.append(view)
            self._offset += len(view)
            extra_bytes += len(view)
            if extra_bytes > max_line_bytes:
                return None
            if line_end:
                break
        return b"".join(views)

    def peek(self, size: int) -> bytes:
        """Return the next bytes without consuming them.

        Args:
            size: The number of bytes.
        """
        while len(self._buffer) - self._offset < size:
            next_buffer = next(self._buffers, None)
            if next_buffer is None:
                break
            self._set_buffer(self._buffer[self._offset :] + next_buffer)
        return self._buffer[self._offset : self._offset + size]

    def skip(self, size: int) -> int:
        """Discard the next bytes.

        Args:
            size: The number of bytes.

        Returns:
            The number that was discarded.
        """
        return sum(map(len, self.iter_views(size)))

    def iter_views(self, size: int) -> Iterator[memoryview]:
        """Yield views of the next bytes, without a copy.

        Args:
            size: The total number of bytes.
        """
        while size and self._has_unread_bytes():
            view = self._view[self._offset : self._offset + size]
            self._offset += len(view)
            size -= len(view)
            yield view

    def iter_remaining(self) -> Iterator[bytes]:
        """Yield all unread bytes. The stream must not be used afterwards."""
        yield self._buffer[self._offset :]
        yield from self._buffers

    def _has_unread_bytes(self) -> bool:
        """Advance to the next buffer if the current one is exhausted, and return whether there is one."""
        if self._offset == len(self._buffer):
            self._set_buffer(next(self._buffers, b""))
        return bool(self._buffer)

    def _set_buffer(self, buffer: bytes) -> None:
        self._buffer = buffer
        self._view = memoryview(buffer)
        self._offset = 0
