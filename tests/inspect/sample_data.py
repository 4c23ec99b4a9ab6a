"""A dataset with edge cases of every column type, and an in-process runner for the commands."""

import datetime
import io
import math
from decimal import Decimal

import pyarrow as pa
from click.testing import CliRunner
from PIL import Image

from shardmill.cli.main import main
from shardmill.format.values import build_json_array
from tests.support.datasets import publish_tables

MARKUP = '<script>x</script><img src="a">\x1b[31m\u202e'


def run_command(*arguments, status=0):
    """Run `shardmill`, assert its exit status, and return its output."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, color=True)
    assert result.exit_code == status, result.output
    return result.output


def encode_png():
    file = io.BytesIO()
    Image.new("P", (600, 300)).save(file, "PNG")
    return file.getvalue()


def publish_all_types(url):
    first_table = {
        "id": [2**63 - 1, -(2**63), 0],
        "half": pa.array([0.5, None, math.inf], pa.float64()).cast(pa.float16()),
        "nan": [1.0, math.nan, 2.0],
        "flag": [True, False, True],
        "price": [Decimal("9.50"), Decimal("10.25"), None],
        "when": pa.array([1, 2**62, None], pa.timestamp("ns", "UTC")),
        "day": [datetime.date(2020, 1, 2), datetime.date(1999, 1, 1), None],
        "text": [MARKUP, "x" * 100_000, ""],
        MARKUP: [1, 2, 3],
        "image": [encode_png(), b"\x00" * 50_000, None],
        "embedding": pa.array([[0.1] * 768] * 3, pa.list_(pa.float32(), 768)),
        "tokens": [[1, 2, 3], [], None],
        "meta": [{"a": 1, "b": {"c": "x"}}, None, {"a": None, "b": None}],
        "any": build_json_array([1, {"a": MARKUP}, None]),
        "pairs": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
        "nothing": [None] * 3,
        "wider": pa.array([1, 2, 3], pa.int8()),
        "mixed": [1, 2, 3],
    }
    second_table = {"wider": [0.5, 1e300], "mixed": ["a", "b"], "late": [7, 8]}
    return publish_tables(url, first_table, second_table, block_bytes=64)
