"""Best-fit packing, and batches within a budget."""

from functools import partial
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from shardmill.errors import ShardmillError, UsageError
from shardmill.loaders import Budget, Mixture, Pack, Pad, StreamingDataLoader, StreamingDataset
from shardmill.loaders.batching import pool_table
from shardmill.offsets import compute_prefix_sums
from tests.support.datasets import publish_tables
from tests.support.loading import collect_ids, flatten, make_rank_loaders, run_steps
from tests.support.shards import write_parquet

pytestmark = pytest.mark.integration

ALIGNED_COLUMNS = ["input_ids", "labels"]


def make_chat_table(lengths, first_id=1):
    """Each token is its document's id, and each label is 1000 times that id."""
    ids = first_id + np.arange(len(lengths), dtype=np.int32)
    offsets = compute_prefix_sums(lengths).astype(np.int32)
    tokens, labels = (pa.ListArray.from_arrays(offsets, ids.repeat(lengths) * scale) for scale in (1, 1000))
    return pa.table({"id": ids, "seconds": np.array(lengths) / 10, "input_ids": tokens, "labels": labels})


def sample_log_normal(count, max_length):
    return np.random.default_rng(0).lognormal(6, 1, count).astype(int).clip(1, max_length)


def write_dataset(directory, table, is_parquet):
    if is_parquet:
        return write_parquet(directory / "a.parquet", table, row_group_size=5)
    return publish_tables(directory, table, block_bytes=1500)


def iter_documents(batch):
    """Yield the id and length of each document, and assert that its labels and positions are correct."""
    for tokens, labels, positions in zip(
        *(batch[name].tolist() for name in [*ALIGNED_COLUMNS, "position_ids"]), strict=True
    ):
        starts = [index for index, position in enumerate(positions) if position == 0]
        for start, stop in zip(starts, [*starts[1:], len(tokens)], strict=True):
            row_id, length = tokens[start], stop - start
            assert tokens[start:stop] == [row_id] * length
            assert positions[start:stop] == list(range(length))
            assert labels[start:stop] == [-100] + [row_id * 1000 or -100] * (length - 1)
            if row_id:
                yield row_id, length


@pytest.fixture(autouse=True)
def _use_small_pools(request):
    """Give small datasets several pools. The test of packing efficiency keeps the default."""
    bins_per_pool = 128 if "log_normal" in request.node.name else 3
    with mock.patch.object(pool_table, "_TARGET_BINS_PER_POOL", bins_per_pool):
        yield


LENGTHS = st.lists(st.integers(0, 60), min_size=1, max_size=80)


@settings(max_examples=30)
@given(LENGTHS, st.integers(1, 100), st.booleans(), st.booleans())
def test_best_fit_yields_each_document_once_unsplit_and_masks_its_first_label(
    tmp_path_factory, lengths, seq_len, shuffle, is_parquet
):
    url = write_dataset(tmp_path_factory.mktemp("data"), make_chat_table(lengths), is_parquet)
    pack = Pack(ALIGNED_COLUMNS, seq_len, split=False, truncate=True)
    loader = StreamingDataLoader(StreamingDataset(url, pack=pack, shuffle=shuffle, shuffle_buffer="4kB"), 3)
    for _ in range(2):
        batches = list(loader)
        assert len(batches) == len(loader)
        assert all(batch["labels"].shape[1] == seq_len for batch in batches)
        expected = [(row_id, min(length, seq_len)) for row_id, length in enumerate(lengths, 1) if length]
        assert sorted(flatten(map(iter_documents, batches))) == expected


@settings(max_examples=15)
@given(LENGTHS, st.integers(1, 100), st.booleans())
def test_aligned_columns_are_split_at_the_same_offsets_with_first_labels_masked(
    tmp_path_factory, lengths, seq_len, shuffle
):
    url = write_dataset(tmp_path_factory.mktemp("data"), make_chat_table(lengths), is_parquet=False)
    loader = StreamingDataLoader(
        StreamingDataset(url, pack=Pack(ALIGNED_COLUMNS, seq_len), shuffle=shuffle), 3
    )
    assert (
        sum(length for _, length in flatten(map(iter_documents, loader))) == sum(lengths) // seq_len * seq_len
    )


