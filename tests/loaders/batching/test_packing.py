"""`Pack`: concatenating documents and splitting them into sequences of a fixed length."""

from collections import Counter
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import UsageError
from shardmill.loaders import Mixture, Pack, Pad, StreamingDataLoader, StreamingDataset
from shardmill.offsets import compute_prefix_sums
from tests.support.datasets import publish_tables
from tests.support.loading import collect_ids, flatten, make_rank_loaders, run_steps
from tests.support.shards import write_parquet

pytestmark = pytest.mark.integration


def make_documents(lengths, first_token=0):
    """Return documents of the given `lengths`, whose tokens are consecutive from `first_token`."""
    offsets = first_token + compute_prefix_sums(lengths)
    tokens = [list(range(start, stop)) for start, stop in pairwise(offsets)]
    return pa.table({"id": np.arange(len(lengths)), "tokens": pa.array(tokens, pa.list_(pa.uint32()))})


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 300), min_size=1, max_size=40), st.integers(1, 200), st.booleans(), st.booleans()
)
def test_packing_drops_only_the_reported_remainder_and_restarts_positions(
    tmp_path_factory, lengths, seq_len, shuffle, reads_parquet
):
    directory, table = tmp_path_factory.mktemp("data"), make_documents(lengths)
    url = (
        write_parquet(directory / "a.parquet", table, row_group_size=3)
        if reads_parquet
        else publish_tables(directory, table, block_bytes=400)
    )
    dataset = StreamingDataset(url, pack=Pack("tokens", seq_len), shuffle=shuffle, shuffle_buffer="2kB")
    loader = StreamingDataLoader(dataset, 16)
    batches = list(loader)
    tokens = flatten(flatten(collect_ids(batches, "tokens")))
    assert len(set(tokens)) == len(tokens) == len(dataset) * seq_len
    assert sum(lengths) - len(tokens) == loader.stats()["tokens_left_over"] < seq_len
    assert shuffle or tokens == list(range(len(tokens)))
    document_starts, expected = set(compute_prefix_sums(lengths).tolist()), []
    for index, token in enumerate(tokens):
        expected.append(0 if index % seq_len == 0 or token in document_starts else expected[-1] + 1)
    assert flatten(flatten(collect_ids(batches, "position_ids"))) == expected
    assert all(batch["tokens"].dtype == batch["position_ids"].dtype == torch.int64 for batch in batches)


def test_filtered_packed_mixture_resumes_from_four_ranks_on_three_with_each_token_once(dataset_url):
    generator = np.random.default_rng(0)
    tables = [make_documents(generator.integers(0, 90, 300), first_token) for first_token in (0, 100_000)]
    urls = [
        publish_tables(f"{dataset_url}/{dataset_index}", table, block_bytes=2000)
        for dataset_index, table in enumerate(tables)
    ]
    predicate = pc.bit_wise_and(pc.field("id"), 3) != 0

    def make_dataset(**rank_options):
        datasets = [
            StreamingDataset(url, version=1, filter=predicate, pack=Pack("tokens", 64)) for url in urls
        ]
        return Mixture(datasets, shuffle=True, shuffle_buffer="16kB", cache_size="20kB", **rank_options)

    steps_before = list(run_steps(make_rank_loaders(make_dataset, 4, 5), "tokens"))[:6]
    loaders = make_rank_loaders(make_dataset, 3, 4, steps_before[-1][1])
    token_counts = Counter(
        flatten(flatten(flatten(batches for batches, _ in [*steps_before, *run_steps(loaders, "tokens")])))
    )
    selected_tokens = set(flatten(flatten(table.filter(predicate)["tokens"].to_pylist() for table in tables)))
    assert set(token_counts.values()) == {1}
    assert selected_tokens.issuperset(token_counts)
    max_remainder = 2 * 64  # One sequence for each of the two datasets.
    assert len(selected_tokens) - len(token_counts) == loaders[0].stats()["tokens_left_over"] < max_remainder


def test_mixture_packs_datasets_with_different_token_dtypes(tmp_path):
    urls = [
        publish_tables(
            tmp_path / type_name, {"tokens": pa.array([[token] * 8], pa.list_(pa.type_for_alias(type_name)))}
        )
        for type_name, token in (("uint16", 7), ("int32", 70_000))
    ]
    [batch] = StreamingDataLoader(Mixture([StreamingDataset(url, pack=Pack("tokens", 4)) for url in urls]), 4)
    assert sorted(batch["tokens"].tolist()) == [[7] * 4] * 2 + [[70_000] * 4] * 2


def test_packing_reads_each_block_once_and_counts_tokens_without_reading_blocks(bucket, proxy):
    url = publish_tables(f"{bucket}/data", make_documents([333] * 200), block_bytes=8000, compression="none")
    make_dataset = partial(
        StreamingDataset, url, pack=Pack("tokens", 100), storage_options=proxy.options, cache_size=0
    )
    assert (
        len(make_dataset()),
        len(make_dataset(filter=pc.field("id") < 100)),
        len(make_dataset(subset=10)),
    ) == (666, 333, 33)
    assert not any("/chunks/" in path for _, path in proxy.requests)
    loader = StreamingDataLoader(make_dataset(shuffle=True, shuffle_buffer="50kB"), 8)
    list(loader)
    max_fetched_bytes = 1.1 * 4 * 333 * 200  # Each uint32 token once, and 10% for IPC metadata.
    assert loader.stats()["bytes_fetched"] < max_fetched_bytes


def test_pack_and_pad_require_numeric_lists(tmp_path):
    url = publish_tables(tmp_path, {"text": ["a"]})
    with pytest.raises(UsageError, match="set `tokenize`"):
        StreamingDataset(url, pack=Pack("text", 8))
    with pytest.raises(UsageError, match="padding needs lists"):
        StreamingDataset(url, pad=Pad("text"))


def test_position_ids_are_correct_in_every_superbatch(tmp_path):
    url = publish_tables(tmp_path, {"tokens": [list(range(1000))] * 3000})
    for batch in StreamingDataLoader(StreamingDataset(url, pack=Pack("tokens", 4000), shuffle=True), 8):
        assert torch.equal(batch["position_ids"], batch["tokens"])


@pytest.mark.parametrize("shuffle", [False, True])
def test_sequences_of_many_short_documents_are_complete_on_ranks_that_share_a_lane(tmp_path, shuffle):
    url = publish_tables(tmp_path, make_documents([1, 5] * 6000), block_bytes=50_000)
    make_dataset = partial(
        StreamingDataset, url, pack=Pack("tokens", 1200), shuffle=shuffle, lanes=1, version=1
    )
    batches = flatten(make_rank_loaders(make_dataset, world_size=2, batch_size=1))
    assert sorted(flatten(flatten(collect_ids(batches, "tokens")))) == list(range(36_000))
    for batch in batches:
        tokens, positions = batch["tokens"][0], batch["position_ids"][0]
        assert torch.equal(positions[1:] == 0, tokens[1:] % 6 < 2)
