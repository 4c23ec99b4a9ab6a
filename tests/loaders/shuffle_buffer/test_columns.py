"""Gathering by address, in the bounds-checked mode."""

from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.loaders.addressing import bounds
from shardmill.loaders.addressing.memory import Keepalive
from shardmill.loaders.shuffle_buffer.columns import GatherIndices, create_accessor

pytestmark = pytest.mark.integration

LEAF_VALUES = {
    pa.bool_(): st.booleans(),
    pa.int8(): st.integers(-128, 127),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.string(): st.text(max_size=20),
    pa.binary(): st.binary(max_size=20),
    pa.date32(): st.dates(),
    pa.decimal128(9, 2): st.decimals(-999, 999, places=2),
}
DATA_TYPES = st.recursive(
    st.sampled_from(list(LEAF_VALUES)),
    lambda children: (
        children.map(pa.list_)
        | children.map(lambda item_type: pa.list_(item_type, 2))
        | children.map(lambda item_type: pa.map_(pa.string(), item_type))
        | st.dictionaries(st.sampled_from("abc"), children, min_size=1).map(pa.struct)
    ),
    max_leaves=4,
)


def build_strategy(data_type):
    """Return a strategy for nullable values of `data_type`."""
    if pa.types.is_struct(data_type):
        strategy = st.fixed_dictionaries({field.name: build_strategy(field.type) for field in data_type})
    elif pa.types.is_map(data_type):
        strategy = st.dictionaries(st.text(max_size=2), build_strategy(data_type.item_type), max_size=2)
    elif pa.types.is_nested(data_type):
        size = getattr(data_type, "list_size", None)
        strategy = st.lists(build_strategy(data_type.value_type), min_size=size or 0, max_size=size or 3)
    else:
        strategy = LEAF_VALUES[data_type]
    return strategy | st.none()


@settings(max_examples=150)
@given(DATA_TYPES, st.data())
def test_gathering_from_several_blocks_equals_arrow_take_for_every_type(data_type, data):
    block_values = st.lists(build_strategy(data_type), min_size=2, max_size=6)
    values_by_block = data.draw(st.lists(block_values, min_size=1, max_size=3))
    blocks = [pa.array(values, data_type)[1:] for values in values_by_block]
    locations = [(slot, row) for slot, block in enumerate(blocks) for row in range(len(block))]
    requested = data.draw(st.lists(st.sampled_from(locations), min_size=1))
    accessor, keepalive = create_accessor("x", data_type), Keepalive()
    with mock.patch.object(bounds, "IS_ENABLED", True):
        entries = np.array([accessor.register_buffers(block, keepalive) for block in blocks]).T
        gathered = accessor.gather(entries, GatherIndices(*np.array(requested).T))
    gathered.validate(full=True)
    assert gathered.to_pylist() == [blocks[slot][row].as_py() for slot, row in requested]
