"""Pause Python's garbage collector while millions of acyclic objects are allocated."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Disable the collector inside the context. Full collections would double the allocation time."""
    was_enabled = gc.isenabled()
    if was_enabled:  # If it is disabled, another thread may be about to enable it.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
