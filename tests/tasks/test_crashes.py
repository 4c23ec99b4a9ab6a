"""After any crash or race, readers see a complete version, and a rerun ends with every row exactly once."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import s3fs

from shardmill.errors import StorageError
from shardmill.format.root_lookup import find_newest_root
from shardmill.storage import retry
from shardmill.storage.backends import local
from shardmill.storage.store import Store
from shardmill.tasks.report import RunFailedError
from shardmill.threads import map_concurrently
from tests.support.effort import get_repeat_count
from tests.support.ingestion import SHARDMILL_EXECUTABLE, read_ids, run_cli, run_ingestion, write_ids
from tests.support.servers import wait_until

pytestmark = pytest.mark.integration

KILL_COUNT = get_repeat_count(1, 4)
RACE_COUNT = get_repeat_count(1, 2)

REPOSITORY = Path(__file__).parents[2]
SLOW = {"transform": {"function": "tests.tasks.kill_points:delay_and_block_batch", "per": "batch"}}
BLOCKING = {"transform": "tests.support.worker_functions:block_on_large_id"}
# The root is created at "versions/0", and the hint is the first write after that.
KILL_PREFIXES = ["task/", "manifests/", "versions/0", "versions/hint"]


@contextmanager
def start_ingestion(directory, *sources, to, **settings):
    config_path = directory / f"{uuid.uuid4().hex}.yaml"
    config_path.write_text(json.dumps(settings))
    command = [SHARDMILL_EXECUTABLE, "ingest", *sources, "--to", to, "--config", config_path]
    environment = {**os.environ, "STALL": str(directory / "stall")}
    options = {"cwd": REPOSITORY, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    # A shell's background job ignores SIGINT, and its children would too unless it has a handler.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, env=environment, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()
            signal.signal(signal.SIGINT, previous_handler)


def write_shards(directory, shard_indices):
    return [
        write_ids(directory / f"raw/{index:02}.jsonl.zst", range(10 * index, 10 * index + 10))
        for index in shard_indices
    ]


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def list_live_descendants(process):
    return [child for child in psutil.Process(process.pid).children(recursive=True) if not has_exited(child)]


@pytest.mark.parametrize("seed", range(KILL_COUNT))
def test_kill_during_conversion_and_rerun_store_every_row_once(ingest, tmp_path, dataset_url, seed):
    rng = random.Random(f"{seed} {dataset_url[:2]}")
    ingest(*write_shards(tmp_path, range(2)), to=dataset_url, **SLOW)
    write_ids(tmp_path / "raw/00.jsonl.zst", range(-5, 10))
    write_shards(tmp_path, range(2, 8))
    expected_ids = list(range(-5, 80))
    kills_worker = (seed + dataset_url.startswith("s3")) % 2 == 1
    # The delay starts at a chunk count, so that the kills cover the conversion on a machine of any speed.
    chunk_count = rng.choice([2, 3, 5, 7])
    stall_path = tmp_path / "stall"
    stall_path.touch()  # The last shard blocks, so the run cannot finish before the kill.
    with start_ingestion(tmp_path, tmp_path / "raw", to=dataset_url, workers=2, **SLOW) as process:
        wait_until(lambda: list_live_descendants(process), "a worker")
        wait_until(lambda: len(Store(dataset_url).list("chunks")) >= chunk_count, "new chunks")
        time.sleep(rng.uniform(0, 0.5 if chunk_count == 2 else 0.05))
        workers = list_live_descendants(process)
        victim = rng.choice(workers) if kills_worker else psutil.Process(process.pid)
        assert not has_exited(victim)
        victim.kill()
        wait_until(lambda: has_exited(victim), "the killed process to exit")
        assert read_ids(dataset_url) == list(range(20))
        stall_path.unlink()
        stderr = process.communicate()[1]
    wait_until(lambda: all(map(has_exited, workers)), "the workers to exit")
    if kills_worker:
        assert (process.returncode, stderr) == (0, ""), stderr
        assert read_ids(dataset_url) == expected_ids
    else:
        assert (process.returncode, read_ids(dataset_url)) == (-signal.SIGKILL, list(range(20)))
    ingest(tmp_path / "raw", to=dataset_url, **SLOW)
    assert read_ids(dataset_url) == expected_ids


def run_until_killed(arguments, prefix, seed):
    """Run a command that is killed at an event of `prefix`, and assert that it died there."""
    # A segment has five manifests.
    event_count = random.Random(f"{seed} {arguments[0]}").randint(1, 5) if prefix == "manifests/" else 1
    command = [sys.executable, "-m", "tests.tasks.kill_points", prefix, str(event_count), *arguments]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert f"killed at {prefix}" in result.stderr


@pytest.mark.parametrize("seed", range(KILL_COUNT))
def test_kill_during_commit_leaves_complete_version_and_rerun_finishes(ingest, tmp_path, dataset_url, seed):
    ingest(*write_shards(tmp_path, range(2)), to=dataset_url)
    write_ids(tmp_path / "raw/00.jsonl.zst", range(-5, 10))
    write_shards(tmp_path, range(2, 8))
    prefix = KILL_PREFIXES[(seed + 1 + dataset_url.startswith("s3")) % len(KILL_PREFIXES)]
    run_until_killed(["ingest", tmp_path / "raw", "--to", dataset_url], prefix, seed)
    assert read_ids(dataset_url) == list(range(-5, 80) if prefix == "versions/hint" else range(20))
    ingest(tmp_path / "raw", to=dataset_url)
    assert read_ids(dataset_url) == list(range(-5, 80))


@pytest.mark.parametrize("seed", range(KILL_COUNT))
@pytest.mark.parametrize(("operation", "prefix_offset"), [("delete", 0), ("compact", 3), ("derive", 1)])
def test_killed_rewrite_leaves_complete_version_and_rerun_finishes(
    ingest, tmp_path, operation, prefix_offset, seed
):
    dataset = tmp_path / "out"
    ingest(*write_shards(tmp_path, range(8)), to=dataset)
    values_path = tmp_path / "ids.txt"
    values_path.write_text("\n".join(map(str, range(0, 80, 10))))
    config_path = tmp_path / "config.yaml"
    config_path.write_text(
        "{unique: {column: id, keep: first}, transform: 'tests.support.worker_functions:halve_id'}"
    )
    target = tmp_path / "derived" if operation == "derive" else dataset
    arguments, expected_ids = {
        "delete": (
            ["delete", dataset, "--column=id", "--values", values_path],
            [row_id for row_id in range(80) if row_id % 10],
        ),
        "compact": (["compact", dataset], list(range(80))),
        "derive": (["ingest", dataset, "--to", target, "--config", config_path], list(range(40))),
    }[operation]
    old_root = find_newest_root(Store(target))
    prefix = KILL_PREFIXES[(seed + prefix_offset) % len(KILL_PREFIXES)]
    run_until_killed(arguments, "task/rewrite_chunks" if prefix == "task/" else prefix, seed)
    if prefix == "versions/hint":
        assert find_newest_root(Store(target)) != old_root
        assert read_ids(target) == expected_ids
    else:
        assert find_newest_root(Store(target)) == old_root
        assert read_ids(dataset) == list(range(80))
    assert run_cli(*arguments).returncode == 0
    assert read_ids(target) == expected_ids


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 1)]
)
def test_signalled_run_stops_its_workers_and_keeps_checkpoints(ingest, tmp_path, signal_number, exit_code):
    write_shards(tmp_path, range(3))
    write_ids(tmp_path / "raw/last.jsonl", [100])
    stall_path = tmp_path / "stall"
    stall_path.touch()
    with start_ingestion(tmp_path, tmp_path / "raw", to=tmp_path / "out", workers=1, **BLOCKING) as process:
        worker = psutil.Process(int(wait_until(stall_path.read_text, "the last shard")))
        process.send_signal(signal_number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == exit_code
    wait_until(lambda: has_exited(worker), "the worker to exit", timeout=10)
    assert find_newest_root(Store(tmp_path / "out")) is None
    report = ingest(tmp_path / "raw", to=tmp_path / "out", **BLOCKING)
    assert (report.shards_converted, report.shards_resumed, report.rows) == (1, 3, 31)


def test_shard_that_repeatedly_crashes_its_worker_is_rejected_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.tasks.executors.scheduling.MAX_CRASH_COUNT", 1)
    write_shards(tmp_path, range(3))
    crashing_shard = write_ids(tmp_path / "raw/01.jsonl.zst", [-1])
    transform = "tests.support.worker_functions:crash_on_negative_id"
    with pytest.raises(RunFailedError, match=r"01\.jsonl\.zst: it repeatedly crashed its worker") as raised:
        run_ingestion(tmp_path / "raw", to=tmp_path / "out", transform=transform)
    report = raised.value.report
    assert (list(report.rejected_shards), report.shards_converted) == ([str(crashing_shard)], 2)


@pytest.mark.parametrize("prefix", ["chunks", "receipts", "manifests", "versions/0"])
def test_full_disk_leaves_previous_version(ingest, tmp_path, monkeypatch, prefix):
    write_file = local._write_then

    def write_or_fail(link_file, path, parts):
        if f"/{prefix}" in path:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_file(link_file, path, parts)

    dataset = tmp_path / "out"
    ingest(*write_shards(tmp_path, [0]), to=dataset)
    with monkeypatch.context() as patch:
        patch.setattr(local, "_write_then", write_or_fail)
        with pytest.raises(StorageError, match="No space left"):
            ingest(*write_shards(tmp_path, [1, 2]), to=dataset, max_rejected_shards=2)
    assert read_ids(dataset) == list(range(10))
    report = ingest(tmp_path / "raw", to=dataset)
    assert read_ids(dataset) == list(range(30))
    assert report.shards_converted == (2 if prefix in ("chunks", "receipts") else 0)


def test_short_outage_is_retried_and_long_outage_fails_run(ingest, tmp_path, bucket, monkeypatch):
    call_s3 = s3fs.S3FileSystem._call_s3
    recovery_time = time.monotonic() + 0.7

    async def call_or_fail(self, method, *arguments, **request):
        if "chunks/" in request.get("Key", "") and time.monotonic() < recovery_time:
            raise ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")
        return await call_s3(self, method, *arguments, **request)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call_or_fail)
    ingest(*write_shards(tmp_path, [0]), to=bucket)
    monkeypatch.setattr(retry, "RETRY_TIMEOUT", 0.3)
    recovery_time = float("inf")
    with pytest.raises(StorageError, match="Connection reset"):
        ingest(*write_shards(tmp_path, [1]), to=bucket, max_rejected_shards=1)
    assert read_ids(bucket) == list(range(10))


@pytest.mark.parametrize("seed", range(RACE_COUNT))
def test_racing_writers_store_every_row_once(tmp_path, dataset_url, seed):
    rng = random.Random(seed)
    paths = write_shards(tmp_path, range(8))
    with (
        start_ingestion(tmp_path, *paths[: rng.randint(4, 8)], to=dataset_url) as first_process,
        start_ingestion(tmp_path, *paths[rng.randint(0, 4) :], to=dataset_url) as second_process,
    ):
        for process in (first_process, second_process):
            assert (process.communicate()[1], process.returncode) == ("", 0)
    assert sorted(read_ids(dataset_url)) == list(range(80))


@pytest.mark.parametrize("seed", range(RACE_COUNT))
def test_racing_deletion_compaction_and_ingestion_all_take_effect(ingest, tmp_path, dataset_url, seed):
    settings = {"unique": {"column": "id", "keep": "first"}}
    ingest(*write_shards(tmp_path, range(6)), to=dataset_url, **settings)
    write_ids(tmp_path / "raw/03.jsonl.zst", range(25, 45))
    deleted_ids = random.Random(seed).sample(range(60), 10)
    (tmp_path / "ids.txt").write_text("\n".join(map(str, deleted_ids)))
    commands = [
        ["delete", dataset_url, "--column=id", "--values", tmp_path / "ids.txt"],
        ["compact", dataset_url],
    ]
    with start_ingestion(tmp_path, tmp_path / "raw", to=dataset_url, **settings) as process:
        results = map_concurrently(lambda command: run_cli(*command), commands)
        assert [result.stderr for result in results] == ["", ""]
        assert process.communicate()[1] == ""
    assert read_ids(dataset_url) == [row_id for row_id in range(60) if row_id not in deleted_ids]
