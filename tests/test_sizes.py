"""Parsing of sizes in bytes."""

import pytest

from shardmill.errors import UsageError
from shardmill.sizes import parse_size


@pytest.mark.parametrize(
    ("size", "expected"),
    [("50GB", 50 * 10**9), ("50GiB", 50 * 2**30), ("1.5 mb", 1_500_000), ("7", 7), (0, 0), (2e9, 2 * 10**9)],
)
def test_parse_size_accepts_decimal_and_binary_units(size, expected):
    assert parse_size(size, "size") == expected


def test_parse_size_rejects_an_unknown_unit():
    with pytest.raises(UsageError, match="size is '5 apples'"):
        parse_size("5 apples", "size")
