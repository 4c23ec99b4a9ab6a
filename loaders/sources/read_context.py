"""The resources that one epoch or one random access holds: thread pools, a cache lease and counters."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from shardmill.loaders.sources.counters import Counters
from shardmill.sizes import MiB
from shardmill.storage.backends.base import BytesLike
from shardmill.storage.cache import Cache
from shardmill.storage.cache_entries import CachedVersion, CacheKey
from shardmill.storage.retry import cancel_retries_on

_MAX_PENDING_WRITES = 32
_MAX_WRITE_THREADS = 4
_MAX_SLICE_THREADS = 16
"""Each holds complete blocks until a slice has been copied from them."""


@cache
def _raise_mmap_threshold() -> None:
    """After glibc frees a buffer of this size, it reuses the pages of smaller ones, such as long rows."""
    bytes(31 * MiB)


@dataclass(frozen=True)
class CacheOptions:
    """The cache's directory, and the limit on its total size."""

    directory: Path
    max_bytes: int


class ReadContext:
    """Owns the thread pools and the cache lease of a read. Close it, or use it as a context manager.

    Args:
        cache_options: The location and size limit of the cache.
        versions: The dataset versions whose cache entries are leased.
        read_thread_count: The size of `read_pool`.
        counters: Receives the statistics. By default, a new instance.
        core_count: The cores that the read may keep busy.
    """

    def __init__(
        self,
        cache_options: CacheOptions,
        versions: Sequence[CachedVersion],
        read_thread_count: int,
        counters: Counters | None = None,
        core_count: int = 1,
    ) -> None:
        _raise_mmap_threshold()
        self.counters = counters or Counters()
        self.cache = Cache(cache_options.directory, cache_options.max_bytes, versions)
        self.cancelled = threading.Event()
        self.read_pool = self._create_pool(read_thread_count, "read")
        self.slice_pool = self._create_pool(min(read_thread_count, _MAX_SLICE_THREADS), "slice")
        # Arrow retains a heap of some 15 MB for each thread that allocates slices.
        self.copy_pool = self._create_pool(1, "copy")
        self.decode_pool = self._create_pool(min(core_count, 16), "decode")
        self._pools = (self.read_pool, self.slice_pool, self.copy_pool, self.decode_pool)
        self._cache_write_pool = self._create_pool(min(-(-core_count // 4), _MAX_WRITE_THREADS), "cache")
        self._write_slots = threading.Semaphore(_MAX_PENDING_WRITES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def submit_cache_write(self, key: CacheKey, data: BytesLike) -> None:
        """Cache a block on dedicated threads, so that reads are not delayed by the cache's lock.

        Args:
            key: Identifies the block.
            data: Its stored bytes. The call blocks while too many writes are pending.
        """
        self._write_slots.acquire()
        future = self._cache_write_pool.submit(self.cache.put, key, data)
        future.add_done_callback(lambda _: self._write_slots.release())

    def cancel(self) -> None:
        """Cancel queued reads and retries, without waiting for those that are running."""
        self.cancelled.set()
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        """Cancel queued reads, finish the pending cache writes, and release the cache lease."""
        self.cancel()
        for pool in (*self._pools, self._cache_write_pool):
            pool.shutdown()
        self.cache.close()

    def _create_pool(self, thread_count: int, name: str) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(thread_count, f"shardmill-{name}", cancel_retries_on, (self.cancelled,))
