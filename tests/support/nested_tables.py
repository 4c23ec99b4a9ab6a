"""Generate randomly nested Arrow arrays in every layout, and convert them to expected Python values."""

import datetime
import json
import random
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa

STRINGS = ["", "a", "é\n", "null", '"quoted"', "a string that is too long to be inlined in a view"]
JSON_TEXTS = ["1", "2.5", '"text"', " null", "true", '{"a": [1, {"b": null}]}', "[]", "{}", str(2**70)]
BYTES = [b"", b"\xff\x00", b"bytes that are too long to be inlined"]
TIMESTAMPS = [datetime.datetime(2020, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)]

LEAVES = [
    ([pa.null()], [None]),
    ([pa.null()], [None]),
    ([pa.string(), pa.large_string(), pa.string_view()], STRINGS),
    ([pa.json_(), pa.json_(pa.large_string()), pa.json_(pa.string_view())], JSON_TEXTS),
    ([pa.json_()], JSON_TEXTS),
    ([pa.binary(), pa.large_binary(), pa.binary_view()], BYTES),
    ([pa.int8(), pa.int32(), pa.int64()], [-1, 0, 7]),
    ([pa.uint64()], [0, 2**64 - 1]),
    ([pa.float16(), pa.float32(), pa.float64()], [0.5, -2.0, float("inf")]),
    ([pa.bool_()], [True, False]),
    ([pa.bool8()], [0, 1]),
    ([pa.uuid()], [bytes(16), bytes(range(16))]),
    ([pa.opaque(pa.large_binary(), "geometry", "vendor")], BYTES),
    ([pa.binary(2)], [b"ab", b"\x00\xff"]),
    ([pa.timestamp("ms", "UTC"), pa.timestamp("us", "Etc/UTC")], TIMESTAMPS),
    ([pa.date32()], [datetime.date(1999, 12, 31)]),
    ([pa.time64("us")], [datetime.time(1, 2, 3)]),
    ([pa.duration("ms")], [datetime.timedelta(seconds=3)]),
    ([pa.decimal32(5, 2), pa.decimal64(12, 2), pa.decimal128(20, 2)], [Decimal("1.50"), Decimal("-0.01")]),
    ([pa.fixed_shape_tensor(pa.int16(), [2, 2])], [[1, 2, 3, 4], [5, 6, 7, 8]]),
]
"""Each entry has types that one column may have in different files, and values for all of them."""


