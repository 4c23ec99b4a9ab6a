import random

import pytest

from shardmill.format.manifest import Manifest, build_chunk_table
from shardmill.format.version import Version
from shardmill.storage.store import Store
from shardmill.table import segments
from shardmill.table.chunk_entries import list_chunk_entries
from shardmill.table.records import Catalog, ShardRecord
from shardmill.table.segments import ChangeSet, StoredShard, should_merge, write_changes
from tests.support.effort import get_repeat_count
from tests.support.ingestion import read_ids, write_ids

pytestmark = pytest.mark.integration


def create_shard(url, chunk_ids):
    block = {"rows": 1, "weight": 1, "offset": 0, "size": 1, "checksum": 0}
    chunk = {"source": url, "rows": 1, "size": 1, "columns": "{}", "blocks": [block]}
    chunks = build_chunk_table([chunk | {"id": chunk_id} for chunk_id in chunk_ids])
    return StoredShard(ShardRecord(url), tuple(list_chunk_entries(chunks)))


def test_random_changes_preserve_the_order_of_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SMALL_SEGMENT_SIZE", 4)
    monkeypatch.setattr(segments, "MAX_SEGMENT_SIZE", 20)
    rng = random.Random(0)
    store = Store(tmp_path)
    catalog = Catalog(store)
    stored_segments = []
    expected = {}  # The chunk ids of each URL, in row order.
    for step in range(40):
        changed, renamed, removed = rng.sample([*expected, "x", "y", "z"], 3)
        new_urls = [changed, *(f"{step}-{index}" for index in range(rng.randrange(4)))]
        new_ids = {url: [rng.randbytes(16).hex() for _ in range(rng.randrange(4))] for url in new_urls}
        if changed not in expected:
            del new_ids[changed]
        new_shards = {url: create_shard(url, ids) for url, ids in new_ids.items()}
        updated = {renamed: ShardRecord(f"renamed-{step}")} if renamed in expected else {}
        stored_segments = write_changes(catalog, stored_segments, ChangeSet(new_shards, updated, {removed}))
        retained = {url: ids for url, ids in (expected | new_ids).items() if url != removed}
        expected = {updated[url].url if url in updated else url: ids for url, ids in retained.items()}
        urls = [record.url for segment in stored_segments for record in catalog.read_segment_records(segment)]
        assert urls == list(expected)
    stored_ids = [
        (chunk["source"], chunk["id"])
        for segment in stored_segments
        for chunk in Manifest.read(store, segment).chunks.to_pylist()
    ]
    assert stored_ids == [(url, chunk_id) for url, ids in expected.items() for chunk_id in ids]
    assert len(stored_segments) > 2
    assert all(segment.block_count + segment.source_count <= 20 for segment in stored_segments)


@pytest.mark.parametrize("max_append_size", [2, 50, 1000])
def test_merging_bounds_the_segment_count_and_the_rewritten_size(max_append_size):
    rng = random.Random(0)
    sizes = []
    rewritten_size = 0
    for _ in range(1000):
        last_size = rng.randint(2, max_append_size)
        while sizes and should_merge(sizes[-1], last_size):
            last_size += sizes.pop()
        sizes.append(last_size)
        rewritten_size += last_size
        assert len(sizes) <= 8
    assert rewritten_size <= 1000 * segments.SMALL_SEGMENT_SIZE + 20 * sum(sizes)


def test_dataset_opens_in_few_requests_after_many_appends(ingest, tmp_path, monkeypatch):
    append_count = get_repeat_count(12, 200)
    for index in range(append_count):
        ingest(write_ids(tmp_path / f"{index}.jsonl", [index]), to=tmp_path / "out")
    assert read_ids(tmp_path / "out") == list(range(append_count))
    requests = []
    original_run = Store._run

    def record_request(*arguments, **options):
        requests.append(arguments)
        return original_run(*arguments, **options)

    monkeypatch.setattr(Store, "_run", record_request)
    assert Version.open(tmp_path / "out").index.block_row_counts.sum() == append_count
    assert len(requests) == 6  # The hint, the root, its absent successor, and one segment with its page.