@settings(max_examples=30)
@given(LENGTHS, st.integers(60, 300), st.booleans(), st.booleans(), st.booleans())
def test_each_row_is_yielded_once_in_a_batch_within_the_budget(
    tmp_path_factory, lengths, size, shuffle, is_parquet, is_numeric
):
    url = write_dataset(tmp_path_factory.mktemp("data"), make_chat_table(lengths), is_parquet)
    dataset = StreamingDataset(url, columns=["id"], shuffle=shuffle, filter=pc.field("id") != 2)
    loader = StreamingDataLoader(
        dataset, budget=Budget("seconds", size / 10) if is_numeric else Budget("input_ids", size)
    )
    batches = collect_ids(loader)
    assert len(batches) == len(loader)
    assert sorted(flatten(batches)) == [row_id for row_id in range(1, len(lengths) + 1) if row_id != 2]
    assert all(len(batch) * max(lengths[row_id - 1] for row_id in batch) <= size for batch in batches)


def test_log_normal_lengths_fill_sequences_and_batches(tmp_path):
    lengths = sample_log_normal(20_000, 4096)
    url = publish_tables(tmp_path, make_chat_table(lengths))
    packed = StreamingDataset(url, pack=Pack(ALIGNED_COLUMNS, 4096, split=False), shuffle=True)
    assert lengths.sum() / (len(packed) * 4096) > 0.99

    loader = StreamingDataLoader(
        StreamingDataset(url, pad=Pad("input_ids"), columns=["id", "input_ids"], shuffle=True),
        budget=Budget("input_ids", 16384),
    )
    first_epoch, second_epoch = list(loader), list(loader)
    assert lengths.sum() / sum(batch["input_ids"].numel() for batch in first_epoch) > 0.95
    widths = [batch["input_ids"].shape[1] for batch in first_epoch]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.2
    assert (
        len({*map(frozenset, collect_ids(first_epoch))} & {*map(frozenset, collect_ids(second_epoch))})
        < len(first_epoch) / 4
    )
    assert np.median([np.ptp(batch) for batch in collect_ids(first_epoch)]) > len(lengths) / 2


@settings(max_examples=25)
@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 30), st.booleans(), st.integers(0, 9))
def test_a_mixture_resumes_on_any_world_size_with_each_row_once(
    tmp_path_factory, world_size, resumed_world_size, completed_steps, is_packed, seed
):
    directory, random = tmp_path_factory.mktemp("data"), np.random.default_rng(seed)
    urls = [
        write_dataset(
            directory / str(first_id), make_chat_table(random.integers(1, 30, 100), first_id), False
        )
        for first_id in (1, 101)
    ]

    def make_mixture(**options):
        pack = Pack(ALIGNED_COLUMNS, 200, split=False) if is_packed else None
        return Mixture([StreamingDataset(url, version=1, pack=pack) for url in urls], shuffle=True, **options)

    def run_job(world_size, state=None):
        batching = {} if is_packed else {"budget": Budget("input_ids", 200)}
        loaders = make_rank_loaders(make_mixture, world_size, None, state, **batching)
        steps = list(run_steps(loaders, "input_ids" if is_packed else "id"))
        assert state or len(steps) == len(loaders[0])
        ids = [
            flatten(sorted({*flatten(batch)} - {0}) if is_packed else batch for batch in batches)
            for batches, _ in steps
        ]
        return ids, [state for _, state in steps], loaders[0].stats()["rows_repeated"]

    ids, states, repeated_count = run_job(world_size)
    assert (sorted(flatten(ids)), repeated_count) == (list(range(1, 201)), 0)
    completed_steps = min(completed_steps, len(ids) - 1)
    assert run_job(world_size, states[completed_steps - 1])[0] == ids[completed_steps:]
    remaining_ids, _, repeated_count = run_job(resumed_world_size, states[completed_steps - 1])
    assert (
        sorted(flatten(remaining_ids)) == sorted(flatten(ids[completed_steps:]))
        or len(flatten(ids[completed_steps:])) < resumed_world_size
    )


