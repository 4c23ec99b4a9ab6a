"""The scale benchmark's datasets are valid, and its measurements count what a workload reads."""

from unittest import mock

import pytest

from benchmarks.scale import datasets, driver, loading, prepared
from benchmarks.scale.cells import CELLS
from benchmarks.scale.command import format_row, measure_cell
from benchmarks.scale.server import serve_directory
from shardmill.format.chunk import CHUNK_BYTES
from shardmill.format.version import Version
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from shardmill.loaders.plan.selection import Selection
from shardmill.loaders.sources.chunks import ChunkSource

pytestmark = pytest.mark.integration

CELLS_BY_NAME = {cell.name: cell for cell in CELLS}
LOADING_CELL_NAMES = [cell.name for cell in CELLS if cell.workload.startswith("loading:")]


def test_a_synthetic_dataset_declares_its_size_and_can_be_read_completely(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_SEGMENT_CHUNKS", 3)
    monkeypatch.setattr(datasets, "TEMPLATE_CHUNK_COUNT", 2)
    datasets.create_synthetic_dataset(tmp_path, 9 * CHUNK_BYTES)
    version = Version.open(tmp_path)
    assert len(version.root.segments) == 3
    assert version.index.block_nbytes.sum() == pytest.approx(9 * CHUNK_BYTES, rel=0.02)
    token_counts = [len(block["tokens"].flatten()) for block in version.scan()]
    assert token_counts == version.read_item_counts("tokens").tolist()


def test_synthesized_counts_are_found_and_match_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_SEGMENT_CHUNKS", 1)
    monkeypatch.setattr(datasets, "TEMPLATE_CHUNK_COUNT", 1)
    prepared.create_prepared_selection(Selection(prepared.FILTER), tmp_path / "filter", 2 * CHUNK_BYTES)
    prepared.create_prepared_budget(tmp_path / "budget", 2 * CHUNK_BYTES)
    filtered = StreamingDataset(tmp_path / "filter", filter=prepared.FILTER, cache_size=0)
    complete = StreamingDataset(tmp_path / "budget", columns=["id"], shuffle=True, cache_size=0)
    with mock.patch.object(ChunkSource, "scan_blocks", side_effect=AssertionError("scanned")):
        assert sum(len(batch["id"]) for batch in StreamingDataLoader(filtered, 4096)) == len(filtered)
        loader = StreamingDataLoader(complete, budget=prepared.BUDGET)
        assert sum(len(batch["id"]) for batch in loader) == len(complete)


# That workload forks, so it runs only in a process of its own.
@pytest.mark.parametrize("name", [name for name in LOADING_CELL_NAMES if name != "scan-on-8-ranks"])
def test_each_workload_runs_and_only_the_excluding_filter_reads_no_chunk(tmp_path, name):
    cell = CELLS_BY_NAME[name]
    cell.create_data(tmp_path / "data", 1)
    with serve_directory(tmp_path) as server:
        getattr(loading, cell.workload.removeprefix("loading:"))(f"{server.url}/data", tmp_path / "data")
        counts = server.get_counts()
    assert counts["requests"] > counts["chunk_requests"]
    assert (counts["chunk_requests"] == 0) == (cell.name == "excluding-filter")


def test_the_simulated_ingestion_publishes_manifests_of_the_declared_size(tmp_path):
    driver.create_large_shards(tmp_path / "data", 3 * driver.LARGE_SHARD_BYTES)
    report = driver.run_driver("", tmp_path / "data")
    index = Version.open(report.dataset).index
    assert (report.shards_converted, index.block_row_counts.sum()) == (3, report.rows)
    assert int(index.block_nbytes.sum()) == pytest.approx(3 * driver.LARGE_SHARD_BYTES, rel=0.02)


def test_the_requests_of_deduplication_are_counted():
    metrics = measure_cell(CELLS_BY_NAME["de-duplication"], 20_000)
    assert 3 <= metrics["chunk_requests"] < metrics["requests"]


def test_eight_ranks_together_scan_each_chunk_once():
    metrics = measure_cell(CELLS_BY_NAME["scan-on-8-ranks"], 16 * datasets.CHUNK_BLOCKS)
    assert metrics["chunk_requests"] == 16


def test_a_measurement_of_a_large_synthetic_dataset_has_every_metric():
    """At this size, the segment has a `lengths` manifest, and the order is computed in spans."""
    cell = CELLS_BY_NAME["first-packed-batch"]
    metrics = measure_cell(cell, 0.15e12)
    assert min(metrics.values()) > 0
    assert metrics["cpu_seconds"] >= metrics["import_cpu_seconds"] - 0.05  # The kernel counts in ticks.
    assert format_row(cell, 0.15e12, metrics).startswith("| first-packed-batch | 0.15 TB | ")
