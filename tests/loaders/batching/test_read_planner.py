"""A rank reads each page of the `blocks` manifest once, even if the page cache cannot hold them all."""

from collections import Counter

import numpy as np
import pytest

from shardmill.format import manifest, version
from shardmill.format.version import Version
from shardmill.loaders import Pack, StreamingDataset
from shardmill.loaders.batching import read_planner
from shardmill.loaders.plan.lane_assignment import LaneAssignment, ShuffleOrder
from shardmill.storage.store import Store
from tests.support.datasets import publish_tables

BLOCK_COUNT = 320
PAGE_BLOCKS = 32
PAGE_COUNT = BLOCK_COUNT // PAGE_BLOCKS


@pytest.fixture(scope="module")
def dataset_url(tmp_path_factory):
    return write_paged_dataset(tmp_path_factory.mktemp("paged"))


def write_paged_dataset(url):
    """Two segments, with one row in each block."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(manifest, "PAGE_BLOCKS", PAGE_BLOCKS)
        for row_ids in np.arange(BLOCK_COUNT).reshape(2, -1).tolist():
            columns = {"id": row_ids, "tokens": [[row_id] * 8 for row_id in row_ids]}
            publish_tables(url, columns, block_bytes=1)
    return url


@pytest.fixture
def page_reads(monkeypatch):
    """Count the reads of each page, with a cache of one page."""
    monkeypatch.setattr(version, "PAGE_BLOCKS", PAGE_BLOCKS)
    monkeypatch.setattr(version, "_CACHED_PAGE_COUNT", 1)
    counts = Counter()
    read_file = Store.read

    def count_read(store, name):
        if ".blocks" in name:
            counts[name] += 1
        return read_file(store, name)

    monkeypatch.setattr(Store, "read", count_read)
    return counts


def read_rank(url, rank, **options):
    dataset = StreamingDataset(
        url, shuffle=True, shuffle_buffer="1KiB", rank=rank, world_size=2, version=2, **options
    )
    return [int(row["tokens"][0]) for row in dataset]


@pytest.mark.parametrize("pack", [None, Pack("tokens", 8)])
def test_each_rank_reads_a_page_once(dataset_url, page_reads, pack):
    row_ids = []
    for rank in range(2):
        page_reads.clear()
        row_ids += read_rank(dataset_url, rank, pack=pack)
        assert list(page_reads.values()) == [1] * PAGE_COUNT
    assert sorted(row_ids) == list(range(BLOCK_COUNT))


@pytest.mark.parametrize("is_intact", [True, False])
def test_one_request_replaces_most_pages_of_a_large_segment(
    dataset_url, tmp_path, page_reads, monkeypatch, is_intact
):
    expected = read_rank(dataset_url, 0)
    monkeypatch.setattr(manifest, "_MIN_BLOCKS_FOR_OPTIONAL_MANIFESTS", 0)
    paths = list(write_paged_dataset(tmp_path).glob("manifests/*.blocks.parquet"))
    if not is_intact:
        paths[0].write_bytes(b"corrupt")
        paths[1].unlink()
    page_reads.clear()
    assert read_rank(tmp_path, 0) == expected
    complete_counts = [page_reads.pop(f"manifests/{path.name}") for path in paths]
    if is_intact:
        assert complete_counts == [1, 1]
        assert page_reads.total() < PAGE_COUNT
    else:
        assert list(page_reads.values()) == [1] * PAGE_COUNT


def test_a_long_lane_is_planned_in_parts_within_the_allowance(dataset_url, page_reads, monkeypatch):
    part_count = 4
    part_length = BLOCK_COUNT // part_count
    monkeypatch.setattr(read_planner, "_PLAN_BLOCKS", part_length)
    monkeypatch.setattr(version, "_MAX_PLANNED_BLOCKS", 2 * part_length)
    dataset_version = Version.open(dataset_url)
    index = dataset_version.index
    order = ShuffleOrder(shuffle=True, seed=0, lane_count=1, buffer_size=1)
    assignment = LaneAssignment(index.block_row_counts, index.block_nbytes, order)
    planner = read_planner.ReadPlanner(dataset_version, assignment)
    for fragment in assignment.create_lane(0).fragments:
        planner.plan_reads([fragment])
        block_index = int(assignment.fragment_ids[fragment])
        [batch] = dataset_version.read_blocks([block_index])
        assert batch["id"].to_pylist() == [block_index]
    assert 1 < max(page_reads.values()) <= part_count


def test_plans_beyond_the_allowance_are_refused_until_others_are_released(dataset_url, monkeypatch):
    monkeypatch.setattr(version, "_MAX_PLANNED_BLOCKS", 10)
    dataset_version = Version.open(dataset_url)
    plan = dataset_version.plan_reads(np.arange(8))
    assert dataset_version.plan_reads(np.arange(3)) is None
    del plan
    assert dataset_version.plan_reads(np.arange(3)) is not None
