"""Leak checks that ignore descriptors which close meanwhile, such as an earlier test's idle connections."""

import os
from collections import Counter
from contextlib import suppress


def count_descriptors():
    """Return how many descriptors this process has open on each file, pipe or socket."""
    counts = Counter()
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            counts[os.readlink(f"/proc/self/fd/{name}")] += 1
    return counts
