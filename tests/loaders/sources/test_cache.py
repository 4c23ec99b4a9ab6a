"""The disk cache: its size limit, eviction and failure modes."""

import errno
import fcntl
import gc
import json
import multiprocessing
import os
import shutil
import stat
import time
from contextlib import suppress

import pytest
from click.testing import CliRunner

from shardmill.cli.cache import command
from tests.loaders.sources.remote_dataset import ALL_IDS, DATASET_BYTES, make_loader, measure_epoch_download
from tests.support.loading import collect_ids, flatten, write_incompressible_dataset
from tests.support.servers import wait_until

pytestmark = pytest.mark.integration

MAX_BLOCK_BYTES = 75_000
MIN_BLOCK_BYTES = 60_000
"""A stored block is 64 KiB, plus or minus a row of 4 KiB and its IPC metadata."""
MAX_OVERHEAD_RATIO = 1.1
"""Allows for IPC metadata, page rounding, and the blocks that two ranks both download."""


def measure_disk_usage(directory):
    """Return the bytes in `directory`, counting the larger of each file's allocated and apparent size."""
    total_bytes = 0
    for parent, _, names in os.walk(directory):
        for path in [parent, *(f"{parent}/{name}" for name in names)]:
            with suppress(FileNotFoundError):
                total_bytes += max((file_stat := os.stat(path)).st_size, file_stat.st_blocks * 512)
    return total_bytes


def read_two_epochs(remote_url, cache_dir, limit, rank, results, barrier):
    loader = make_loader(remote_url, cache_dir, limit, rank=rank, world_size=4)
    epochs = []
    for _ in range(2):
        barrier.wait(60)
        epochs.append((flatten(collect_ids(loader)), loader.stats()["bytes_fetched"]))
    results.put(epochs)


@pytest.mark.parametrize("fraction", [0, 0.01, 0.25, 2])
def test_four_processes_stay_within_the_limit_and_download_only_uncached_blocks(
    remote_url, tmp_path, fraction
):
    context = multiprocessing.get_context("fork")
    cache_dir = tmp_path / "cache"
    limit = int(fraction * DATASET_BYTES)
    results, barrier = context.Queue(), context.Barrier(4)
    processes = [
        context.Process(target=read_two_epochs, args=(remote_url, cache_dir, limit, rank, results, barrier))
        for rank in range(4)
    ]
    for process in processes:
        process.start()
    peak_bytes = 0
    while any(process.is_alive() for process in processes):
        peak_bytes = max(peak_bytes, measure_disk_usage(cache_dir))
        time.sleep(0.001)
    first_epoch, second_epoch = zip(*(results.get(timeout=5) for _ in processes), strict=True)
    results.close()
    assert max(peak_bytes, measure_disk_usage(cache_dir)) <= limit
    for epoch in (first_epoch, second_epoch):
        assert sorted(flatten(ids for ids, _ in epoch)) == ALL_IDS
    downloads = [sum(fetched_bytes for _, fetched_bytes in epoch) for epoch in (first_epoch, second_epoch)]
    assert downloads[0] <= MAX_OVERHEAD_RATIO * DATASET_BYTES
    # docs/cache.md promises 1 - fraction. The margins allow for the overhead of entries and of four ranks.
    max_second_epoch_ratio = max(1.08 - fraction, 0.05)
    assert downloads[1] - downloads[0] <= max_second_epoch_ratio * DATASET_BYTES


def test_cache_reduces_downloads_without_changing_the_order(remote_url, tmp_path):
    orders = []
    for fraction in (0, 0.5, 2):
        loader = make_loader(remote_url, tmp_path / str(fraction), int(fraction * DATASET_BYTES))
        max_first_epoch_ratio = 1.01  # Each block once, with its IPC metadata.
        max_second_epoch_ratio = max(1.05 - fraction, 0)  # 1 - fraction, and the overhead of entries.
        assert measure_epoch_download(loader) <= max_first_epoch_ratio * DATASET_BYTES
        assert measure_epoch_download(loader) <= max_second_epoch_ratio * DATASET_BYTES
        orders.append(collect_ids(loader))
    assert orders[0] == orders[1] == orders[2]
    assert loader.stats()["hit_rate"] == pytest.approx(2 / 3)
    assert loader.stats()["seconds_waited"] > 0


def test_cache_directory_is_private_and_local_datasets_are_not_cached(remote_url, tmp_path):
    list(make_loader(write_incompressible_dataset(tmp_path / "local", 1), tmp_path / "cache"))
    assert not (tmp_path / "cache").exists()
    list(make_loader(remote_url, tmp_path / "cache"))
    assert stat.S_IMODE((tmp_path / "cache").stat().st_mode) == 0o700


