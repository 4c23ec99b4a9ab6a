"""Run blocking calls concurrently."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def map_concurrently[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int = 16,
    max_pending: int | None = None,
) -> Iterator[Result]:
    """Apply a function on a thread pool. An error, or closing the iterator, cancels the pending calls.

    Args:
        function: A blocking function.
        items: Its arguments.
        thread_count: The maximum number of concurrent calls. With 1, they run on the caller's thread.
        max_pending: The maximum number of calls ahead of the consumer. By default, all are submitted at once.

    Yields:
        The results, in the order of `items`.
    """
    if thread_count == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=max_pending)


def read_ahead[Item](items: Iterable[Item], get_depth: Callable[[], int]) -> Iterator[Item]:
    """Take items early, on the caller's thread, for an iterable that starts background work for each.

    Args:
        items: If it raises an exception, the earlier items are yielded first, as they would be at depth 0.
        get_depth: Returns the number of items to hold beyond the one that is yielded.

    Yields:
        The same items.
    """
    pending_items: deque[Item] = deque()
    try:
        for item in items:
            pending_items.append(item)
            while len(pending_items) > get_depth():
                yield pending_items.popleft()
    except Exception:
        yield from pending_items
        raise
    yield from pending_items
