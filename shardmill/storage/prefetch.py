"""Run a generator on a background thread, a few items ahead of its consumer."""

import threading
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

from shardmill.storage import retry

PREFETCH_DEPTH = 3


def prefetch_items[Item](items: Generator[Item]) -> Generator[Item]:
    """Yield `items`, while a background thread computes up to `PREFETCH_DEPTH` more.

    Args:
        items: A generator that never yields None.

    Returns:
        A generator of the same items. Closing it closes `items`, and cancels any retries in progress.
    """
    cancelled = threading.Event()
    pool = ThreadPoolExecutor(
        max_workers=1,
        thread_name_prefix="shardmill-read-ahead",
        initializer=retry.cancel_retries_on,
        initargs=(cancelled,),
    )
    futures = deque(pool.submit(next, items, None) for _ in range(PREFETCH_DEPTH))
    try:
        while (item := futures.popleft().result()) is not None:
            futures.append(pool.submit(next, items, None))
            yield item
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
        items.close()
