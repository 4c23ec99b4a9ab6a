"""Read memory by address, so that one native call can gather from hundreds of blocks.

NumPy and Arrow gather from one array at a time, so the entire address space is wrapped as one array. The
caller must keep alive the buffers that its addresses point into. Only the mode in `bounds` verifies that.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.format.types import iter_leaves
from shardmill.loaders.addressing import bounds
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.storage.backends.memory_map import find_truncated_file

_BASE_ADDRESS = 4096
"""Addresses are relative to this one, because an array cannot start at the null pointer."""
_ADDRESS_SPACE = pa.foreign_buffer(_BASE_ADDRESS, 2**60)
_INTEGER_VIEWS = {size: np.frombuffer(_ADDRESS_SPACE, f"i{size}") for size in (1, 2, 4, 8)}

_VIEW_TYPES = (pa.string_view(), pa.binary_view())
_MAX_INLINE_BYTES = 12
"""Arrow stores a value of up to this size inside its view."""
_PAGE_BITS = 30
"""A view's offset has 31 bits, so the address space is divided into buffers of `2**_PAGE_BITS` bytes."""


class Keepalive(list[object]):
    """References to the objects that some addresses point into. Unlike `list`, it supports `weakref`."""


def get_address(buffer: pa.Buffer | NDArray[Any], owner: object = None) -> int:
    """Return the address of a buffer's first byte.

    Args:
        buffer: An Arrow buffer, or a contiguous NumPy array.
        owner: The object that keeps the memory alive while the address is in use. By default, `buffer`.
    """
    arrow_buffer = buffer if isinstance(buffer, pa.Buffer) else pa.py_buffer(buffer)
    address = int(arrow_buffer.address) - _BASE_ADDRESS
    if bounds.IS_ENABLED:
        bounds.register_range(address, arrow_buffer.size, buffer if owner is None else owner)
    return address


def find_truncated_mapping(end_addresses: Indices) -> str | None:
    """Return the path of a mapped file that was truncated, or None.

    Args:
        end_addresses: The address of the last byte of each mapped buffer.
    """
    _INTEGER_VIEWS[1].take(end_addresses)  # It raises SIGBUS, whose handler records the file.
    return find_truncated_file(end_addresses + _BASE_ADDRESS)


def load_integers(bases: Indices, slots: Indices, indices: Counts | int, item_size: int) -> Counts:
    """Return item `indices[i]` of the aligned array of `item_size`-byte integers at `bases[slots[i]]`.

    Args:
        bases: The address of each slot's array.
        slots: For each item, its index into `bases`.
        indices: For each item, its index in that slot's array.
        item_size: 1, 2, 4 or 8.
    """
    item_indices = (bases // item_size).take(slots)
    item_indices += indices
    if bounds.IS_ENABLED:
        bounds.assert_in_bounds(item_indices * item_size, item_size)
    return _INTEGER_VIEWS[item_size].take(item_indices)  # type: ignore[no-any-return]


def remap_indices(bases: Indices, slots: Indices, indices: Counts) -> Counts:
    """Look up `indices[i]` in the int32 array at `bases[slots[i]]`. A base of 0 is the identity mapping.

    Args:
        bases: The address of each slot's array.
        slots: For each item, its index into `bases`.
        indices: For each item, its index in that slot's array.

    Returns:
        The mapped indices. If all bases are 0, `indices` itself.
    """
    if not bases.any():
        return indices
    if bases.all():
        return load_integers(bases, slots, indices, 4)
    remapped = indices.astype(np.int64)
    indirect = np.flatnonzero(bases.take(slots))
    remapped[indirect] = load_integers(bases, slots[indirect], indices[indirect], 4)
    return remapped


def gather_bytes(addresses: Indices, sizes: Counts | int) -> pa.Buffer:
    """Concatenate the byte ranges at `addresses` into a new buffer.

    Args:
        addresses: The first byte of each range.
        sizes: The byte count of each range, or one for all.

    Returns:
        The bytes of all ranges, in order.

    Raises:
        ValueError: If a size is negative.
    """
    count = len(addresses)
    if not count:
        return pa.allocate_buffer(0)
    if bounds.IS_ENABLED:
        bounds.assert_in_bounds(addresses, sizes)
    if not isinstance(sizes, int) and sizes.min() < 0:  # A truncated file's offsets read as zeros.
        raise ValueError("A range has a negative size.")
    # The ranges are the odd-indexed values of one binary array. Arrow sizes its output by the last offset.
    offsets = np.zeros(2 * count + 2, np.int64)
    offsets[1:-1:2] = addresses
    np.add(addresses, sizes, out=offsets[2::2])
    total_size = sizes * count if isinstance(sizes, int) else int(sizes.sum())
    offsets[-1] = -(-total_size // count) * (2 * count + 1)
    buffers = [None, pa.py_buffer(offsets), _ADDRESS_SPACE]
    values = pa.Array.from_buffers(pa.large_binary(), 2 * count + 1, buffers)
    return values.take(np.arange(1, 2 * count, 2)).buffers()[2]


def create_view_array(view_type: pa.DataType, addresses: Indices, sizes: Counts, owner: object) -> pa.Array:
    """Return the byte ranges at `addresses` as a zero-copy Arrow view array that keeps `owner` alive.

    Args:
        view_type: `string_view` or `binary_view`.
        addresses: The first byte of each range.
        sizes: The byte count of each range.
        owner: The object that keeps the ranges' memory alive.
    """
    if bounds.IS_ENABLED:
        bounds.assert_in_bounds(addresses, sizes)
    pages, page_indices = np.unique(addresses >> _PAGE_BITS, return_inverse=True)
    views = np.zeros((len(addresses), 4), np.int32)
    views[:, 0], views[:, 2], views[:, 3] = sizes, page_indices, addresses & ((1 << _PAGE_BITS) - 1)
    inline_rows = np.flatnonzero(sizes <= _MAX_INLINE_BYTES)
    if len(inline_rows):
        byte_mask = np.arange(_MAX_INLINE_BYTES) < sizes[inline_rows, None]
        inline_bytes = np.zeros(byte_mask.shape, np.int8)
        gathered = gather_bytes(addresses[inline_rows], sizes[inline_rows])
        inline_bytes[byte_mask] = np.frombuffer(gathered, np.int8)
        views[inline_rows, 1:] = inline_bytes.view(np.int32)
    buffers = [
        pa.foreign_buffer(_BASE_ADDRESS + (page << _PAGE_BITS), 2**32, owner) for page in pages.tolist()
    ]
    return pa.Array.from_buffers(view_type, len(addresses), [None, pa.py_buffer(views), *buffers])


def has_view_types(schema: pa.Schema) -> bool:
    """Return whether any column may refer to its blocks' memory, as `create_view_array` results do.

    Args:
        schema: That of a gathered batch.
    """
    return any(leaf in _VIEW_TYPES for data_type in schema.types for _, leaf in iter_leaves(data_type))
