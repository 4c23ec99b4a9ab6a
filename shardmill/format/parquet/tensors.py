"""Convert the tensor extension types of Arrow and Ray to nested lists, which is how a dataset stores arrays.

These types store a flat list, with its shape in the field's metadata or in a sibling field.
"""

import json
import math
import pickle
import pickletools
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.errors import BadShardError
from shardmill.format.values import build_nested_lists, insert_nulls

_MAX_DIMENSIONS = 32
_ARROW_EXTENSIONS = ("arrow.fixed_shape_tensor", "arrow.variable_shape_tensor")
_RAY_EXTENSIONS = (
    "ray.data.arrow_tensor",
    "ray.data.arrow_tensor_v2",
    "ray.data.arrow_variable_shaped_tensor",
)


@dataclass(frozen=True)
class TensorLayout:
    """The storage layout of a tensor column.

    Attributes:
        column_name: The field's name, for error messages.
        item_type: The type of the tensors' items.
        shape: The stored shape, or None if it varies by row.
        axes: For each logical dimension, the index of the stored dimension.
    """

    column_name: str
    item_type: pa.DataType
    shape: list[int] | None
    axes: list[int]

    @property
    def data_type(self) -> pa.DataType:
        """The type of `to_nested_lists`. The lists have fixed sizes if `shape` is fixed and has no zero."""
        data_type = self.item_type
        for axis in reversed(self.axes):
            list_size = self.shape[axis] if self.shape and all(self.shape) else -1
            data_type = pa.list_(data_type, list_size)
        return data_type

    def to_nested_lists(self, storage: pa.Array) -> pa.Array:
        """Convert the column.

        Args:
            storage: The extension array's storage.

        Returns:
            An array of `data_type`.

        Raises:
            BadShardError: If a tensor's item count does not match its shape.
        """
        tensors = storage.drop_null() if storage.null_count else storage
        if self.shape is None:
            flat_lists = tensors.field("data")
            dimension_sizes = tensors.field("shape").flatten().to_numpy()
        else:
            flat_lists = tensors
            dimension_sizes = np.tile(self.shape, len(tensors))
        shapes = dimension_sizes.reshape(len(tensors), len(self.axes))
        if not np.array_equal(pc.list_value_length(flat_lists), shapes.prod(axis=1)):
            raise BadShardError(f'a tensor in "{self.column_name}" does not match its shape. Write it again.')
        items = flat_lists.flatten()
        if self.axes != sorted(self.axes) and len(items):
            items = items.take(self._compute_transposed_indices(shapes))
        array = build_nested_lists(items, shapes[:, self.axes]).cast(self.data_type)
        return insert_nulls(array, np.asarray(storage.is_valid())) if storage.null_count else array

    def _compute_transposed_indices(self, shapes: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the indices of the stored items of all tensors, in logical row-major order."""
        item_counts = shapes.prod(axis=1)
        starts = np.cumsum(item_counts) - item_counts
        indices = [
            start + np.arange(math.prod(shape)).reshape(shape).transpose(self.axes)
            for start, shape in zip(starts, shapes, strict=True)
        ]
        return np.concatenate(indices, axis=None)


def get_tensor_layout(field: pa.Field) -> TensorLayout | None:
    """Read a field's tensor layout from its type or, if the extension is not registered, from its metadata.

    Args:
        field: A field as written.

    Returns:
        The layout, or None unless the field has tensors of at least one dimension.

    Raises:
        BadShardError: If the metadata is invalid, or its permutation is ambiguous.
    """
    storage_type = getattr(field.type, "storage_type", field.type)
    metadata = field.metadata or {}
    extension_name = (
        getattr(field.type, "extension_name", None) or metadata.get(b"ARROW:extension:name", b"").decode()
    )
    if extension_name not in (*_ARROW_EXTENSIONS, *_RAY_EXTENSIONS):
        return None
    try:
        extension_metadata = metadata.get(b"ARROW:extension:metadata", b"")
        shape, axes = _parse_shape_and_axes(field.type, extension_name, extension_metadata)
        list_type = storage_type.field("data").type if shape is None else storage_type
        item_type = list_type.value_type
    except AttributeError, IndexError, KeyError, TypeError, ValueError:
        raise BadShardError(
            f'the shape of its tensor column "{field.name}" cannot be read. Write it again.'
        ) from None
    # pyarrow writes the inverse of the permutation that Arrow specifies, and files do not record which.
    if axes != np.argsort(axes).tolist():
        raise BadShardError(
            f'its tensor column "{field.name}" has the permutation {axes}, which writers define in two ways. '
            "Write it again from np.ascontiguousarray(array)."
        )
    return TensorLayout(field.name, item_type, shape, axes) if axes else None


def _parse_shape_and_axes(
    data_type: pa.DataType, extension_name: str, extension_metadata: bytes
) -> tuple[list[int] | None, list[int]]:
    if isinstance(data_type, pa.FixedShapeTensorType):
        return data_type.shape, data_type.permutation or list(range(len(data_type.shape)))
    if extension_name in _ARROW_EXTENSIONS:  # pyarrow exposes this type's permutation only in its `str`.
        permutation = re.search(r"permutation\W+\[(.*?)\]", f"{data_type} {extension_metadata.decode()}")
        dimension_count = getattr(data_type, "storage_type", data_type).field("shape").type.list_size
        if permutation:
            return None, list(map(int, permutation[1].split(",")))
        return None, list(range(dimension_count))
    if isinstance(data_type, pa.ExtensionType):
        extension_metadata = data_type.__arrow_ext_serialize__()
    integers = _parse_ray_metadata(extension_metadata)
    if "variable" in extension_name:
        return None, list(range(min(integers[0], _MAX_DIMENSIONS)))
    return integers, list(range(len(integers)))


def _parse_ray_metadata(metadata: bytes) -> list[int]:
    """Ray writes a shape, or a number of dimensions, as JSON or as a pickle. A pickle is never executed."""
    if metadata.startswith(pickle.PROTO):
        operations = pickletools.genops(metadata)
        return [int(str(argument)) for opcode, argument, _ in operations if "BININT" in opcode.name]
    return list(map(int, np.ravel(json.loads(metadata))))
