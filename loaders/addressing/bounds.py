"""The bounds-checked mode for tests, which `SHARDMILL_CHECK_ADDRESSES=1` enables at import.

Each buffer whose address is taken is registered until its owner is garbage-collected, and each read must lie
inside one registered buffer. The owner is tracked in place of the buffer, because pyarrow returns a new
Python object on every access to a buffer. That an owner really references its buffer is not checked.
"""

import os
import weakref
from itertools import count

import numpy as np

from shardmill.loaders.plan.arrays import Counts

IS_ENABLED = os.environ.get("SHARDMILL_CHECK_ADDRESSES") == "1"

# Only atomic dict operations are used. A lock could deadlock in a finalizer, or in a forked child.
_live_ranges: dict[int, tuple[int, int]] = {}
_range_ids = count()


def register_range(address: int, size: int, owner: object) -> None:
    """Allow reads of `size` bytes at `address` until `owner` is garbage-collected.

    Args:
        address: The first byte, as `get_address` returns it.
        size: The length of the buffer, in bytes.
        owner: The object that keeps the memory alive. It must support `weakref`.
    """
    range_id = next(_range_ids)
    _live_ranges[range_id] = address, address + size
    weakref.finalize(owner, _live_ranges.pop, range_id)


def assert_in_bounds(addresses: Counts, sizes: Counts | int) -> None:
    """Check a read against the registered buffers.

    Args:
        addresses: The first byte of each range.
        sizes: The byte count of each range, or one for all.

    Raises:
        AssertionError: If a size is negative, or a non-empty range is not inside one live buffer.
    """
    # The sentinel range precedes every address, and contains none.
    min_address = np.iinfo(np.int64).min
    starts, stops = np.array([(min_address, min_address), *sorted(_live_ranges.copy().values())]).T
    # Buffers may overlap, so compare with the largest stop of all that start at or before an address.
    limits = np.maximum.accumulate(stops)[starts.searchsorted(addresses, side="right") - 1]
    range_sizes = np.broadcast_to(sizes, addresses.shape)
    is_invalid = (range_sizes < 0) | ((range_sizes > 0) & (addresses + range_sizes > limits))
    if is_invalid.any():
        index = is_invalid.argmax()
        raise AssertionError(
            f"The read of {range_sizes[index]} bytes at address {addresses[index]:#x} is outside every live "
            f"buffer ({is_invalid.sum()} of {len(addresses)} ranges are invalid)."
        )
