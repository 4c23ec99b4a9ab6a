"""How each type of column is registered in the address table, and gathered from it.

A column has a fixed number of *entries* for each block: the addresses of its buffers. A nested column has its
own entries, followed by those of its children. Gathering dereferences them for all requested values at once.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.format.columns import ElementSpec
from shardmill.format.types import JSON, is_list, iter_leaves
from shardmill.format.values import conform_array, insert_nulls, wrap_number_buffer
from shardmill.loaders.addressing.memory import (
    Keepalive,
    create_view_array,
    gather_bytes,
    get_address,
    load_integers,
    remap_indices,
)
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.shuffle_buffer.tensors import flatten_tensor_column
from shardmill.offsets import compute_prefix_sums
from shardmill.sizes import KiB, MiB

_NO_NULLS, _ALL_NULL = 0, -1
_MIN_MEAN_VIEW_BYTES = 8 * KiB
"""Shorter strings are converted to Python objects faster from a contiguous copy than from views."""
_MAX_COPY_BYTES = 32 * MiB


@dataclass(frozen=True)
class GatherIndices:
    """Selects `counts[i]` values, or one if `counts` is None, from `starts[i]` in the block at `slots[i]`."""

    slots: Indices
    starts: Counts
    counts: Counts | None = None
    owner: object = None
    """Keeps the blocks alive. If it is set, long values may be returned as zero-copy views."""

    def expand_ranges(self) -> GatherIndices:
        """Return equivalent indices with one entry for each value."""
        if self.counts is None:
            return self
        offsets = compute_prefix_sums(self.counts)
        starts = (self.starts - offsets[:-1]).repeat(self.counts) + np.arange(offsets[-1])
        return GatherIndices(self.slots.repeat(self.counts), starts, None, self.owner)


class ColumnAccessor(ABC):
    """Registers and gathers one column. The first entry is its validity, so subclasses never see a null."""

    entry_count: int

    def register_buffers(self, array: pa.Array | None, keepalive: Keepalive) -> list[int]:
        """Return a block's entries. The caller keeps `array` alive, and copies are added to `keepalive`.

        Args:
            array: The block's column, or None if the block lacks it.
            keepalive: Receives any copies that the entries point into.
        """
        if array is None or array.null_count == len(array):
            return [_ALL_NULL, *[0] * (self.entry_count - 1)]
        validity = _get_bit_address(array, 0, keepalive) if array.null_count else _NO_NULLS
        return [validity, *self._register_values(array, keepalive)]

    def gather(self, entries: Indices, indices: GatherIndices) -> pa.Array:
        """Return the values at `indices` as one array, with their nulls.

        Args:
            entries: This accessor's part of the address table, as `[entries, slots]`.
            indices: The values to gather.
        """
        if entries[0].any():
            expanded = indices.expand_ranges()
            validity = entries[0].take(expanded.slots)
            is_valid = validity == _NO_NULLS
            nullable = np.flatnonzero(validity > 0)
            is_valid[nullable] = _load_bits(validity[nullable] + expanded.starts[nullable])
            if not is_valid.all():
                valid_indices = GatherIndices(expanded.slots[is_valid], expanded.starts[is_valid])
                return insert_nulls(self._gather_values(entries[1:], valid_indices), is_valid)
        return self._gather_values(entries[1:], indices)

    @abstractmethod
    def _register_values(self, array: pa.Array, keepalive: Keepalive) -> list[int]: ...

    @abstractmethod
    def _gather_values(self, entries: Indices, indices: GatherIndices) -> pa.Array: ...


def create_accessor(name: str, data_type: pa.DataType, element_spec: ElementSpec = None) -> ColumnAccessor:
    """Return the accessor for a column. Lists have variable length, unless `element_spec` is a shape.

    Args:
        name: The column, for error messages.
        data_type: The type to which each block's column is converted.
        element_spec: The shape of every row, a dict of specs for a struct, or None.
    """
    if pa.types.is_struct(data_type):
        field_specs = element_spec if isinstance(element_spec, dict) else {}
        return StructAccessor(data_type, field_specs, f"{name}.")
    if is_list(data_type) or pa.types.is_map(data_type):
        if isinstance(element_spec, list) and next(iter_leaves(data_type))[1] != pa.bool_():
            return _TensorAccessor(name, data_type, element_spec)
        return _ListAccessor(name, data_type)
    if data_type in (pa.string(), pa.binary(), JSON):
        return _BinaryAccessor(data_type)
    return _FixedWidthAccessor(data_type)


class _FixedWidthAccessor(ColumnAccessor):
    """Numbers, booleans, temporal types and decimals."""

    entry_count = 2

    def __init__(self, data_type: pa.DataType) -> None:
        self._data_type = data_type
        self._item_size = 0 if data_type in (pa.bool_(), pa.null()) else data_type.byte_width

    def _register_values(self, array: pa.Array, keepalive: Keepalive) -> list[int]:
        if array.type != self._data_type:
            array = conform_array(array, self._data_type)
            keepalive.append(array)
        if not self._item_size:
            return [_get_bit_address(array, 1, keepalive)]
        return [_get_item_address(array, self._item_size, keepalive)]

    def _gather_values(self, entries: Indices, indices: GatherIndices) -> pa.Array:
        item_size = self._item_size
        if not item_size:
            expanded = indices.expand_ranges()
            bits = _load_bits(entries[0].take(expanded.slots) + expanded.starts)
            return pa.array(bits) if self._data_type == pa.bool_() else pa.nulls(0)
        if indices.counts is None and item_size in (1, 2, 4, 8):
            buffer = pa.py_buffer(load_integers(entries[0], indices.slots, indices.starts, item_size))
        else:
            addresses = entries[0].take(indices.slots) + indices.starts.astype(np.int64) * item_size
            sizes = item_size if indices.counts is None else indices.counts.astype(np.int64) * item_size
            buffer = gather_bytes(addresses, sizes)
        return wrap_number_buffer(buffer, self._data_type)


class _TensorAccessor(ColumnAccessor):
    """Lists of numbers that have the same shape in every row."""

    entry_count = 2

    def __init__(self, name: str, data_type: pa.DataType, shape: Sequence[int]) -> None:
        self._name = name
        self._shape = shape
        [(_, self._item_type)] = iter_leaves(data_type)
        self._row_nbytes = math.prod(shape) * self._item_type.byte_width

    def _register_values(self, array: pa.Array, keepalive: Keepalive) -> list[int]:
        items = conform_array(flatten_tensor_column(self._name, array, self._shape), self._item_type)
        keepalive.append(items)
        return [_get_item_address(items, self._item_type.byte_width, keepalive)]

    def _gather_values(self, entries: Indices, indices: GatherIndices) -> pa.Array:
        addresses = entries[0].take(indices.slots) + indices.starts.astype(np.int64) * self._row_nbytes
        array = wrap_number_buffer(gather_bytes(addresses, self._row_nbytes), self._item_type)
        for length in reversed(self._shape):
            array = pa.FixedSizeListArray.from_arrays(array, length)
        return array


class _BinaryAccessor(ColumnAccessor):
    """Strings, bytes and JSON. The entries are the offsets, the data, and the dictionary indices or 0."""

    entry_count = 4

    def __init__(self, data_type: pa.DataType) -> None:
        self._data_type = data_type
        self._view_type = {pa.string(): pa.string_view(), pa.binary(): pa.binary_view()}.get(data_type)
        self._copy_type = pa.large_binary() if data_type == pa.binary() else pa.large_string()

    def _register_values(self, array: pa.Array, keepalive: Keepalive) -> list[int]:
        indices_address = 0
        if isinstance(array, pa.DictionaryArray):
            indices_address = _get_item_address(array, 4, keepalive)
            array = array.dictionary
        if array.type != self._data_type:
            array = conform_array(array, self._data_type)
            keepalive.append(array)
        data_address = get_address(array.buffers()[2], keepalive)
        return [_get_item_address(array, 4, keepalive), data_address, indices_address]

    def _gather_values(self, entries: Indices, indices: GatherIndices) -> pa.Array:
        expanded = indices.expand_ranges()
        slots = expanded.slots
        value_indices = remap_indices(entries[2], slots, expanded.starts)
        value_offsets = load_integers(entries[0], slots, value_indices, 4)
        sizes = load_integers(entries[0] + 4, slots, value_indices, 4) - value_offsets
        addresses = entries[1].take(slots) + value_offsets
        output_offsets = compute_prefix_sums(sizes)
        max_copy_nbytes = min(_MIN_MEAN_VIEW_BYTES * len(sizes), _MAX_COPY_BYTES)
        if self._view_type and indices.owner and output_offsets[-1] > max_copy_nbytes:
            return create_view_array(self._view_type, addresses, sizes, indices.owner)
        buffers = [None, pa.py_buffer(output_offsets), gather_bytes(addresses, sizes)]
        array = pa.Array.from_buffers(self._copy_type, len(sizes), buffers)
        if self._view_type:
            return array
        return pa.ExtensionArray.from_storage(JSON, array.cast(pa.string()))


class _ListAccessor(ColumnAccessor):
    """Lists and maps. The entries are the offsets and 1 or, for fixed-size lists, 0 and the list size."""

    def __init__(self, name: str, data_type: pa.DataType) -> None:
        self._is_map = pa.types.is_map(data_type)
        self._item_accessor = create_accessor(name, data_type.field(0).type)
        self.entry_count = 3 + self._item_accessor.entry_count

    def _register_values(self, array: pa.Array, keepalive: Keepalive) -> list[int]:
        if isinstance(array, pa.FixedSizeListArray):
            list_size = array.type.list_size
            items = array.values[array.offset * list_size :]
            return [0, list_size, *self._item_accessor.register_buffers(items, keepalive)]
        offsets_address = _get_item_address(array, 4, keepalive)
        return [offsets_address, 1, *self._item_accessor.register_buffers(array.values, keepalive)]

    def _gather_values(self, entries: Indices, indices: GatherIndices) -> pa.Array:
        starts, stops = _load_item_ranges(entries, indices.expand_ranges())
        offsets = pa.array(compute_prefix_sums(stops - starts), pa.int32())
        if indices.counts is not None:  # The items of adjacent lists are contiguous, so copy them together.
            starts, stops = _load_item_ranges(entries, indices)
        counts = stops - starts
        non_empty = np.flatnonzero(counts)
        item_indices = GatherIndices(
            indices.slots[non_empty], starts[non_empty], counts[non_empty], indices.owner
        )
        items = self._item_accessor.gather(entries[2:], item_indices)
        if self._is_map:
            return pa.MapArray.from_arrays(offsets, *items.flatten())
        return pa.ListArray.from_arrays(offsets, items)


class StructAccessor(ColumnAccessor):
    """A struct, or an entire row. A field that a block lacks is null in that block, and uses no memory.

    Args:
        fields: The names and types of the fields.
        element_specs: The element spec of each field, by name.
        name_prefix: Precedes field names in error messages.
    """

    def __init__(
        self, fields: pa.Schema | pa.StructType, element_specs: dict[str, ElementSpec], name_prefix: str = ""
    ) -> None:
        self._accessors = {
            field.name: create_accessor(name_prefix + field.name, field.type, element_specs.get(field.name))
            for field in fields
        }
        entry_counts = [accessor.entry_count for accessor in self._accessors.values()]
        self._entry_starts = compute_prefix_sums(entry_counts).tolist()
        self.entry_count = 1 + self._entry_starts[-1]

    def register_fields(
        self, names: list[str], arrays: Iterable[pa.Array], keepalive: Keepalive
    ) -> list[int]:
        """Return the entries of all fields, without a validity entry for the struct.

        Args:
            names: The fields that the block has.
            arrays: Their values, in the same order.
            keepalive: Receives any copies that the entries point into.
        """
        arrays_by_name = dict(zip(names, arrays, strict=True))
        entries = []
        for name, accessor in self._accessors.items():
            entries += accessor.register_buffers(arrays_by_name.get(name), keepalive)
        return entries

    def gather_fields(self, entries: Indices, indices: GatherIndices) -> dict[str, pa.Array]:
        """Gather each field, from the entries that `register_fields` returned.

        Args:
            entries: This accessor's part of the address table, as `[entries, slots]`.
            indices: The values to gather.

        Returns:
            The array of each field, by name.
        """
        return {
            name: accessor.gather(entries[start:], indices)
            for (name, accessor), start in zip(self._accessors.items(), self._entry_starts, strict=False)
        }

    def _register_values(self, array: pa.Array, keepalive: Keepalive) -> list[int]:
        children = map(array.field, range(array.type.num_fields))
        return self.register_fields(array.type.names, children, keepalive)

    def _gather_values(self, entries: Indices, indices: GatherIndices) -> pa.Array:
        arrays = self.gather_fields(entries, indices)
        if not arrays:
            return pa.repeat(pa.scalar({}, pa.struct([])), len(indices.expand_ranges().slots))
        return pa.StructArray.from_arrays(arrays.values(), list(arrays))


def _load_item_ranges(entries: Indices, indices: GatherIndices) -> tuple[Counts, Counts]:
    """Return the start and stop of the items of each requested range of lists."""
    slots = indices.slots
    list_stops = indices.starts + (1 if indices.counts is None else indices.counts)
    strides = entries[1].take(slots)
    item_starts = remap_indices(entries[0], slots, indices.starts) * strides
    item_stops = remap_indices(entries[0], slots, list_stops) * strides
    return item_starts, item_stops


def _get_item_address(array: pa.Array, item_size: int, keepalive: Keepalive) -> int:
    """Return the address of the array's first value, offset or dictionary index."""
    return get_address(array.buffers()[1], keepalive) + int(array.offset) * item_size


def _get_bit_address(array: pa.Array, buffer_index: int, keepalive: Keepalive) -> int:
    return 8 * get_address(array.buffers()[buffer_index], keepalive) + int(array.offset)


def _load_bits(bit_addresses: Indices) -> NDArray[np.bool_]:
    packed_bits = np.frombuffer(gather_bytes(bit_addresses >> 3, 1), np.uint8)
    return np.asarray(packed_bits >> (bit_addresses & 7) & 1, bool)
