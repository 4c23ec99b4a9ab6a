"""Thread-safe counters for a loader's statistics."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

STAGES = ("fetch", "gather", "decode", "collate", "transform", "transfer")
"""Their counters hold nanoseconds."""


class Counters:
    """Named totals that several threads increment. A pickled copy starts at zero."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._active_thread_counts: Counter[str] = Counter()
        self._accrued_times: dict[str, int] = {}

    def __reduce__(self) -> tuple[type[Counters], tuple[()]]:
        return Counters, ()

    def add(self, name: str, amount: int) -> None:
        """Increment one total.

        Args:
            name: The counter, which starts at 0.
            amount: Bytes, rows or nanoseconds, depending on the counter.
        """
        with self._lock:
            self._counts[name] += amount

    def add_counts(self, counts: Counter[str]) -> None:
        """Increment several totals atomically.

        Args:
            counts: The increments, by name.
        """
        with self._lock:
            self._counts.update(counts)

    def get_counts(self) -> Counter[str]:
        """Return a copy of the totals, in which an unused name counts 0."""
        with self._lock:
            return self._counts.copy()

    def take_counts(self) -> Counter[str]:
        """Return the totals, and reset them to zero."""
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return counts

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Count the wall time during which at least one thread is in `stage`.

        Unlike a sum over threads, that approaches the elapsed time only for the stage that limits the rate.

        Args:
            stage: One of `STAGES`.
        """
        self._change_thread_count(stage, 1)
        try:
            yield
        finally:
            self._change_thread_count(stage, -1)

    def _change_thread_count(self, stage: str, change: int) -> None:
        with self._lock:
            now = time.perf_counter_ns()
            if self._active_thread_counts[stage]:
                self._counts[stage] += now - self._accrued_times[stage]
            self._accrued_times[stage] = now
            self._active_thread_counts[stage] += change