@pytest.mark.parametrize(
    ("lengths", "expected_repeats"), [([10] * 3 + [5, 5] * 5, 0), ([5, 5] * 9 + [10], 0), ([10] * 7, 2)]
)
def test_ranks_split_the_last_bins_unless_all_have_one_row(tmp_path, lengths, expected_repeats):
    make_dataset = partial(
        StreamingDataset, publish_tables(tmp_path, make_chat_table(lengths)), version=1, shuffle=True
    )
    loaders = make_rank_loaders(make_dataset, 3, None, budget=Budget("input_ids", 10))
    ids = flatten(flatten(batches for batches, _ in run_steps(loaders)))
    assert (len(set(ids)), len(ids)) == (len(lengths), len(lengths) + expected_repeats)


def test_budget_batches_are_the_same_with_worker_processes(bucket):
    dataset = StreamingDataset(
        write_dataset(f"{bucket}/data", make_chat_table(range(1, 40)), False), shuffle=True, transform=dict
    )
    make_loader = partial(StreamingDataLoader, budget=Budget("input_ids", 100))
    expected = collect_ids(make_loader(dataset))
    dataset.set_epoch(0)
    assert collect_ids(make_loader(dataset, num_workers=2)) == expected


def test_without_labels_a_mask_marks_the_padding_also_in_a_plain_loader(tmp_path):
    dataset = StreamingDataset(
        publish_tables(tmp_path, make_chat_table([3, 2, 2])), pack=Pack("input_ids", 4, split=False)
    )
    [batch] = DataLoader(dataset, 2)
    assert batch["input_ids"].tolist() == [[1, 1, 1, 0], [2, 2, 3, 3]]
    assert batch["input_ids_mask"].tolist() == [[True, True, True, False], [True] * 4]


def test_padding_returns_int64_and_ignored_labels(tmp_path):
    [batch] = StreamingDataLoader(
        StreamingDataset(
            publish_tables(tmp_path, make_chat_table([1, 2])), pad=list(map(Pad, ALIGNED_COLUMNS))
        ),
        2,
    )
    assert batch["input_ids"].dtype == batch["labels"].dtype == torch.int64
    assert (batch["input_ids"][0].tolist(), batch["labels"][0].tolist()) == ([1, 0], [1000, -100])


BUDGET = Budget("input_ids", 100)


@pytest.mark.parametrize(
    ("dataset_options", "loader_options", "message"),
    [
        ({"pack": Pack(ALIGNED_COLUMNS, 4, split=False)}, {}, "2 documents of over 4 tokens, up to 9"),
        ({}, {"budget": Budget("input_ids", 4)}, '2 rows whose "input_ids" alone is over the budget of 4'),
        ({}, {"budget": Budget("gaps", 4)}, '2 rows whose "gaps" is null'),
        ({}, {"budget": Budget("text", 4)}, "needs lists or numbers"),
        ({}, {"budget": 100}, "Pass one such as Budget"),
        ({}, {"budget": BUDGET, "batch_size": 2}, "leave out batch_size"),
        ({}, {"budget": BUDGET, "pad_last": True}, "leave out batch_size and pad_last"),
        ({"pack": Pack(ALIGNED_COLUMNS, 4)}, {"budget": BUDGET}, "batch_size in place of budget"),
        ({"pad": Pad("input_ids", 50)}, {"budget": BUDGET}, "Give Pad no length"),
        ({"pack": Pack(["input_ids", "other"], 9)}, {}, 'Row 1 has 5 items in "input_ids", but 1 in "other"'),
        ({"pack": Pack(["input_ids", "other"], 9, split=False)}, {}, "must be aligned"),
    ],
)
def test_invalid_options_raise_usage_error(tmp_path, dataset_options, loader_options, message):
    extra_columns = {"gaps": [1.0, None, float("nan")], "text": list("abc"), "other": [[1], [1], [1] * 9]}
    url = publish_tables(tmp_path, make_chat_table([1, 5, 9]).to_pydict() | extra_columns)
    with pytest.raises(UsageError, match=message):
        list(StreamingDataLoader(StreamingDataset(url, **dataset_options), **loader_options))


def test_a_state_with_a_different_budget_is_rejected(tmp_path):
    dataset = StreamingDataset(publish_tables(tmp_path, make_chat_table([1, 5, 9])))
    state = StreamingDataLoader(dataset, budget=BUDGET).state_dict()
    with pytest.raises(ShardmillError, match=r"batches of 100 .* in the state, but batches of 50"):
        StreamingDataLoader(dataset, budget=Budget("input_ids", 50)).load_state_dict(state)
