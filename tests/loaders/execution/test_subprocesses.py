"""The subprocess executor: the same batches, clear failures, and no process left behind."""

import os
import signal
import subprocess
import sys
import threading
from itertools import islice

import fsspec
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils._pytree import tree_flatten

from shardmill.errors import CorruptionError, ShardmillError
from shardmill.format.values import build_json_array
from shardmill.loaders import (
    Budget,
    DecodeArray,
    DecodeAudio,
    DecodeImage,
    DecodeVideo,
    Mixture,
    Pack,
    Pad,
    StreamingDataLoader,
    StreamingDataset,
)
from shardmill.loaders.execution import executor_choice
from shardmill.loaders.execution.subprocess_executor import SubprocessExecutor
from shardmill.sizes import MiB
from tests.loaders.execution.descriptors import count_descriptors
from tests.support.datasets import publish_tables
from tests.support.loading import collect_ids, flatten, write_incompressible_dataset, write_numbered_dataset
from tests.support.media import encode_image, make_pixels, make_tone, make_video
from tests.support.servers import wait_until

pytestmark = pytest.mark.integration

ROW_COUNT = 240


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    random = np.random.default_rng(0)
    photos = [encode_image(make_pixels(90 + 9 * index, 80, index), "JPEG") for index in range(7)]
    columns = {
        "id": range(ROW_COUNT),
        "text": [None if index % 11 == 0 else "é" * (index * 90) for index in range(ROW_COUNT)],
        "tokens": [list(range(1 + index * 37 % 500)) for index in range(ROW_COUNT)],
        "vector": pa.FixedSizeListArray.from_arrays(random.random(ROW_COUNT * 512, np.float32), 512),
        "meta": [{"width": index, "tags": ["a"] * (index % 3)} for index in range(ROW_COUNT)],
        "any": build_json_array([[index, "x"] for index in range(ROW_COUNT)]),
        "time": pa.array(range(ROW_COUNT), pa.timestamp("ns", "UTC")),
        "jpg": [b"damaged" if index == 100 else photos[index % 7] for index in range(ROW_COUNT)],
        "wav": [make_tone(0.1 + index % 5 / 10) for index in range(ROW_COUNT)],
        "mp4": [make_video(4)] * ROW_COUNT,
    }
    return publish_tables(tmp_path_factory.mktemp("data"), columns, block_bytes=300_000)


def select_executor(monkeypatch, is_subprocess):
    monkeypatch.setattr(executor_choice, "_are_subprocesses_faster", lambda *_: is_subprocess)


def list_fork_servers(pid=None):
    return [
        child for child in psutil.Process(pid).children() if is_running(child) and "pandas" in child.cmdline()
    ]


def list_workers(pid=None):
    """The children of a process's fork server, in the order in which they started."""
    return sorted(
        (worker for server in list_fork_servers(pid) for worker in server.children()),
        key=lambda worker: worker.pid,
    )


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_identical(actual, expected):
    (actual_leaves, actual_structure), (expected_leaves, expected_structure) = map(
        tree_flatten, (actual, expected)
    )
    assert actual_structure == expected_structure
    for actual_leaf, expected_leaf in zip(actual_leaves, expected_leaves, strict=True):
        assert type(actual_leaf) is type(expected_leaf)
        if isinstance(expected_leaf, torch.Tensor | np.ndarray):
            torch.testing.assert_close(actual_leaf, expected_leaf, rtol=0, atol=0)
        else:
            assert actual_leaf == expected_leaf


