import pickle
from unittest import mock

import numpy as np
import pyarrow.compute as pc
import pytest

from shardmill.loaders.batching.budget import Budget
from shardmill.loaders.batching.factory import create_policy
from shardmill.loaders.batching.pack import Pack
from shardmill.loaders.plan.cursor import Cursor
from shardmill.loaders.plan.interleave import Interleave
from shardmill.loaders.plan.selection import Selection
from shardmill.loaders.scan.dataset_scan import DatasetScan, ScanOptions
from shardmill.loaders.scan.epoch_plan import EpochPlan
from shardmill.loaders.shuffle_buffer.address_table import TableLayout
from shardmill.loaders.shuffle_buffer.epoch_stream import EpochStream
from shardmill.loaders.sources.block_scanner import BlockScanner
from shardmill.loaders.sources.read_context import CacheOptions, ReadContext
from tests.support.datasets import publish_tables
from tests.support.shards import write_parquet

POLICIES = [
    create_policy(None),
    create_policy(Pack("tokens", 16)),
    create_policy(Pack("tokens", 16, split=False)),
    Budget("tokens", 32),
]


def read_epoch(plan):
    [scan] = plan.scans
    with ReadContext(scan.cache_options, [], read_thread_count=2) as context:
        stream = EpochStream(plan, TableLayout(scan.policy, scan.columns, is_tracked=True), context)
        gather_plan = stream.load_elements(stream.locate(np.arange(scan.element_count)))
        if gather_plan.has_bins:
            gather_plan = gather_plan.expand_bins([slice(None)] * scan.element_count)
        return gather_plan.gather(0, scan.element_count).to_pylist()


@pytest.mark.parametrize("is_parquet", [False, True])
@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: type(policy).__name__)
def test_a_pickled_plan_reads_the_same_elements_without_recounting(tmp_path, policy, is_parquet):
    table = {"id": list(range(100)), "tokens": [[row_id] * (1 + row_id % 7) for row_id in range(100)]}
    if is_parquet:
        url = write_parquet(tmp_path / "a.parquet", table, row_group_size=10)
    else:
        url = publish_tables(tmp_path / "dataset", table, block_bytes=500)
    options = ScanOptions([str(url)], None, None, None, None, Selection(pc.field("id") != 5), policy)
    scan = DatasetScan(options, CacheOptions(tmp_path / "cache", max_bytes=0), shuffle=True)
    counts = [scan.element_count]
    plan = EpochPlan(
        [scan], Interleave(counts, counts, 1, 10_000, [Cursor(0)], 0, is_legacy=False), shuffle=True, seed=1
    )
    serialized = pickle.dumps(plan)
    expected = read_epoch(plan)
    with mock.patch.object(BlockScanner, "open_context", side_effect=AssertionError("recounted")):
        assert read_epoch(pickle.loads(serialized)) == expected
