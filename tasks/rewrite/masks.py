"""Boolean masks over the rows of chunks. They are kept bit-packed, since a run can mark billions of rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.table.chunk_entries import ChunkEntry

Mask = NDArray[np.bool_]
PackedMask = bytes
"""A mask with eight rows in each byte, most significant bit first."""
RowMasks = dict[str, PackedMask]
"""The marked rows of each chunk that has any, by chunk id."""


def pack_mask(mask: Mask) -> PackedMask:
    """Pack a mask into bits.

    Args:
        mask: One boolean for each row.

    Returns:
        The packed mask.
    """
    return np.packbits(mask).tobytes()


def unpack_mask(packed_mask: PackedMask | None, row_count: int) -> Mask:
    """Unpack a mask.

    Args:
        packed_mask: The result of `pack_mask`, or None if no row is marked.
        row_count: The length of the mask.

    Returns:
        A new array with one boolean for each row.
    """
    if not packed_mask:
        return np.zeros(row_count, bool)
    return np.unpackbits(np.frombuffer(packed_mask, np.uint8), count=row_count).view(bool)


def mark_rows(masks: RowMasks, chunk: ChunkEntry, row_indices: NDArray[Any]) -> None:
    """Add rows to a chunk's mask.

    Args:
        masks: The masks to update in place.
        chunk: The chunk.
        row_indices: Indices within the chunk.
    """
    if len(row_indices):
        mask = unpack_mask(masks.get(chunk.id), chunk.row_count)
        mask[row_indices] = True
        masks[chunk.id] = pack_mask(mask)


def set_bits(packed_mask: NDArray[np.uint8], indices: NDArray[Any]) -> None:
    """Set items of a mask without unpacking it.

    Args:
        packed_mask: The bytes of a `PackedMask`, which are updated in place.
        indices: The items to set.
    """
    np.bitwise_or.at(packed_mask, indices >> 3, (128 >> (indices & 7)).astype(np.uint8))


def get_bits(packed_mask: NDArray[np.uint8], indices: NDArray[Any]) -> Mask:
    """Read items of a mask without unpacking it.

    Args:
        packed_mask: The bytes of a `PackedMask`.
        indices: The items to read.

    Returns:
        One boolean for each of `indices`.
    """
    return np.asarray((packed_mask[indices >> 3] & (128 >> (indices & 7))) != 0)
