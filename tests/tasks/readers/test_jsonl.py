"""The JSON Lines reader, on both its fast and its exact path."""

import json
import math
import random
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import BadShardError
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.jsonl import lines as jsonl
from tests.support.effort import get_repeat_count
from tests.support.shards import encode_jsonl, write_bytes, write_jsonl
from tests.tasks.readers.helpers import is_equivalent, iter_rows, make_shard, read_shards
from tests.tasks.readers.strategies import json_rows

pytestmark = pytest.mark.integration

VALID_ROWS = [{"id": n, "text": f"line\u2028{n} \u00e9\u4e16", "meta": {"score": n / 4}} for n in range(40)]


@pytest.fixture(params=["one block", "small blocks"])
def block_size(request, monkeypatch):
    """With small blocks, valid rows take the fast path, and schemas are merged across blocks."""
    if request.param == "small blocks":
        monkeypatch.setattr(limits, "BATCH_BYTES", 200)
        monkeypatch.setattr(jsonl, "SCHEMA_SAMPLE_BYTES", 100)


@pytest.fixture
def write_and_read(tmp_path, block_size):
    return lambda rows: read_shards(write_jsonl(tmp_path / "a.jsonl", rows))


@pytest.mark.parametrize(
    "reformat",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \r\n") + b"\n" * 500,
        lambda data: data.replace(b"\n", b" \n\t"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b"\n", b"\n\xef\xbb\xbf"),
        lambda data: encode_jsonl([VALID_ROWS[0], *(dict(reversed(row.items())) for row in VALID_ROWS[1:])]),
    ],
    ids=[
        "bom",
        "crlf",
        "cr",
        "blank lines",
        "spaces",
        "no last newline",
        "concatenated files with boms",
        "key order",
    ],
)
def test_formatting_variants_yield_the_same_rows(tmp_path, block_size, reformat):
    result = read_shards(write_bytes(tmp_path / "a.jsonl", reformat(encode_jsonl(VALID_ROWS))))
    assert (result.rows, result.rejects) == (VALID_ROWS, [])
    assert result.types == {"id": "int64", "text": "string", "meta": "struct<score: float64>"}


@pytest.mark.parametrize(
    ("common_value", "rare_value", "expected_type"),
    [
        ("2020-01-02T03:04:05+05:30", "007", "string"),
        (None, "late", "string"),
        ([], [1], "list<int64>"),
        ([None, None], [None], "list<null>"),
        ([1], [None, 1], "list<int64>"),
        (1.0, 2.0, "float64"),
        (1.5, math.nan, "float64"),
        (1.5, -math.inf, "float64"),
        (1.5, 1e300, "float64"),
        (2**63, 2**64 - 1, "uint64"),
        (-1, 2**63, "json"),
        (1, 10**30 + 1, "json"),
        (1.5, 2**53 + 1, "json"),
        (2**53 + 1, 1.5, "json"),
        ([1.5], [-(2**53) - 1], "json"),
        (1, "n/a", "json"),
        (1, True, "json"),
        ("x", math.nan, "json"),
        ([3, 4], [3, "PER"], "json"),
        ({}, {}, "json"),
        ({"a": 1}, {}, "json"),
        ({"a": 1, "b": 2}, {"a": 1}, "json"),
        ({"a": 1, "b": None}, {"a": 1, "c": None}, "json"),
        ({"a": 1, "b": 2}, {"b": None, "a": 1}, "struct<a: int64, b: int64>"),
        ({"a": 1, "b": 2}, {"a": 1, "b": "two"}, "struct<a: int64, b: json>"),
        ({"a": 1}, None, "struct<a: int64>"),
        ([{"role": "user"}], [{"role": "tool", "name": "ls"}], "json"),
    ],
)
def test_values_round_trip_exactly(write_and_read, common_value, rare_value, expected_type):
    rows = [{"x": value} for value in [common_value] * 60 + [rare_value] + [common_value] * 60]
    result = write_and_read(rows)
    assert json.dumps(result.rows, sort_keys=True) == json.dumps(rows, sort_keys=True)
    assert result.types == {"x": expected_type}


