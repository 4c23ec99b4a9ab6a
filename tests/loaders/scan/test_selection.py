"""Selecting rows with `filter`, `split` and `subset`."""

import datetime
import math
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import UsageError
from shardmill.loaders import Split, StreamingDataLoader, StreamingDataset
from tests.support.datasets import publish_tables
from tests.support.loading import (
    collect_ids,
    flatten,
    make_rank_loaders,
    run_steps,
    write_incompressible_dataset,
    write_numbered_dataset,
)
from tests.support.shards import write_parquet

pytestmark = pytest.mark.integration

ROW_COUNT = 400
START_TIME = datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)
TABLE = pa.table(
    {
        "id": np.arange(ROW_COUNT),
        "score": pa.array(
            [math.nan if n % 97 == 0 else n / ROW_COUNT for n in range(ROW_COUNT)], pa.float32()
        ),
        "label": [None if n % 131 == 0 else n // 40 for n in range(ROW_COUNT)],
        "lang": ["de"] * 150 + ["en"] * 250,
        "meta": [{"size": n % 200} for n in range(ROW_COUNT)],
        "seen": pa.array(
            [START_TIME + datetime.timedelta(days=n) for n in range(ROW_COUNT)], pa.timestamp("ms", "UTC")
        ),
    }
)
INTEGERS = st.integers(-1, ROW_COUNT)
PREDICATES = st.one_of(
    INTEGERS.map(lambda n: pc.field("id") >= n),
    INTEGERS.map(lambda n: pc.field("id") < n + 0.5),
    INTEGERS.map(lambda n: pc.field("score") > n / ROW_COUNT),
    INTEGERS.map(lambda n: pc.field("score") <= n / ROW_COUNT),
    INTEGERS.map(lambda n: pc.field("label") != n // 40),
    INTEGERS.map(lambda n: pc.field("meta", "size") == n),
    INTEGERS.map(lambda n: pc.field("seen") < START_TIME + datetime.timedelta(days=n)),
    st.lists(INTEGERS, min_size=1).map(lambda selected_ids: pc.field("id").isin(selected_ids)),
    st.sampled_from([pc.field("lang") == "en", pc.field("label").is_null(), pc.field("score").is_nan()]),
)
EXPRESSIONS = st.recursive(
    PREDICATES,
    lambda inner: st.one_of(
        inner.map(lambda operand: ~operand),
        st.tuples(inner, inner).map(lambda operands: operands[0] & operands[1]),
        st.tuples(inner, inner).map(lambda operands: operands[0] | operands[1]),
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module", params=["dataset", "parquet"])
def url(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    if request.param == "parquet":
        return write_parquet(directory / "all.parquet", TABLE, row_group_size=37).parent
    return publish_tables(directory, TABLE[:250], TABLE[250:], block_bytes=1500)


def collect_row_ids(dataset):
    return [row["id"] for row in dataset]


@settings(max_examples=60)
@given(EXPRESSIONS)
def test_filter_selects_the_same_rows_as_pyarrow(url, expression):
    expected = TABLE.filter(expression)["id"].to_pylist()
    dataset = StreamingDataset(url, filter=expression, columns=["id"], cache_size=0)
    assert len(dataset) == len(expected)
    assert collect_row_ids(dataset) == expected
    assert collect_row_ids(dataset[::7]) == expected[::7]


def test_selection_keeps_equal_steps_and_resumes_on_another_world_size(url):
    options = {
        "filter": pc.field("label") > 2,
        "split": Split("id", 0, 0.8),
        "subset": 150,
        "version": "latest",
    }
    make_dataset = partial(StreamingDataset, url, shuffle=True, shuffle_buffer="6kB", **options)
    steps = list(run_steps(make_rank_loaders(make_dataset, 3, 7)))
    remaining_steps = run_steps(make_rank_loaders(make_dataset, 2, 9, steps[2][1]))
    yielded_ids = flatten(flatten(batches for batches, _ in [*steps[:3], *remaining_steps]))
    assert sorted(yielded_ids) == collect_row_ids(StreamingDataset(url, **options))
    assert len(yielded_ids) == 150
    min_id = 120  # The first row whose label, id // 40, is above 2.
    assert min(yielded_ids) >= min_id


def test_filters_with_the_same_string_form_do_not_share_a_cache_entry(url, tmp_path):
    first_ids, second_ids = ([*range(50), middle, *range(300, 350)] for middle in (100, 200))
    assert str(pc.field("id").isin(first_ids)) == str(pc.field("id").isin(second_ids))
    for selected_ids in (first_ids, second_ids):
        assert (
            collect_row_ids(
                StreamingDataset(url, filter=pc.field("id").isin(selected_ids), cache_dir=tmp_path)
            )
            == selected_ids
        )


def test_filter_reads_only_outlines_of_candidate_blocks_and_is_cached(bucket, proxy, tmp_path):
    url = write_incompressible_dataset(f"{bucket}/data", megabytes=4)
    make_dataset = partial(StreamingDataset, url, storage_options=proxy.options, cache_dir=tmp_path)
    assert len(make_dataset(filter=pc.bit_wise_and(pc.field("id"), 1) == 0)) == 488
    assert [
        path.split("/")[3] for method, path in proxy.requests if ".arrow" in path and method == "GET"
    ] == ["outlines"]

    proxy.requests.clear()
    assert len(make_dataset(filter=pc.bit_wise_and(pc.field("id"), 1) == 0)) == 488
    assert len(make_dataset(filter=pc.field("id") > 5000)) == 0
    assert not [path for _, path in proxy.requests if ".arrow" in path]

    loader = StreamingDataLoader(make_dataset(filter=pc.field("id") < 20), 8)
    assert flatten(collect_ids(loader)) == list(range(20))
    max_fetched_bytes = 150_000  # 20 rows of 4 KiB span two blocks of 64 KiB.
    assert loader.stats()["bytes_fetched"] < max_fetched_bytes


@pytest.mark.parametrize("key", ["id", "text"])
def test_splits_are_disjoint_complete_and_stable_under_appends(tmp_path, key):
    url, splits = write_numbered_dataset(tmp_path, 2000, block_bytes=20_000), Split.by(key, 0.7, 0.2, 0.1)
    ids_by_split = [collect_row_ids(StreamingDataset(url, split=split)) for split in splits]
    assert sorted(flatten(ids_by_split)) == list(range(2000))
    tolerance = 60  # About three standard deviations of a binomial with n=2000 and p=0.7.
    assert [len(split_ids) for split_ids in ids_by_split] == pytest.approx([1400, 400, 200], abs=tolerance)
    write_numbered_dataset(url, 500, first_id=2000)
    assert [
        [n for n in collect_row_ids(StreamingDataset(url, split=split)) if n < 2000] for split in splits
    ] == ids_by_split


@pytest.mark.parametrize(("subset", "row_count"), [(0.25, 100), (7, 7), (1.0, ROW_COUNT)])
def test_subset_has_the_exact_size_spans_the_dataset_and_ignores_the_seed(url, subset, row_count):
    selected_ids = collect_row_ids(StreamingDataset(url, subset=subset))
    assert len(set(selected_ids)) == row_count == len(StreamingDataset(url, subset=subset))
    assert max(selected_ids) - min(selected_ids) > ROW_COUNT / 2
    assert sorted(collect_row_ids(StreamingDataset(url, subset=subset, shuffle=True, seed=5))) == selected_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filter": pc.field("scor") > 1}, 'no column "scor". Did you mean "score"'),
        ({"filter": pc.field("meta", "sise") > 1}, "no field"),
        ({"filter": pc.field("lang") > 1}, "no kernel"),
        ({"filter": pc.field("id") + 1}, "not true or false"),
        ({"filter": "id > 1"}, "Give a pyarrow expression"),
        ({"split": "train"}, "Split.by"),
        ({"split": Split("score", 0, 0.5)}, "needs a key of integers"),
        ({"subset": 1.5}, "subset is 1.5"),
        ({"subset": 401}, "only 400"),
    ],
)
def test_invalid_selection_raises(url, options, message):
    with pytest.raises(UsageError, match=message):
        len(StreamingDataset(url, **options))
