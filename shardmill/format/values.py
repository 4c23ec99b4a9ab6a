"""Convert Arrow arrays to Python values, build arrays, and cast them to the wider types of a union."""

import json
from collections import deque
from collections.abc import Iterator
from itertools import compress, count, pairwise, repeat
from operator import ne, setitem
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.format.dtypes import cast_values, get_dtype, promote_bfloat16, to_arrow_array, view_numbers
from shardmill.format.nested import get_item_offsets, get_items, has_json_leaf, replace_items
from shardmill.format.types import JSON, has_extension_numbers, is_extension_number, iter_leaves
from shardmill.offsets import compute_prefix_sums

_DICTIONARY_SLICE_ROWS = 256
_JSON_ENCODER = msgspec.json.Encoder()
_JSON_DECODER = msgspec.json.Decoder()


def to_values(array: pa.Array) -> list[Any]:
    """Convert a column to Python values.

    Args:
        array: The column.

    Returns:
        One value for each row. JSON text is parsed, and times that `datetime` cannot represent are NumPy's.
    """
    if isinstance(array, pa.JsonArray):
        # The standard library's parser is exact: it reads NaN, and integers of any size.
        parsed_values: list[Any] = json.loads(f"[{','.join(array.storage.fill_null('null').to_pylist())}]")
        return parsed_values
    if isinstance(array, pa.StructArray):
        values: list[Any] = _build_dicts(array.type.names, array.flatten(), len(array))
    elif is_extension_number(array.type):
        values = promote_bfloat16(view_numbers(array)).tolist()
    elif type(array) is pa.ListArray and array.type.value_type.num_fields and len(array):
        offsets = view_offsets(array).tolist()
        first_offset = offsets[0]
        items = to_values(array.values[first_offset : offsets[-1]])
        values = [items[start - first_offset : stop - first_offset] for start, stop in pairwise(offsets)]
    elif array.type.num_fields and (has_json_leaf(array.type) or has_extension_numbers(array.type)):
        items = to_values(get_items(array))
        if isinstance(array, pa.MapArray):
            items = [tuple(entry.values()) for entry in items]
        values = [items[start:stop] for start, stop in pairwise(get_item_offsets(array).tolist())]
    else:
        try:
            return array.to_pylist()  # type: ignore[no-any-return]
        except OverflowError, ValueError:
            return list(map(_convert_with_numpy_times, array))
    if array.null_count:
        for index in np.flatnonzero(array.is_null()).tolist():
            values[index] = None
    return values


def to_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Convert a batch to Python values, like `to_values`.

    Args:
        batch: The rows.

    Returns:
        One dict for each row.
    """
    return _build_dicts(batch.schema.names, batch.columns, batch.num_rows)


def _build_dicts(names: list[str], columns: list[pa.Array], row_count: int) -> list[dict[str, Any]]:
    """Fill the dicts one column at a time, with no Python loop over rows."""
    rows = list(map(dict.copy, repeat(dict.fromkeys(names), row_count)))
    for name, column in zip(names, columns, strict=True):
        deque(map(setitem, rows, repeat(name), to_values(column)), maxlen=0)
    return rows


def _convert_with_numpy_times(scalar: pa.Scalar) -> Any:
    """Use NumPy scalars for the times that `datetime` cannot represent: nanoseconds, and years after 9999."""
    try:
        return scalar.as_py()
    except OverflowError, ValueError:
        if isinstance(scalar, pa.StructScalar):
            return {name: _convert_with_numpy_times(field) for name, field in scalar.items()}
        if isinstance(scalar, pa.MapScalar):
            return [tuple(map(_convert_with_numpy_times, entry.values())) for entry in scalar.values]
        if isinstance(scalar, pa.ListScalar):
            return list(map(_convert_with_numpy_times, scalar.values))
        if pa.types.is_time(scalar.type):
            return np.timedelta64(scalar.value, scalar.type.unit)
        return pa.repeat(scalar, 1).to_numpy(zero_copy_only=False)[0]


def build_json_array(values: list[Any]) -> pa.Array:
    """Serialize Python values as a column of type `JSON`.

    Args:
        values: Values of JSON's types. Floats may be NaN or infinite.

    Returns:
        The column, with an Arrow null for each None.
    """
    lines = _JSON_ENCODER.encode_lines(values)
    if lines.count(b"null") > values.count(None):
        lines = _restore_non_finite_floats(lines, values)
    encoded_values = pc.split_pattern(pa.array([lines], pa.large_binary()), b"\n").flatten()[:-1]
    texts = encoded_values.cast(pa.binary()).view(pa.string())
    if None in values:
        texts = pc.if_else(pc.equal(texts, "null"), None, texts)
    return pa.ExtensionArray.from_storage(JSON, texts)


def _restore_non_finite_floats(lines: bytes, values: list[Any]) -> bytes:
    """msgspec encodes NaN and Infinity as null, so encode the affected values with the standard library."""
    texts = lines.split(b"\n")
    is_altered = map(ne, _JSON_DECODER.decode_lines(lines), values, strict=True)
    for index in compress(count(), is_altered):
        texts[index] = json.dumps(values[index], ensure_ascii=False, separators=(",", ":")).encode()
    return b"\n".join(texts)


def build_lists_like(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Replace the items of lists.

    Args:
        lists: Lists of any layout.
        items: One value for each of `get_items(lists)`.

    Returns:
        Variable-size lists of `items`, with the lengths and nulls of `lists`.
    """
    return replace_items(lists, items, pa.list_(items.type))


