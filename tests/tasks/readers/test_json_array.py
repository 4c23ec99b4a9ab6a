"""The reader for `.json` files that contain one array."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import BadShardError
from shardmill.tasks.readers import limits
from tests.support.effort import get_repeat_count
from tests.support.shards import write_bytes, write_jsonl
from tests.tasks.readers.helpers import is_equivalent, read_shards
from tests.tasks.readers.strategies import json_rows

pytestmark = pytest.mark.integration


@settings(max_examples=get_repeat_count(60, 600))
@given(rows=json_rows(), indent=st.sampled_from([None, 2]), block_bytes=st.sampled_from([1, 7, 2**20]))
def test_array_rows_match_the_json_module(tmp_path_factory, rows, indent, block_bytes):
    path = write_bytes(tmp_path_factory.mktemp("rows") / "a.json", json.dumps(rows, indent=indent).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "BATCH_BYTES", block_bytes)
        result = read_shards(path)
    assert is_equivalent(result.rows, json.loads(path.read_bytes()))
    assert result.positions == list(range(1, len(rows) + 1))


def test_json_lines_in_a_json_file_are_read_as_lines(tmp_path):
    assert read_shards(write_jsonl(tmp_path / "a.json.gz", [{"a": 1}, {"a": 2}])).rows == [{"a": 1}, {"a": 2}]


def test_empty_array_has_no_rows(tmp_path):
    result = read_shards(write_bytes(tmp_path / "a.json", b"\xef\xbb\xbf [\r\n]\r\n"))
    assert (result.rows, result.rejects) == ([], [])


def test_invalid_item_is_rejected_with_its_position(tmp_path):
    result = read_shards(write_bytes(tmp_path / "a.json", b'[{"a": 1}, 7, {"a": oops},\n {"a": 4}]'))
    assert result.rows == [{"a": 1}, {"a": 4}]
    assert result.reject_reasons == [(2, "not a JSON object"), (3, "invalid JSON")]
    assert result.rejects[1].raw == b'{"a": oops}'


def test_trailing_data_after_the_array_rejects_the_shard(tmp_path):
    with pytest.raises(BadShardError, match="trailing data"):
        read_shards(write_bytes(tmp_path / "a.json", b'[{"a": 1}]\n[{"a": 2}]'))
