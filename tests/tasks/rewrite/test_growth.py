"""The estimated size of rows under a wider schema, compared with their converted size."""

import pyarrow as pa
import pytest

from shardmill.format.statistics import STATISTIC_TYPE, compute_statistics
from shardmill.format.types import BFLOAT16_TYPE, JSON
from shardmill.format.values import conform_batch
from shardmill.tasks.rewrite.growth import RowShape

VECTOR = pa.list_(pa.float32(), 256)
NARROW_STRUCT = pa.struct({"a": pa.int8()})
WIDE_STRUCT = pa.struct({"a": pa.int8(), "vector": VECTOR})


@pytest.mark.parametrize(
    ("value", "stored_type", "data_type"),
    [
        (None, pa.null(), VECTOR),
        (None, pa.null(), pa.list_(pa.list_(BFLOAT16_TYPE, 8), 8)),
        (None, pa.null(), JSON),
        (None, pa.string(), VECTOR),
        (1, pa.int8(), pa.float64()),
        ([1] * 50, pa.list_(pa.int8()), pa.list_(pa.int64())),
        ([1] * 50, pa.list_(pa.int8(), 50), pa.list_(pa.int64(), 50)),
        ([1] * 50, pa.list_(pa.int8(), 50), pa.list_(pa.int64())),
        ([None] * 5, pa.list_(pa.null()), pa.list_(VECTOR)),
        ({"a": 1}, NARROW_STRUCT, WIDE_STRUCT),
        ([{"a": 1}] * 5, pa.list_(NARROW_STRUCT), pa.list_(WIDE_STRUCT)),
        ([[{"a": 1}] * 40], pa.list_(pa.list_(NARROW_STRUCT)), pa.list_(pa.list_(WIDE_STRUCT))),
        ([(1, {"a": 1})] * 40, pa.map_(pa.int8(), NARROW_STRUCT), pa.map_(pa.int8(), WIDE_STRUCT)),
        ({"a" * 100: 1}, pa.struct({"a" * 100: pa.int8()}), JSON),
    ],
)
def test_estimate_is_close_to_converted_size(value, stored_type, data_type):
    batch = pa.record_batch({"value": pa.array([value] * 100, stored_type)})
    schema = pa.schema({"value": data_type})
    statistics = pa.array(compute_statistics(batch, 0), STATISTIC_TYPE).to_pylist()
    converted_nbytes = conform_batch(batch, schema).nbytes
    for shape in (
        RowShape.from_batch(batch),
        RowShape.from_statistics(batch.schema, 100, batch.nbytes, statistics),
    ):
        # The estimate counts validity bitmaps that may be absent, and offsets as items where it has no count.
        assert 0.95 * converted_nbytes <= shape.estimate_nbytes(schema) <= 1.2 * converted_nbytes
