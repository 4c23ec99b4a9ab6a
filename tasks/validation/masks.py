"""Boolean row masks, in which the checks report their results. True marks an invalid row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Mask = NDArray[np.bool_]

CastResult = tuple[pa.Array, Mask]
"""Values cast to a new type, and the rows that it cannot represent. Those rows' values are undefined."""


def make_mask(row_count: int, value: bool = False) -> Mask:
    """Create a constant mask.

    Args:
        row_count: Its length.
        value: The value of every row.

    Returns:
        A writable mask.
    """
    return np.ones(row_count, np.bool_) if value else np.zeros(row_count, np.bool_)


def to_mask(flags: pa.Array) -> Mask:
    """Convert an Arrow array to a mask.

    Args:
        flags: Booleans, of which nulls count as false.

    Returns:
        A writable mask.
    """
    return np.array(flags.fill_null(False).to_numpy(zero_copy_only=False))


def get_list_lengths(list_array: pa.Array) -> NDArray[np.int32]:
    """Count the items of each list.

    Args:
        list_array: An array of lists.

    Returns:
        The length of each list, or 0 for a null.
    """
    return np.asarray(pc.list_value_length(list_array).fill_null(0))


def mask_parent_lists(list_array: pa.Array, item_mask: Mask) -> Mask:
    """Propagate a mask from items to their lists.

    Args:
        list_array: An array of lists.
        item_mask: A mask for `list_array.flatten()`.

    Returns:
        The mask of the lists that contain a masked item.
    """
    mask = make_mask(len(list_array))
    if item_mask.any():
        end_offsets = np.cumsum(get_list_lengths(list_array))
        mask[end_offsets.searchsorted(np.flatnonzero(item_mask), side="right")] = True
    return mask