@pytest.mark.usefixtures("each_executor")
def test_only_entries_without_a_running_reader_are_evicted(remote_url, bucket, tmp_path):
    other_url = write_incompressible_dataset(f"{bucket}/other", DATASET_BYTES // 10**6)
    limit = int(1.2 * DATASET_BYTES)
    (tmp_path / "shardmill-cache").mkdir()
    unrelated_paths = [tmp_path / "notes.entry", tmp_path / "shardmill-cache" / "notes.partial"]
    for path in unrelated_paths:
        path.touch()
    first_loader = make_loader(remote_url, tmp_path, limit)
    list(first_loader)
    list(make_loader(other_url, tmp_path, limit))
    assert measure_epoch_download(first_loader) == 0

    del first_loader
    gc.collect()
    second_loader = make_loader(other_url, tmp_path, limit)
    list(second_loader)
    assert measure_epoch_download(second_loader) == 0
    assert measure_disk_usage(tmp_path) <= limit
    assert all(path.exists() for path in unrelated_paths)


def test_lowered_limit_applies_from_the_start_of_the_pass(remote_url, tmp_path):
    list(make_loader(remote_url, tmp_path))
    for _ in make_loader(remote_url, tmp_path, DATASET_BYTES // 3):
        assert measure_disk_usage(tmp_path) <= DATASET_BYTES // 3


def test_corrupt_entries_are_refetched_and_orphaned_partial_files_are_deleted(remote_url, tmp_path):
    loader = make_loader(remote_url, tmp_path)
    list(loader)
    corrupt_path, truncated_path, partial_path, *_ = tmp_path.glob("*/*.entry")
    corrupt_path.write_bytes(b"?" + corrupt_path.read_bytes()[1:])
    truncated_path.write_bytes(b"")
    partial_path.rename(partial_path.with_suffix(".partial"))
    assert 2 * MIN_BLOCK_BYTES < measure_epoch_download(loader) < 3 * MAX_BLOCK_BYTES
    assert not list(tmp_path.glob("*/*.partial"))
    assert measure_epoch_download(loader) == 0


def read_until_killed(remote_url, cache_dir, limit):
    list(flatten(make_loader(remote_url, cache_dir, limit) for _ in range(1000)))


def test_killed_job_requires_no_cleanup(remote_url, tmp_path):
    job = multiprocessing.get_context("fork").Process(
        target=read_until_killed, args=(remote_url, tmp_path, 2 * DATASET_BYTES)
    )
    job.start()
    wait_until(lambda: list(tmp_path.glob("*/*.entry")), "the first entry")
    job.kill()
    job.join()
    loader = make_loader(remote_url, tmp_path, int(1.1 * DATASET_BYTES))
    list(loader)
    assert measure_epoch_download(loader) == 0


def test_deleting_the_cache_mid_epoch_does_not_stop_training(remote_url, tmp_path):
    ids = []
    for step, batch in enumerate(make_loader(remote_url, tmp_path / "cache", DATASET_BYTES // 2)):
        ids += batch["id"].tolist()
        if step % 5 == 1:
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        assert measure_disk_usage(tmp_path / "cache") <= DATASET_BYTES // 2
    assert sorted(ids) == ALL_IDS


@pytest.mark.parametrize(
    ("function_name", "error_code"),
    [("ftruncate", errno.ENOSPC), ("rename", errno.ENOSPC), ("makedirs", errno.EROFS)],
)
@pytest.mark.usefixtures("use_threads")
def test_full_or_read_only_disk_does_not_stop_training(
    remote_url, tmp_path, monkeypatch, function_name, error_code
):
    def raise_os_error(*arguments, **keywords):
        raise OSError(error_code, os.strerror(error_code))

    loader = make_loader(remote_url, tmp_path / "cache")
    monkeypatch.setattr(os, function_name, raise_os_error)
    assert measure_epoch_download(loader) == measure_epoch_download(loader)


def test_info_and_clear_commands_affect_only_cache_entries(remote_url, tmp_path):
    def get_info():
        return json.loads(CliRunner().invoke(command, ["info", str(tmp_path), "--json"]).stdout)

    (tmp_path / "mine.txt").touch()
    assert get_info()["bytes"] == 0
    list(make_loader(remote_url, tmp_path))
    assert DATASET_BYTES < get_info()["bytes"] < MAX_OVERHEAD_RATIO * DATASET_BYTES
    assert "6.4 MB in" in CliRunner().invoke(command, ["info", str(tmp_path)]).stdout
    assert "Freed 6.4 MB" in CliRunner().invoke(command, ["clear", str(tmp_path)]).stdout
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["mine.txt"]


@pytest.mark.usefixtures("use_threads")
def test_eviction_works_with_nfs_lock_semantics(remote_url, bucket, tmp_path, monkeypatch):
    def lock_like_nfs(file, operation):
        mode = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE
        if (operation & fcntl.LOCK_EX and mode == os.O_RDONLY) or (
            operation & fcntl.LOCK_SH and mode == os.O_WRONLY
        ):
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        real_flock(file, operation)

    real_flock = fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lock_like_nfs)
    list(
        make_loader(
            write_incompressible_dataset(f"{bucket}/earlier", DATASET_BYTES // 10**6),
            tmp_path,
            1.2 * DATASET_BYTES,
        )
    )
    gc.collect()
    loader = make_loader(remote_url, tmp_path, 1.2 * DATASET_BYTES)
    assert [measure_epoch_download(loader) > 0 for _ in range(2)] == [True, False]
    assert measure_disk_usage(tmp_path) <= 1.2 * DATASET_BYTES


@pytest.mark.usefixtures("use_threads")
def test_unsupported_locks_disable_the_cache_and_leak_no_descriptor(remote_url, tmp_path, monkeypatch):
    def raise_no_locks(file, operation):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", raise_no_locks)
    loader = make_loader(remote_url, tmp_path)
    min_download_bytes = 0.99 * DATASET_BYTES  # Every row: the row count is rounded down.
    assert all(measure_epoch_download(loader) >= min_download_bytes for _ in range(2))
    open_paths = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    assert not [path for path in open_paths if path.startswith(str(tmp_path))]
