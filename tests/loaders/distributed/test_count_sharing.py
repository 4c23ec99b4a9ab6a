"""The ranks of a job divide an unprepared scan. Each rank is a thread with its own connection to a store."""

import pickle
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pyarrow.compute as pc
import pytest
import torch.distributed as dist

from shardmill.errors import UsageError
from shardmill.format.version import Version
from shardmill.loaders import Budget, StreamingDataLoader, StreamingDataset
from shardmill.loaders.batching import pool_table
from shardmill.loaders.distributed import count_sharing
from shardmill.loaders.distributed.count_sharing import RankRunner
from shardmill.loaders.sources import count_runner
from shardmill.loaders.sources.chunks import ChunkSource
from shardmill.loaders.sources.count_runner import CountJob, CountRunner
from tests.loaders.counting import append_token_chunks, record_scanned_blocks
from tests.support.servers import wait_until

WORLD_SIZE = 3
TIMEOUT = 60


@pytest.fixture
def store(monkeypatch):
    """torchrun's store, which ranks without a process group use."""
    listener = socket.create_server(("127.0.0.1", 0))  # A TCPStore would bind every interface.
    address = listener.getsockname()
    server = dist.TCPStore(
        *address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    environment = {"TORCHELASTIC_USE_AGENT_STORE": "True", "RANK": "0", "WORLD_SIZE": str(WORLD_SIZE)}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(count_sharing, "connect_store", partial(dist.TCPStore, *address))
    return server


def run_ranks(function):
    with ThreadPoolExecutor(WORLD_SIZE) as pool:
        return [pool.submit(function, rank) for rank in range(WORLD_SIZE)]


def run_tasks(tasks):
    return dict(RankRunner().run_job(CountJob("key", "Counting", None, tasks)))


def test_all_ranks_together_scan_each_block_at_most_twice(tmp_path, store, monkeypatch):
    url = append_token_chunks(tmp_path, range(6))
    monkeypatch.setattr(pool_table, "_REGION_BYTES", 4000)

    def count_steps(rank):
        options = {"rank": rank, "world_size": WORLD_SIZE, "version": 1, "cache_size": 0}
        dataset = StreamingDataset(url, filter=pc.field("score") != 2, shuffle=True, **options)
        loader = StreamingDataLoader(dataset, budget=Budget("tokens", 40))
        return len(dataset), len(loader), loader.state_dict()

    patch_bounds = mock.patch.object(
        ChunkSource, "iter_column_bounds", autospec=True, side_effect=ChunkSource.iter_column_bounds
    )
    with record_scanned_blocks() as scanned_blocks, patch_bounds as read_statistics:
        results = [future.result() for future in run_ranks(count_steps)]
    block_count = len(Version.open(url).index.block_row_counts)
    assert Counter(scanned_blocks) == dict.fromkeys(range(block_count), 2)  # The rows, and their lengths.
    assert read_statistics.call_count == 1
    monkeypatch.delenv("TORCHELASTIC_USE_AGENT_STORE")
    assert results == [count_steps(0)] * WORLD_SIZE


def test_ranks_run_different_tasks_concurrently_and_one_logs_progress(store, monkeypatch, caplog):
    monkeypatch.setattr(count_runner, "_PROGRESS_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(count_sharing, "_MAX_VALUE_BYTES", 4)
    barrier = threading.Barrier(WORLD_SIZE, timeout=TIMEOUT)
    expected = {0: b"a", 1: b"abcd", 2: b"abcdefghi"}

    def wait_for_all_ranks(result, scanner):
        barrier.wait()
        return result

    tasks = [partial(wait_for_all_ranks, result) for result in expected.values()]
    assert [future.result() for future in run_ranks(lambda rank: run_tasks(tasks))] == [expected] * WORLD_SIZE
    assert len({record.thread for record in caplog.records if "of 3 tasks" in record.getMessage()}) == 1


def test_a_rank_that_is_alone_never_waits_and_a_late_one_runs_nothing(store):
    tasks = [mock.Mock(return_value=b"%d" % index) for index in range(70)]
    with mock.patch.object(time, "sleep", side_effect=AssertionError("waited")):
        for _ in range(2):
            assert run_tasks(tasks) == {index: b"%d" % index for index in range(70)}
    assert {task.call_count for task in tasks} == {1}


def test_the_task_of_a_dead_rank_is_claimed_again(store, monkeypatch):
    monkeypatch.setattr(count_sharing, "_STALL_TIMEOUT", 0.05)
    assert store.add("shardmill/counts/key/claims/0", 1) == 1
    tasks = [mock.Mock(return_value=b"first"), mock.Mock(return_value=b"second")]
    assert run_tasks(tasks) == {0: b"first", 1: b"second"}
    assert store.add("shardmill/counts/key/claims/1", 0) > 0
    assert [task.call_count for task in tasks] == [1, 1]


def test_a_running_task_sends_heartbeats(store, monkeypatch):
    monkeypatch.setattr(count_sharing, "_HEARTBEAT_SECONDS", 0.001)

    def wait_for_heartbeats(scanner):
        wait_until(lambda: store.add("shardmill/counts/key/heartbeats", 0) > 1, "two heartbeats")
        return b"result"

    assert run_tasks([wait_for_heartbeats]) == {0: b"result"}


def test_every_rank_raises_the_error_of_a_failed_task(store, monkeypatch):
    monkeypatch.setattr(count_sharing, "_STALL_TIMEOUT", TIMEOUT)
    tasks = [mock.Mock(return_value=b"result"), mock.Mock(side_effect=UsageError("invalid"))]
    for future in run_ranks(lambda rank: run_tasks(tasks)):
        assert isinstance(future.exception(), UsageError)
    assert not store.add("shardmill/counts/key/claims/1", 0)


def test_a_rank_scans_alone_if_the_store_is_gone(store, monkeypatch):
    connect_store = mock.Mock(side_effect=dist.DistNetworkError("closed"))
    monkeypatch.setattr(count_sharing, "connect_store", connect_store)
    assert run_tasks([lambda scanner: b"result"]) == {0: b"result"}
    assert connect_store.called


def test_ranks_share_the_store_of_their_process_group(monkeypatch):
    group_store, task = dist.HashStore(), mock.Mock(return_value=b"result")
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda: WORLD_SIZE)
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: group_store)
    assert run_tasks([task]) == run_tasks([task]) == {0: b"result"}
    assert task.call_count == 1


def test_a_pickled_runner_does_not_use_the_store():
    assert type(pickle.loads(pickle.dumps(RankRunner()))) is CountRunner
