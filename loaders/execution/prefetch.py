"""Create and run jobs ahead of their consumer, on threads that end when the consumer stops."""

import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from shardmill.storage.retry import cancel_retries_on


def prefetch_results[T](
    jobs: Iterator[Callable[[], T]],
    thread_count: int,
    depth: int,
    cancelled: threading.Event,
    cancel: Callable[[], None],
) -> Generator[T]:
    """Yield the results of `jobs` in order, with up to `depth` of them running or waiting.

    Args:
        jobs: It is advanced on a thread of its own.
        thread_count: The threads that run the jobs.
        depth: How far to run ahead.
        cancelled: Set once the consumer stops, which ends the retries of these threads.
        cancel: Called then too. It must unblock `jobs`, and may be called from any thread.
    """
    futures: queue.SimpleQueue[Future[T] | BaseException | None] = queue.SimpleQueue()
    capacity = threading.Semaphore(depth)
    pool = ThreadPoolExecutor(thread_count, "shardmill-job", cancel_retries_on, (cancelled,))

    def submit_jobs() -> None:
        cancel_retries_on(cancelled)
        try:
            for job in jobs:
                capacity.acquire()
                if cancelled.is_set():
                    break
                futures.put(pool.submit(job))
            futures.put(None)
        except BaseException as error:
            futures.put(error)

    def stop_threads() -> None:
        cancelled.set()
        capacity.release()
        cancel()
        pool.shutdown(cancel_futures=True)
        thread.join()

    thread = threading.Thread(target=submit_jobs, name="shardmill-prefetch", daemon=True)
    # A thread that is in native code when Python exits can abort the process.
    stop_once = weakref.finalize(futures, stop_threads)
    thread.start()
    try:
        while isinstance(item := futures.get(), Future):
            capacity.release()
            yield item.result()
        if item is not None:
            raise item
    finally:
        stop_once()
