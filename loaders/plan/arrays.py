"""Types and operations for arrays of indices."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Counts = NDArray[np.integer[Any]]
Allocate = Callable[[int], NDArray[np.uint8]]
"""Returns that many uninitialised bytes, where a batch's consumer can read them without a copy."""


def scale_exact(values: Counts, numerator: int, denominator: int) -> Indices:
    """Return `values * numerator // denominator`, exact even if the product overflows 64 bits.

    Args:
        values: Integers whose scaled results fit in int64.
        numerator: The multiplier.
        denominator: A positive divisor.
    """
    values_int64 = values.astype(np.int64)
    estimate = (values_int64 * (numerator / denominator)).astype(np.int64)
    # Both products may wrap around, but their true difference is small, so the result is exact.
    return estimate + (values_int64 * numerator - estimate * denominator) // denominator


def group_by_value(values: Indices) -> Iterator[tuple[int, Indices]]:
    """Yield each distinct value with the indices at which it occurs. Efficient for few distinct values.

    Args:
        values: At least one integer. Values and indices are both yielded in ascending order.
    """
    min_value = int(values.min())
    if min_value == values.max():
        yield min_value, np.arange(len(values))
        return
    sort_order = values.argsort(kind="stable")
    for indices in np.split(sort_order, np.flatnonzero(np.diff(values[sort_order])) + 1):
        yield int(values[indices[0]]), indices


def allocate_private(nbytes: int) -> NDArray[np.uint8]:
    """Allocate from Arrow's pool, which reuses its pages.

    Args:
        nbytes: The length of the array.

    Returns:
        Uninitialised bytes.
    """
    return np.frombuffer(pa.allocate_buffer(nbytes), np.uint8)