def build_nested_lists(items: pa.Array, shapes: NDArray[np.integer[Any]]) -> pa.Array:
    """Build a column of tensors.

    Args:
        items: The tensors' items, concatenated in row-major order.
        shapes: One row with the shape of each tensor.

    Returns:
        Lists that are nested once for each dimension.
    """
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        items = pa.ListArray.from_arrays(pa.array(compute_prefix_sums(lengths), pa.int32()), items)
    return items


def insert_nulls(values: pa.Array, is_valid: NDArray[np.bool_]) -> pa.Array:
    """Invert `drop_null`.

    Args:
        values: One value for each true item of `is_valid`.
        is_valid: The validity of each row of the result.

    Returns:
        `values` where `is_valid` is true, and nulls elsewhere.
    """
    return values.take(pa.array(is_valid.cumsum() - 1, mask=~is_valid))


def view_offsets(array: pa.Array) -> NDArray[np.int32]:
    """View an offset buffer without a copy.

    Args:
        array: Lists, strings or binary values with 32-bit offsets.

    Returns:
        Its `len(array) + 1` offsets. Those of a slice do not start at 0.
    """
    return np.frombuffer(array.buffers()[1], np.int32, len(array) + 1, 4 * array.offset)


def wrap_number_buffer(data: pa.Buffer, data_type: pa.DataType) -> pa.Array:
    """View a buffer as an array without a copy.

    Args:
        data: Contiguous numbers.
        data_type: Their fixed-width type.

    Returns:
        An array without nulls.
    """
    return pa.Array.from_buffers(data_type, len(data) // data_type.byte_width, [None, data])


def cast_to_int64(integers: pa.Array) -> pa.Array:
    """Widen integers. NumPy casts twice as fast as Arrow, and Arrow's memory pool avoids page faults.

    Args:
        integers: An integer array without nulls.

    Returns:
        The same values as int64.
    """
    if integers.type.byte_width == 8:
        return integers.cast(pa.int64())
    buffer = pa.allocate_buffer(8 * len(integers))
    np.frombuffer(buffer, np.int64)[:] = integers.to_numpy()
    return wrap_number_buffer(buffer, pa.int64())


def iter_conformed_slices(batch: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Apply `conform_batch` with bounded memory, since decoding a dictionary can multiply a batch's size.

    Args:
        batch: The rows.
        schema: The target schema.

    Returns:
        Small consecutive slices if `batch` has dictionaries, and otherwise a single batch.
    """
    leaf_types = (leaf_type for data_type in batch.schema.types for _, leaf_type in iter_leaves(data_type))
    row_count = max(1, batch.num_rows)
    step = _DICTIONARY_SLICE_ROWS if any(map(pa.types.is_dictionary, leaf_types)) else row_count
    return (conform_batch(batch[start : start + step], schema) for start in range(0, row_count, step))


def conform_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Cast rows to a wider schema. Columns are matched by name.

    Args:
        batch: The rows.
        schema: Types that represent all their values.

    Returns:
        The same rows under `schema`. A column that `batch` lacks is null.
    """
    if batch.schema.equals(schema):
        return batch
    if not schema.names:
        return batch.select([])
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    return pa.RecordBatch.from_arrays(_conform_fields(columns, schema, batch.num_rows), schema=schema)


def conform_array(array: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Cast a column to a wider type. Struct fields are matched by name.

    Args:
        array: The column.
        data_type: A type that represents all its values.

    Returns:
        The same values as `data_type`. A field that `array` lacks is null.
    """
    if array.type == data_type:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), data_type)
    if data_type == JSON:
        return build_json_array(to_values(array))
    if pa.types.is_struct(data_type):
        children_by_name = dict(zip(array.type.names, array.flatten(), strict=True))
        children = _conform_fields(children_by_name, data_type, len(array))
        null_mask = array.is_null() if array.null_count else None
        return pa.StructArray.from_arrays(children, fields=list(data_type), mask=null_mask)
    if data_type.num_fields:
        return replace_items(array, conform_array(get_items(array), data_type.field(0).type), data_type)
    if is_extension_number(array.type) or is_extension_number(data_type):
        with np.errstate(invalid="ignore"):  # Casting a signalling NaN would warn.
            numbers = cast_values(promote_bfloat16(view_numbers(array)), get_dtype(data_type))
        return to_arrow_array(numbers, np.asarray(array.is_null()) if array.null_count else None)
    return array.cast(data_type)


def _conform_fields(
    arrays: dict[str, pa.Array], fields: pa.Schema | pa.StructType, row_count: int
) -> list[pa.Array]:
    return [
        conform_array(arrays[field.name], field.type)
        if field.name in arrays
        else pa.nulls(row_count, field.type)
        for field in fields
    ]
