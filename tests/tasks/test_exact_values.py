"""Objects in lists, `json` columns and the inputs of transforms equal the source values exactly."""

import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import ShardmillError
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.jsonl import lines
from tests.support.effort import get_repeat_count
from tests.support.ingestion import read_rows, run_cli_json, run_ingestion
from tests.support.shards import write_jsonl, write_parquet, write_tar
from tests.tasks.readers.helpers import read_shards

pytestmark = pytest.mark.integration

PLAIN_CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
TOOL_CALL_CHAT = [
    {"role": "assistant", "calls": [{"args": {"days": 2}}, {"args": {"days": 0.5, "unit": "C"}}]}
]

values = st.sampled_from([2, 0.5, 2.0, "C", None, True, [1, 2.5], [], {"n": 1}, {"n": 1.5}])
objects = st.dictionaries(st.sampled_from(["days", "unit"]), values, min_size=1)
shards = st.lists(st.lists(st.lists(objects, max_size=2), min_size=1, max_size=8), min_size=1, max_size=3)


def serialize_rows(rows):
    """Return a string for comparison which, unlike `==`, distinguishes 2 from 2.0."""
    return json.dumps(rows, sort_keys=True)


@settings(max_examples=get_repeat_count(150, 1500))
@given(shards)
def test_objects_in_lists_round_trip_across_rows_batches_and_shards(tmp_path_factory, shards):
    directory = tmp_path_factory.mktemp("raw")
    paths = [
        write_jsonl(directory / f"{n}.jsonl", [{"x": x} for x in shard]) for n, shard in enumerate(shards)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "BATCH_BYTES", 60)
        patch.setattr(lines, "SCHEMA_SAMPLE_BYTES", 30)
        assert serialize_rows(read_shards(*paths).rows) == serialize_rows(
            [{"x": x} for shard in shards for x in shard]
        )


@settings(max_examples=get_repeat_count(25, 250))
@given(shards)
def test_objects_in_lists_round_trip_across_appends_without_rejects(scheduler, tmp_path_factory, shards):
    directory = tmp_path_factory.mktemp("raw")
    for number, shard in enumerate(shards):
        run_ingestion(
            write_jsonl(directory / f"{number}.jsonl", [{"x": x} for x in shard]),
            to=directory / "out",
            scheduler=scheduler,
        )
    assert serialize_rows(read_rows(directory / "out")) == serialize_rows(
        [{"x": x} for shard in shards for x in shard]
    )


def test_append_of_chats_rejects_only_rows_that_are_not_chats(ingest, tmp_path):
    ingest(write_jsonl(tmp_path / "a.jsonl", [{"messages": PLAIN_CHAT}]), to=tmp_path / "out")
    rows = [{"messages": PLAIN_CHAT}] * 99 + [{"messages": TOOL_CALL_CHAT}]
    path = write_jsonl(tmp_path / "b.jsonl", [*rows, {"messages": "Hello"}, {"messages": ["Hello"]}])
    assert ingest(path, to=tmp_path / "out", max_rejected_rows=2).rows_rejected == 2
    assert serialize_rows(read_rows(tmp_path / "out")[1:]) == serialize_rows(rows)


def test_appended_objects_may_have_new_keys(ingest, tmp_path):
    rows = [{"meta": {"a": 1}}, {"meta": None}, {"meta": {"b": 1, "c": 2, "d": 3}}, {"meta": {"a": 5}}]
    ingest(write_jsonl(tmp_path / "a.jsonl", rows[:2]), to=tmp_path / "out")
    ingest(
        write_jsonl(tmp_path / "b.jsonl", [*rows[2:], {"meta": 7}]), to=tmp_path / "out", max_rejected_rows=1
    )
    assert read_rows(tmp_path / "out") == rows


@pytest.mark.parametrize("transform", [None, "builtins:dict"])
def test_column_declared_json_round_trips_across_appends(ingest, tmp_path, transform):
    rows = [{"n": n, "box": {"w": n}, "meta": {"args": [n]}} for n in (2, 0.5)]
    columns = {"n": "json", "box": "struct<w: json>", "meta.args": "json"}
    for name in "ab":
        ingest(
            write_jsonl(tmp_path / f"{name}.jsonl", rows),
            to=tmp_path / "out",
            columns=columns,
            transform=transform,
        )
    assert serialize_rows(read_rows(tmp_path / "out")) == serialize_rows(rows * 2)


