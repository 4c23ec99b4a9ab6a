import runpy

import numpy as np
import pyarrow as pa
import pytest

from shardmill.loaders.addressing import bounds
from shardmill.loaders.addressing.memory import (
    Keepalive,
    create_view_array,
    gather_bytes,
    get_address,
    load_integers,
)

READ_FUNCTIONS = {
    "gather": lambda addresses: gather_bytes(addresses, 8),
    "load": lambda addresses: load_integers(addresses, np.array([0]), 0, 8),
    "view": lambda addresses: create_view_array(pa.binary_view(), addresses, np.array([8]), None),
}


@pytest.mark.parametrize("read", READ_FUNCTIONS.values(), ids=READ_FUNCTIONS)
def test_a_read_outside_a_live_buffer_fails(monkeypatch, read):
    monkeypatch.setattr(bounds, "IS_ENABLED", True)
    # Only 16 bytes of the allocation are registered, so an undetected read cannot crash the process.
    allocation, owner = np.zeros(4, np.int64), Keepalive()
    addresses = np.array([get_address(allocation[1:3], owner)])
    read(addresses)
    read(addresses + 8)
    for offset in (-8, 16):
        with pytest.raises(AssertionError, match="outside every live buffer"):
            read(addresses + offset)
    del owner
    with pytest.raises(AssertionError, match="outside every live buffer"):
        read(addresses)


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("", False)])
def test_the_environment_variable_enables_the_mode(monkeypatch, value, expected):
    monkeypatch.setenv("SHARDMILL_CHECK_ADDRESSES", value)
    assert runpy.run_path(bounds.__file__)["IS_ENABLED"] is expected
