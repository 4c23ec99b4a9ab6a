"""The peak memory of a process with its descendants: all that is resident, mapped files included."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

SAMPLE_SECONDS = 0.1
PROPORTIONAL_SAMPLE_SECONDS = 0.5
"""Such a sample walks the page tables, which stalls the page faults of the measured process."""


@contextmanager
def monitor_memory(pid: int, proportional: bool = False) -> Iterator[dict[str, int]]:
    """Yield a dict of peaks: `memory` for the sum over the process tree, and `largest` for one process.

    With `proportional`, the sum divides each shared page among the processes that map it.
    """
    peaks = {"memory": 0, "largest": 0}
    stop_event = threading.Event()

    def take_sample() -> None:
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            processes = [root, *root.children(recursive=True)]
            sizes = [process.memory_info().rss for process in processes]
            total = (
                sum(process.memory_full_info().pss for process in processes) if proportional else sum(sizes)
            )
            peaks.update(memory=max(peaks["memory"], total), largest=max(peaks["largest"], *sizes))

    def sample_memory() -> None:
        while not stop_event.wait(PROPORTIONAL_SAMPLE_SECONDS if proportional else SAMPLE_SECONDS):
            take_sample()
        take_sample()

    thread = threading.Thread(target=sample_memory)
    thread.start()
    try:
        yield peaks
    finally:
        stop_event.set()
        thread.join()