IMAGES = {"columns": ["id", "jpg"], "on_error": "skip"}
JOBS = {
    "every type": ({"columns": ["id", "text", "vector", "meta", "any", "time", "jpg"]}, {"batch_size": 50}),
    "filter": (
        {"columns": ["id"], "filter": pc.field("meta", "width") > 9},
        {"batch_size": 7, "pad_last": True},
    ),
    "pad": ({"columns": ["text", "tokens"], "pad": Pad("tokens")}, {"budget": Budget("tokens", 4000)}),
    "pack": ({"pack": Pack("tokens", 128)}, {"batch_size": 64}),
    "bins": ({"pack": Pack("tokens", 512, split=False)}, {"batch_size": 9}),
    "ragged": ({"columns": ["tokens"], "decode": {"tokens": DecodeArray()}}, {"batch_size": 64}),
    "images": (
        IMAGES | {"decode": {"jpg": DecodeImage(64, crop="random", mean=0.5, dtype=torch.bfloat16)}},
        {"batch_size": 32, "drop_last": True},
    ),
    "transform": (IMAGES | {"decode": {"jpg": DecodeImage()}, "transform": dict}, {"collate_fn": list}),
    "audio": (
        {"columns": ["wav"], "decode": {"wav": DecodeAudio(8000)}, "pad": Pad("wav")},
        {"batch_size": 16},
    ),
    "video": (
        {"columns": ["mp4"], "subset": 12, "decode": {"mp4": DecodeVideo(2, size=16)}},
        {"batch_size": 5},
    ),
}


@pytest.mark.parametrize("job", JOBS)
def test_both_executors_yield_identical_batches_and_counts(url, monkeypatch, job):
    dataset_options, loader_options = JOBS[job]
    results = []
    for is_subprocess in (False, True):
        select_executor(monkeypatch, is_subprocess)
        dataset = StreamingDataset(url, shuffle=True, rank=1, world_size=2, version=1, **dataset_options)
        loader = StreamingDataLoader(dataset, **loader_options)
        batches = iter(loader)
        first_batch = next(batches)
        assert bool(list_workers()) == is_subprocess
        counts = [first_batch, *batches], loader.state_dict(), loader.stats()["bytes_fetched"]
        results.append(counts)
    assert_identical(*results)


@pytest.mark.usefixtures("use_subprocesses")
def test_a_mixture_on_s3_fills_the_cache_and_rows_can_be_iterated(bucket, tmp_path):
    urls = [write_numbered_dataset(f"{bucket}/{index}", 200, first_id=200 * index) for index in range(2)]
    mixture = Mixture(list(map(StreamingDataset, urls)), shuffle=True, cache_dir=tmp_path)
    assert sorted(row["id"] for row in mixture) == list(range(400))
    loader = StreamingDataLoader(mixture, 64)
    assert sorted(flatten(collect_ids(loader))) == list(range(400))
    assert loader.stats()["hit_rate"] == 1


@pytest.mark.usefixtures("use_subprocesses")
@pytest.mark.parametrize(
    ("worker_index", "signal_number", "message"),
    [
        (0, signal.SIGKILL, "that reads blocks was killed by SIGKILL.*memory"),
        (1, signal.SIGSEGV, 'that was decoding "jpg" was killed by SIGSEGV'),
    ],
)
def test_a_dead_process_raises_its_cause_and_the_state_resumes(url, worker_index, signal_number, message):
    def make_loader():
        dataset = StreamingDataset(url, shuffle=True, decode={"jpg": DecodeImage(8)}, **IMAGES)
        return StreamingDataLoader(dataset, 2)

    loader, ids = make_loader(), []
    batches = iter(loader)
    ids += collect_ids(islice(batches, 3))
    list_workers()[worker_index].send_signal(signal_number)
    with pytest.raises(ShardmillError, match=message):
        ids.extend(batch["id"].tolist() for batch in batches)
    assert not list_workers()
    resumed = make_loader()
    resumed.load_state_dict(loader.state_dict())
    assert ids + collect_ids(resumed) == collect_ids(make_loader())


@pytest.mark.usefixtures("use_subprocesses")
def test_an_error_in_the_reader_keeps_its_type_and_a_killed_fork_server_is_replaced(tmp_path):
    url = write_numbered_dataset(tmp_path, 100, source_count=1)
    assert len(list(StreamingDataset(url))) == 100
    [server] = list_fork_servers()
    server.kill()
    wait_until(lambda: not is_running(server) and server.num_threads() == 1, "the fork server to exit")
    [chunk] = tmp_path.glob("chunks/*")
    chunk.write_bytes(chunk.read_bytes()[:2000])
    with pytest.raises(CorruptionError, match=chunk.name):
        list(StreamingDataLoader(StreamingDataset(url), 8))