class ArrayGenerator:
    """Arrays with the same `type_seed` hold the same kind of values, in layouts that `rng` varies."""

    def __init__(self, rng: random.Random, is_parquet: bool):
        self._rng = rng
        self._is_parquet = is_parquet

    def make_array(self, type_seed, length, depth, is_field=False):
        """Return a slice, so that the array has an offset."""
        rng = self._rng
        if rng.random() < 0.05:
            return pa.nulls(length)
        offset = rng.choice([0, 0, 3])
        array = self._make_unencoded(random.Random(type_seed), offset + length, depth)
        is_text = array.type in (pa.string(), pa.large_string(), pa.binary())
        if len(array) and rng.random() < (0.4 if is_text else 0.1) and (is_text or not self._is_parquet):
            array = self._encode(array, is_field)
        return array[offset:]

    def _encode(self, values, is_field):
        length = len(values)
        # pyarrow cannot convert run-end encoded struct fields to Python, or concatenate such extension types.
        allows_runs = not (self._is_parquet or is_field or "extension" in str(values.type))
        if allows_runs and self._rng.random() < 0.6:
            run_ends = sorted({length, *self._rng.choices(range(1, length + 1), k=length // 2)})
            return pa.RunEndEncodedArray.from_arrays(pa.array(run_ends, pa.int32()), values[: len(run_ends)])
        if self._is_parquet:  # Its writer refuses nulls in a dictionary.
            return values.dictionary_encode()
        indices = [self._rng.choice([None, *range(min(length, 5))]) for _ in range(length)]
        return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int8()), values)

    def _make_unencoded(self, type_rng, length, depth):
        null_fraction = self._rng.choice([0, 0, 0.3, 0.3, 0.3, 1])
        is_null = [self._rng.random() < null_fraction for _ in range(length)]
        container = type_rng.choice(["leaf", "struct", "struct", "list", "list", "fixed", "map"])
        if not depth or container == "leaf":
            return self._make_leaf(type_rng, is_null)
        mask = pa.array(is_null, pa.bool_())
        if container == "struct":
            names = ["a", "b c", "d"][: type_rng.randint(1, 3)]
            children = [self.make_array(type_rng.random(), length, depth - 1, is_field=True) for _ in names]
            return pa.StructArray.from_arrays(children, names, mask=mask)
        if container == "fixed":
            size = type_rng.randint(1, 2)
            items = self.make_array(type_rng.random(), size * length, depth - 1)
            return pa.FixedSizeListArray.from_arrays(items, size, mask=mask)
        sizes = [0 if flag else self._rng.randint(0, 3) for flag in is_null]
        offsets = np.cumsum([0, *sizes], dtype=np.int32)
        items = self.make_array(type_rng.random(), offsets[-1], depth - 1, is_field=container == "map")
        if container == "map":
            key_type = self._rng.choice([pa.string(), pa.large_string()])
            keys = pa.array([f"key {index}" for index in range(len(items))], key_type)
            return pa.MapArray.from_arrays(offsets, keys, items, mask=mask)
        if self._rng.random() < 0.3:
            view_class = self._rng.choice([pa.ListViewArray, pa.LargeListViewArray])
            return view_class.from_arrays(offsets[:-1], sizes, items, mask=mask)
        return self._rng.choice([pa.ListArray, pa.LargeListArray]).from_arrays(offsets, items, mask=mask)

    def _make_leaf(self, type_rng, is_null):
        data_types, choices = type_rng.choice(LEAVES)
        data_type = self._rng.choice(data_types)
        values = [None if flag else self._rng.choice(choices) for flag in is_null]
        if isinstance(data_type, pa.BaseExtensionType):
            return pa.ExtensionArray.from_storage(data_type, pa.array(values, data_type.storage_type))
        return pa.array(values, data_type)


def get_expected_rows(table):
    """Return pyarrow's rows, with JSON parsed, UUIDs as bytes, and tensors as nested lists."""
    row_type = pa.struct(table.schema)
    return [_interpret_value(row, row_type) for row in table.to_pylist()]


def _interpret_value(value, data_type):
    if value is None:
        return None
    if pa.types.is_dictionary(data_type) or pa.types.is_run_end_encoded(data_type):
        return _interpret_value(value, data_type.value_type)
    if isinstance(data_type, pa.JsonType):
        return json.loads(value)
    if isinstance(data_type, pa.FixedShapeTensorType):
        return np.reshape(value, data_type.shape).tolist()
    if pa.types.is_struct(data_type):
        return {field.name: _interpret_value(value[field.name], field.type) for field in data_type}
    if pa.types.is_map(data_type):
        return [(key, _interpret_value(item, data_type.item_type)) for key, item in value]
    if hasattr(data_type, "value_field"):
        return [_interpret_value(item, data_type.value_type) for item in value]
    return value.bytes if isinstance(value, uuid.UUID) else value


def format_rows(rows):
    """Return one line for each row, sorted by `id`. Unlike `==`, the lines tell 1, 1.0 and True apart."""

    def format_value(value):
        if isinstance(value, datetime.datetime):
            return value.isoformat()
        return value.tolist() if hasattr(value, "tolist") else repr(value)

    ordered_rows = sorted(rows, key=lambda row: int(row["id"]))
    return [json.dumps(row, default=format_value, sort_keys=True) for row in ordered_rows]
