"""The input of a reader: a shard's bytes, which are hashed and counted as they are read.

The content hash is the XXH3-128 of the stored bytes. A file that is read in spans has the sum of their
hashes, each seeded with its offset, so the total does not depend on how workers divide the spans.
"""

import posixpath
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import xxhash

from shardmill.discover.dependencies import Dependency, hash_content, resolve_access_url
from shardmill.discover.formats import detect_codec, get_file_name
from shardmill.discover.shard import Shard
from shardmill.errors import NotFoundError
from shardmill.sizes import MiB
from shardmill.storage.download import stream_file
from shardmill.storage.listing import stat_file
from shardmill.storage.prefetch import prefetch_items
from shardmill.storage.retry import run_with_retries
from shardmill.storage.urls import is_local
from shardmill.tasks.readers.compression import decompress
from shardmill.tasks.readers.stream import ByteStream

THREADED_DECOMPRESSION_BYTES = 64 * MiB
"""From this size on, a shard is decompressed on a separate thread, so that it uses several cores."""


def sum_hashes(hashes: Iterable[str]) -> str:
    """Combine the hashes of spans, independently of their order.

    Args:
        hashes: Hexadecimal digests.

    Returns:
        Their sum modulo 2**128, as 32 hexadecimal digits.
    """
    return f"{sum(int(digest, 16) for digest in hashes) % 2**128:032x}"


class ShardBytes:
    """The bytes of a shard, or of one of its spans.

    Attributes:
        shard: The shard.
        row_groups: The `Span.row_groups` to read, or None for the complete shard.
        on_bytes: Receives the size of each buffer that is hashed.
        hashes: The hash of each span that has been read, or of each sample of a set of media files.
        dependencies: The files that `read_dependency` was asked for, by relative path.
    """

    def __init__(
        self,
        shard: Shard,
        row_groups: range | None = None,
        on_bytes: Callable[[int], object] = lambda size: None,
    ) -> None:
        self.shard = shard
        self.row_groups = row_groups
        self.on_bytes = on_bytes
        self.hashes: list[str] = []
        self.dependencies: dict[str, Dependency] = {}
        self._open_streams = ExitStack()

    @property
    def content_hash(self) -> str:
        """The sum of `hashes`. Raises `RuntimeError` if nothing has been read to its end."""
        if not self.hashes:
            raise RuntimeError(f"content_hash is not known until {self.shard.url} has been read to its end.")
        return sum_hashes(self.hashes)

    def open(self) -> ByteStream:
        """Return a stream of the decompressed shard. Reading it to its end computes the content hash."""
        buffers = decompress(self.hash_span(self.fetch()), detect_codec(self.shard.url))
        if (self.shard.file.size or 0) >= THREADED_DECOMPRESSION_BYTES:
            buffers = self._open_streams.enter_context(closing(prefetch_items(buffers)))
        return ByteStream(buffers)

    def reopen(self) -> ByteStream:
        """Return a stream of the decompressed shard that counts towards neither the hash nor progress."""
        return ByteStream(decompress(self.fetch(), detect_codec(self.shard.url)))

    @contextmanager
    def open_local_path(self, decompressed: bool) -> Iterator[str]:
        """Hash the complete shard, and provide it as a local file, for a reader that needs random access.

        Args:
            decompressed: Whether to decompress a shard whose name has the suffix of a codec.

        Yields:
            The path of the shard itself, or of a temporary copy.
        """
        url = self.shard.url
        needs_decompression = decompressed and detect_codec(url) is not None
        buffers = self.open().iter_remaining() if needs_decompression else self.hash_span(self.fetch())
        if is_local(url) and not needs_decompression:
            deque(buffers, maxlen=0)
            yield url
            return
        with run_with_retries(tempfile.TemporaryDirectory, "write to", tempfile.gettempdir()) as directory:
            path = Path(directory, get_file_name(url))

            def write_copy() -> None:
                with path.open("wb") as file:
                    file.writelines(buffers)

            run_with_retries(write_copy, "write to", directory)
            yield str(path)

    def fetch(self, start: int = 0, stop: int | None = None) -> Generator[bytes]:
        """Stream stored bytes without hashing them.

        Args:
            start: The offset of the first byte.
            stop: The offset after the last byte, or None for the end.

        Returns:
            A generator of buffers, which `close` closes.
        """
        return self._open_streams.enter_context(closing(stream_file(self.shard.file, start, stop)))

    def hash_span[Buffer: (bytes, memoryview)](
        self, buffers: Iterable[Buffer], offset: int = 0
    ) -> Iterator[Buffer]:
        """Hash and count a span of the stored bytes, and append its digest to `hashes`.

        Args:
            buffers: The bytes of the span.
            offset: The offset of the span in the shard.

        Yields:
            The same buffers.
        """
        digest = xxhash.xxh3_128(seed=offset)
        for buffer in buffers:
            digest.update(buffer)
            self.on_bytes(len(buffer))
            yield buffer
        self.hashes.append(digest.hexdigest())

    def read_dependency(self, relative_path: str) -> bytes:
        """Read another file, such as an index. If it changes or appears, the shard is converted again.

        Args:
            relative_path: Its path, relative to the directory of the shard.

        Returns:
            Its content.

        Raises:
            FileNotFoundError: If it does not exist.
            ValueError: If `relative_path` leads outside the directory.
        """
        relative_path = posixpath.normpath(relative_path)
        if relative_path.startswith(("/", "../")):
            raise ValueError(f"{relative_path!r} is outside the directory of {self.shard.url}")
        access_url = resolve_access_url(self.shard.file, relative_path)
        try:
            file = stat_file(access_url, self.shard.file.options, has_responded=True)
            content = b"".join(stream_file(file))
        except NotFoundError as error:
            self.dependencies.setdefault(relative_path, Dependency(relative_path))
            raise FileNotFoundError(str(error)) from None
        dependency = Dependency(relative_path, file.size, file.change_token, hash_content([content]))
        self.dependencies.setdefault(relative_path, dependency)
        return content

    def close(self) -> None:
        """Close all streams."""
        self._open_streams.close()