@pytest.mark.usefixtures("use_subprocesses")
def test_leaving_a_loop_leaves_no_process_thread_or_descriptor(url):
    def list_resources():
        return list_workers(), set(threading.enumerate())

    loader = StreamingDataLoader(StreamingDataset(url, decode={"jpg": DecodeImage(64)}, **IMAGES), 8)
    kept_batch = next(iter(loader))
    expected, initial_descriptors = list_resources(), count_descriptors()
    assert torch.equal(next(iter(loader))["jpg"], kept_batch["jpg"])
    assert list_resources() == expected
    assert count_descriptors() <= initial_descriptors
    assert not expected[0]


TRAINING_SCRIPT = """
import os, sys, time
from shardmill.loaders import DecodeImage, StreamingDataLoader, StreamingDataset
from shardmill.loaders.execution import executor_choice

executor_choice._MIN_DECODED_ROWS = 1
dataset = StreamingDataset(sys.argv[1], columns=["jpg"], decode={"jpg": DecodeImage(64)})
iterators = [iter(StreamingDataLoader(dataset, 2)), iter(dataset)]
for iterator in iterators:
    next(iterator)
if sys.argv[2] == "killed":
    if not os.fork():  # A child that outlives the job must not keep the loader's processes alive.
        sys.stdin.read()
        os._exit(0)
    print(flush=True)
    time.sleep(100)
"""


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="one core never uses subprocesses")
def test_no_process_survives_sigkill_of_a_script_without_a_main_guard(url):
    command = [sys.executable, "-W", "ignore", "-c", TRAINING_SCRIPT, url, "killed"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as script:
        script.stdout.readline()
        workers = list_workers(script.pid)
        processes = [workers[0].parent(), *workers]
        mapped_paths = [mapping.path for worker in workers for mapping in worker.memory_maps()]
        script.kill()
        assert not [path for path in mapped_paths if "torch" in path or "pandas" in path]
        wait_until(lambda: not any(map(is_running, processes)), "the loader's processes to exit", timeout=10)


@pytest.mark.parametrize("executor", ["subprocesses", "threads"])
def test_exiting_with_open_iterators_prints_nothing(url, executor):
    script = (
        TRAINING_SCRIPT.replace("_ROWS = 1", "_ROWS = 10**9") if executor == "threads" else TRAINING_SCRIPT
    )
    result = subprocess.run(
        [sys.executable, "-X", "dev", "-c", script, url, "exits"], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def choose_executor(monkeypatch, dataset):
    executors = []
    monkeypatch.setattr(
        SubprocessExecutor, "iter_steps", lambda self: executors.append(self) or (_ for _ in ())
    )
    next(iter(StreamingDataLoader(dataset, 2)), None)
    return "subprocesses" if executors else "threads"


@pytest.mark.skipif("SHARDMILL_SUBPROCESSES" in os.environ or os.process_cpu_count() < 2, reason="no choice")
def test_subprocesses_are_chosen_for_large_jobs_that_another_process_can_run(url, tmp_path, monkeypatch):
    monkeypatch.setattr(executor_choice, "_MIN_READ_BYTES", 3 * MiB)
    monkeypatch.setattr(executor_choice, "_MIN_DECODED_BYTES", MiB)
    short_rows = write_incompressible_dataset(tmp_path / "short", 4)
    long_rows = write_incompressible_dataset(tmp_path / "long", 4, row_bytes=20_000)
    with fsspec.open("memory://subprocess-test/rows.parquet", "wb") as file:
        pq.write_table(pa.table({"id": range(10**6)}), file)
    expected_choices = [
        (StreamingDataset(short_rows), "subprocesses"),
        (StreamingDataset(short_rows, rank=0, world_size=2, version=1), "threads"),
        (StreamingDataset(long_rows), "threads"),
        (StreamingDataset(url, decode={"jpg": DecodeImage(8)}), "subprocesses"),
        (StreamingDataset(url, decode={"jpg": len}), "threads"),
        (StreamingDataset("memory://subprocess-test/rows.parquet"), "threads"),
    ]
    choices = [choose_executor(monkeypatch, dataset) for dataset, _ in expected_choices]
    assert choices == [expected for _, expected in expected_choices]