def format_row(row):
    return {"input": repr(row)}


def test_row_transform_receives_each_row_unmodified(ingest, tmp_path):
    rows = [{"days": 2, "box": {"w": 1}}, {"unit": "C", "days": 0.5, "box": {"w": 0.5}}]
    write_jsonl(tmp_path / "raw/lang=de/a.jsonl", rows)
    write_tar(tmp_path / "raw/lang=de/b.tar", {"0.json": {"n": 2}, "1.json": {"n": 0.5}, "1.png": b"x"})
    ingest(tmp_path / "raw", to=tmp_path / "out", transform="tests.tasks.test_exact_values:format_row")
    samples = [{"__key__": "0", "json": {"n": 2}}, {"__key__": "1", "json": {"n": 0.5}, "png": b"x"}]
    assert [row["input"] for row in read_rows(tmp_path / "out")] == [
        repr(row | {"lang": "de"}) for row in rows + samples
    ]


def nest_fields(row):
    return {"fields": row}


def test_thousands_of_keys_are_rejected_unless_a_transform_nests_them(ingest, tmp_path):
    rows = [{f"key{n}": n} for n in range(3000)]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(ShardmillError, match=r"different fields, but at most 1 each.*row transform"):
        ingest(path, to=tmp_path / "out")
    ingest(path, to=tmp_path / "out", transform="tests.tasks.test_exact_values:nest_fields")
    assert read_rows(tmp_path / "out") == list(map(nest_fields, rows))


def drop_rows_without_text(row):
    return row if row.get("text") else None


def test_run_fails_if_it_drops_all_rows_or_exceeds_the_limit(ingest, tmp_path):
    def run(**limit):
        return ingest(
            tmp_path / "raw",
            to=tmp_path / "out",
            transform="tests.tasks.test_exact_values:drop_rows_without_text",
            **limit,
        )

    write_parquet(tmp_path / "raw/a.parquet", {"text": ["a", "b", "c", ""]})
    with pytest.raises(ShardmillError, match="dropped 1 row of 4, and the limit is 10%"):
        run(max_dropped_rows="10%")
    assert run().rows == 3
    write_parquet(tmp_path / "raw/b.parquet", {"content": ["d", "e"]})
    with pytest.raises(ShardmillError, match="dropped every row, 2 in all"):
        run()
    assert run(max_dropped_rows="100%").rows_dropped == 2


@pytest.mark.parametrize(
    ("content", "limit", "expected_reject_count"),
    [(b"502 Bad Gateway", {"max_rejected_rows": 1}, 1), ({"error": 502}, {"max_dropped_rows": 1}, 0)],
)
def test_emptied_source_keeps_its_rows_until_pruned(ingest, tmp_path, content, limit, expected_reject_count):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    dataset = tmp_path / "out"
    run = partial(
        ingest,
        tmp_path / "*.jsonl",
        to=dataset,
        transform="tests.tasks.test_exact_values:drop_rows_without_text",
    )
    run()
    write_jsonl(path, [content])
    with pytest.raises(ShardmillError, match="Nothing was published"):
        run()
    write_jsonl(tmp_path / "b.jsonl", [{"text": "b"}])
    assert run(**limit).plan["emptied"] == [str(path)]
    assert read_rows(dataset) == [{"text": "a"}, {"text": "b"}]
    assert len(run_cli_json("rejects", dataset)) == expected_reject_count
    assert run(prune=True, **limit).rows_removed == 1


def test_keys_omitted_by_keep_do_not_count_towards_the_limit(ingest, tmp_path):
    rows = [{"meta": {"id": n}, "stars": n % 2, f"key{n}": n} for n in range(3000)]
    settings = {"keep": ["meta.id"], "columns": {"stars": {"min": 1}}, "max_rejected_rows": "50%"}
    ingest(write_jsonl(tmp_path / "a.jsonl", rows), to=tmp_path / "out", **settings)
    assert read_rows(tmp_path / "out") == [{"meta.id": n} for n in range(1, 3000, 2)]