def test_integer_among_floats_becomes_the_equal_float(write_and_read):
    assert (
        repr(write_and_read([{"x": 1}] * 50 + [{"x": 0.5}, {"x": 2}]).rows[-3:])
        == "[{'x': 1.0}, {'x': 0.5}, {'x': 2.0}]"
    )


def test_late_field_is_null_in_earlier_rows(write_and_read):
    assert write_and_read([{}] * 99 + [{"a": 1}, {"b": "x"}]).rows[-3:] == [
        {"a": None, "b": None},
        {"a": 1, "b": None},
        {"a": None, "b": "x"},
    ]


@pytest.mark.parametrize("rows_per_shard", [1, 2, 50])
def test_varying_keys_gain_no_nulls_at_any_shard_size(tmp_path, rows_per_shard):
    rows = [{"counts": {"the": 1, "a": 2, f"word{n}": n}} for n in range(50)]
    starts = range(0, 50, rows_per_shard)
    result = read_shards(
        *(write_jsonl(tmp_path / f"{n}.jsonl", rows[n : n + rows_per_shard]) for n in starts)
    )
    assert (result.rows, result.types) == (rows, {"counts": "json"})


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (rb'{"id": 1, "text": "\ud83d"}', "lone surrogate"),
        (rb'{"id": 1, "text": "\udc00"}', "lone surrogate"),
        (rb'{"\udc00": 1}', "lone surrogate"),
        (b'{"id": 1, "text": "cut', "invalid JSON"),
        (b'{"id": 1}{"id": 2}', "invalid JSON"),
        (b'{"id": 1}\0{"id": 2}', "invalid JSON"),
        (b'{"id": 1, "meta": {"score": Inf}}', "invalid JSON"),
        (b'{"id": 1, "text": "caf\xe9"}', "not UTF-8"),
        (b'{"caf\xe9": 1}', "not UTF-8"),
        (b'{"meta": {"score": 1e999}}', "number out of range"),
        (b'{"id": ' + b"9" * 5000 + b"}", "number out of range"),
        (b'{"id": ' + b"[" * 300 + b"]" * 300 + b"}", "nested too deeply"),
        (b'{"id": ' + b"[" * 100_000 + b"}", "nested too deeply"),
        (b"[1, 2]", "not a JSON object"),
        (b"null", "not a JSON object"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_invalid_line_is_rejected_with_its_number_and_bytes(write_and_read, line, reason):
    result = write_and_read([VALID_ROWS[0], b"", *VALID_ROWS[1:30], line, *VALID_ROWS[30:]])
    assert (result.reject_reasons, result.rejects[0].raw) == ([(32, reason)], line)
    assert (result.rows, result.positions) == (VALID_ROWS, [1, *range(3, 32), *range(33, 43)])


def test_multiline_object_does_not_mask_two_objects_on_one_line(write_and_read):
    result = write_and_read(
        [*VALID_ROWS[:20], b'{"meta":', b'{"score": 1.5}}', b'{"id": 1}{"id": 2}', *VALID_ROWS[20:]]
    )
    assert [position for position, _ in result.reject_reasons] == [21, 22, 23]


def test_raw_record_of_each_row_is_its_line(tmp_path, block_size):
    lines = encode_jsonl(VALID_ROWS).splitlines()
    path = write_bytes(tmp_path / "a.jsonl", b"\r\n".join(lines))
    assert [
        rows.get_raw_record(position)
        for rows in list(iter_rows(make_shard(path)))
        for position in rows.positions
    ] == lines


def test_fast_path_resumes_after_an_invalid_line(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_BYTES", 2**16)
    exact_path_lines = []
    parse_texts = jsonl.parse_texts

    def record_and_parse(texts, *arguments):
        exact_path_lines.extend(texts)
        return parse_texts(texts, *arguments)

    monkeypatch.setattr(jsonl, "parse_texts", record_and_parse)
    result = read_shards(
        write_jsonl(tmp_path / "a.jsonl", [*VALID_ROWS * 100, b"{broken", *VALID_ROWS * 400])
    )
    assert len(result.positions) == 20_000
    assert b"{broken" in exact_path_lines
    assert len(exact_path_lines) < 2_500  # The schema sample and one block.


def test_50_mb_line_is_read(tmp_path):
    rows = [{"text": "a"}, {"text": "b" * 50_000_000}, {"text": "c"}]
    assert read_shards(write_jsonl(tmp_path / "a.jsonl", rows)).rows == rows


def test_deep_values_within_the_nesting_limit_round_trip(write_and_read):
    row = {"x": json.loads('{"a":' * 150 + "1" + "}" * 150), "y": json.loads("[" * 150 + "]" * 150)}
    assert write_and_read([row]).rows == [row]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_utf16_and_utf32_are_rejected(tmp_path, encoding):
    with pytest.raises(BadShardError, match="not UTF-8"):
        read_shards(write_bytes(tmp_path / "a.jsonl", encode_jsonl(VALID_ROWS).decode().encode(encoding)))


@pytest.mark.parametrize(("value", "advice"), [(VALID_ROWS[0], "jq -c"), (VALID_ROWS, "ends in .json")])
def test_indented_json_is_rejected_with_advice(tmp_path, value, advice):
    with pytest.raises(BadShardError, match=advice):
        read_shards(write_bytes(tmp_path / "a.jsonl", json.dumps(value, indent=2).encode()))


@pytest.mark.parametrize("key_count", [3000, 50_000])
def test_rows_with_unbounded_key_names_are_rejected_quickly(tmp_path, key_count):
    path = write_jsonl(tmp_path / "a.jsonl", [{f"key{n % key_count}": n} for n in range(4 * key_count)])
    start = time.process_time()
    with pytest.raises(BadShardError, match=r"(different fields|10,000 columns).*inside one object"):
        read_shards(path)
    assert time.process_time() - start < 5


@pytest.mark.parametrize(
    "rows",
    [
        [{"id": n, f"feature{n % 600}": 1} for n in range(1200)],
        [*VALID_ROWS, {f"key{n}": n for n in range(2500)}, *VALID_ROWS * 10],
    ],
    ids=["sparse features", "one wide row"],
)
def test_many_sparse_columns_are_read(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(limits, "BATCH_BYTES", 2**15)
    assert is_equivalent(read_shards(write_jsonl(tmp_path / "a.jsonl", rows)).rows, rows)


def test_columns_that_are_not_required_do_not_count_towards_the_limit(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": n, f"key{n}": n} for n in range(20_000)])
    assert read_shards(path, required_columns=frozenset(["id"])).rows == [{"id": n} for n in range(20_000)]


@pytest.mark.parametrize("start", [0, 1000, -200])
def test_run_of_zero_bytes_rejects_the_shard(tmp_path, block_size, start):
    data = encode_jsonl(VALID_ROWS)
    with pytest.raises(BadShardError, match=r"run of zero bytes.*Download"):
        read_shards(write_bytes(tmp_path / "a.jsonl", data[:start] + bytes(100) + data[start + 100 :]))


def test_sparse_columns_reduce_the_batch_row_count(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_CELLS", 500)
    rows = [{f"key{n % 50}": n} for n in range(200)]
    result = read_shards(write_jsonl(tmp_path / "a.jsonl", rows))
    assert max(batch.num_rows * batch.num_columns for batch in result.batches) <= 500
    assert is_equivalent(result.rows, rows)
    assert result.positions == list(range(1, 201))


def test_invalid_lines_are_batched_by_the_row_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_ROWS", 100)
    counts = [
        len(rows.rejects) for rows in iter_rows(make_shard(write_jsonl(tmp_path / "a.jsonl", [b"x"] * 1000)))
    ]
    assert sum(counts) == 1000
    assert max(counts) <= 100


@settings(max_examples=get_repeat_count(150, 1500))
@given(rows=json_rows(), data=st.data())
def test_arbitrary_rows_round_trip_under_any_sharding(tmp_path_factory, rows, data):
    directory = tmp_path_factory.mktemp("rows")
    boundaries = [0, *sorted(data.draw(st.lists(st.integers(0, len(rows)), max_size=3))), len(rows)]
    paths = [
        write_jsonl(directory / f"{n}.jsonl", rows[boundaries[n] : boundaries[n + 1]])
        for n in range(len(boundaries) - 1)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "BATCH_BYTES", data.draw(st.sampled_from([1, 60, 2**20])))
        patch.setattr(jsonl, "SCHEMA_SAMPLE_BYTES", 0)
        result = read_shards(*paths)
        patch.setattr(jsonl, "can_parse", lambda schema: False)
        exact_path = read_shards(*paths)
    assert is_equivalent(result.rows, rows)
    assert (repr(result.rows), result.schema) == (repr(exact_path.rows), exact_path.schema)


def generate_irregular_lines(rng):
    """Return regular rows, among which a few change the schema, are invalid or are long."""
    irregular_lines = [b"", b"{broken}", {"id": 0.5}, {"new": [1]}, {"text": None}, {"text": "x" * 2000}]
    lines = [{"id": index, "text": "x" * rng.randrange(30)} for index in range(600)]
    for line in rng.sample(irregular_lines, 4):
        lines.insert(rng.randrange(len(lines)), line)
    return lines


def collect_batches(path, **options):
    batches = []
    try:
        for rows in iter_rows(make_shard(path), **options):
            raw_records = list(map(rows.get_raw_record, rows.positions))
            buffers = rows.batch.serialize().to_pybytes()
            batches.append((rows.batch.schema, buffers, rows.positions, raw_records, rows.rejects))
    except BadShardError as error:
        batches.append(str(error))
    return batches


@pytest.mark.parametrize("seed", range(get_repeat_count(12, 300)))
def test_threads_give_the_same_batches_and_errors(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(limits, "BATCH_BYTES", 400)
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 3000)
    monkeypatch.setattr(jsonl, "SCHEMA_SAMPLE_BYTES", 100)
    ending = [b"", b'{"id": 1}', b'{"id', b"x" * 5000][seed % 4]
    content = encode_jsonl(generate_irregular_lines(random.Random(seed))) + ending
    path = write_bytes(tmp_path / "rows.jsonl", content)
    expected = collect_batches(path)
    parsing_threads = set()
    parse_block = jsonl.parse_block

    def record_thread(*arguments):
        parsing_threads.add(threading.current_thread())
        return parse_block(*arguments)

    monkeypatch.setattr(jsonl, "parse_block", record_thread)
    assert collect_batches(path, thread_count=3) == expected
    parsing_threads.discard(threading.current_thread())
    assert parsing_threads
    assert not any(thread.is_alive() for thread in parsing_threads)


def test_deferred_parsing_gives_the_same_rows(tmp_path, monkeypatch):
    def describe_rows(rows):
        return rows.values, list(rows.positions), rows.rejects, rows.read_count

    monkeypatch.setattr(limits, "BATCH_BYTES", 400)
    monkeypatch.setattr(limits, "BATCH_ROWS", 50)
    lines = [*[b"[]" + b" " * 300] * 4, *generate_irregular_lines(random.Random(0)), *[b"{}"] * 400]
    shard = make_shard(write_jsonl(tmp_path / "rows.jsonl", lines), {"language": "en"})
    expected = list(map(describe_rows, iter_rows(shard, as_values=True)))
    batches = list(iter_rows(shard, as_values=True, defer_parsing=True))
    is_deferred = [rows.parse_deferred is not None for rows in batches]
    assert any(rows.values for rows in batches[: is_deferred.index(True)])
    parsed_batches = [rows.parse_deferred() if rows.parse_deferred else rows for rows in batches]
    assert list(map(describe_rows, parsed_batches)) == expected
