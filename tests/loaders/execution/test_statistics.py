"""`stats()["seconds_by_stage"]` names the stage that limits the rate."""

import time

import pytest

from shardmill.loaders import StreamingDataLoader, StreamingDataset
from shardmill.loaders.sources.chunks import ChunkSource
from tests.support.loading import write_numbered_dataset

ROW_COUNT, DELAY = 40, 0.03


def sleep_and_return(value):
    time.sleep(DELAY)
    return value


@pytest.mark.parametrize(
    ("stage", "dataset_options", "worker_count"),
    [
        ("decode", {"decode": {"text": sleep_and_return}}, 0),
        ("transform", {"transform": sleep_and_return}, 0),
        ("transform", {"transform": sleep_and_return}, 2),
        ("fetch", {}, 0),
    ],
)
@pytest.mark.usefixtures("use_threads")
def test_the_slow_stage_has_the_most_time(tmp_path, monkeypatch, stage, dataset_options, worker_count):
    if stage == "fetch":
        read_blocks = ChunkSource.read_blocks
        monkeypatch.setattr(
            ChunkSource, "read_blocks", lambda *arguments: sleep_and_return(read_blocks(*arguments))
        )
    dataset = StreamingDataset(write_numbered_dataset(tmp_path, ROW_COUNT, block_bytes=64), **dataset_options)
    loader = StreamingDataLoader(dataset, 4, num_workers=worker_count, multiprocessing_context="fork")
    start_time = time.perf_counter()
    list(loader)
    elapsed, seconds = time.perf_counter() - start_time, loader.stats()["seconds_by_stage"]
    assert list(seconds) == ["fetch", "gather", "decode", "collate", "transform", "transfer"]
    assert max(seconds, key=seconds.get) == stage
    assert DELAY <= seconds[stage] <= elapsed


@pytest.mark.usefixtures("use_subprocesses")
def test_the_reader_process_reports_its_stages(numbered_url):
    loader = StreamingDataLoader(StreamingDataset(numbered_url), 16)
    list(loader)
    seconds = loader.stats()["seconds_by_stage"]
    assert [stage for stage in seconds if seconds[stage]] == ["fetch", "gather", "collate"]
