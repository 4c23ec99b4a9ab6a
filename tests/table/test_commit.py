import os
import stat
import subprocess
import sys
import time

import pytest

from shardmill.errors import DatasetError, StorageError
from shardmill.format.root import HINT_FILE, get_root_path
from shardmill.format.root_lookup import find_newest_root
from shardmill.storage import retry
from shardmill.storage.store import Store
from shardmill.table import commit
from shardmill.table.commit import (
    CommitFailedError,
    OutcomeUnknownError,
    commit_update,
    create_next_root,
    read_store_time,
)
from shardmill.table.history import read_history

pytestmark = pytest.mark.integration


def increment_counter(base):
    return create_next_root(base, "count", {"n": base.summary["n"] + 1 if base else 1})


def inject_root_fault(store, fault):
    """Replace the first attempt to create a root with `fault(create)`."""
    create = store.create

    def create_with_fault(name, data):
        if not name.endswith(".json"):
            return create(name, data)
        del store.create
        return fault(lambda: create(name, data))

    store.create = create_with_fault


def fail(*_):
    raise StorageError("Cannot write: connection lost.")


def test_commits_increment_the_version_and_write_the_hint(dataset_url):
    store = Store(dataset_url)
    first = commit_update(store, increment_counter)
    second = commit_update(store, increment_counter)
    assert (first.version, second.version) == (1, 2)
    assert first.dataset == second.dataset
    assert find_newest_root(store) == second
    assert store.read(HINT_FILE) == b"2"


def test_update_that_returns_none_writes_nothing(tmp_path):
    assert commit_update(Store(tmp_path), lambda base: None) is None
    assert not list(tmp_path.iterdir())


def test_conflicting_update_is_reapplied_to_the_new_root(dataset_url):
    store = Store(dataset_url)
    inject_root_fault(store, lambda create: commit_update(Store(dataset_url), increment_counter) and create())
    assert commit_update(store, increment_counter).summary == {"n": 2}


@pytest.mark.parametrize("fault", [lambda create: fail(create()), lambda create: not create()])
def test_commit_with_a_lost_response_is_not_repeated(dataset_url, fault):
    store = Store(dataset_url)
    inject_root_fault(store, fault)
    assert commit_update(store, increment_counter) == find_newest_root(store)
    assert find_newest_root(store).version == 1


def test_lost_request_is_retried(bucket):
    store = Store(bucket)
    inject_root_fault(store, fail)
    assert commit_update(store, increment_counter) == find_newest_root(store)


def test_local_write_error_raises_commit_failed(tmp_path):
    store = Store(tmp_path)
    inject_root_fault(store, fail)
    with pytest.raises(CommitFailedError, match=r"Nothing was published.*connection lost"):
        commit_update(store, increment_counter)
    assert find_newest_root(store) is None


def test_store_that_stops_responding_raises_outcome_unknown(bucket):
    store = Store(bucket)

    def create_then_disconnect(create):
        create()
        store.read = fail
        fail()

    inject_root_fault(store, create_then_disconnect)
    with pytest.raises(OutcomeUnknownError, match="may or may not"):
        commit_update(store, increment_counter)


def test_retries_stop_at_the_timeout(bucket, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_TIMEOUT", 0.2)
    store = Store(bucket)
    create = store.create
    store.create = lambda name, data: fail() if name == get_root_path(1) else create(name, data)
    with pytest.raises(OutcomeUnknownError, match="connection lost"):
        commit_update(store, increment_counter)


def test_repeated_conflicts_raise_commit_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(commit, "CONFLICT_TIMEOUT", 0.2)
    store = Store(tmp_path)
    with pytest.raises(CommitFailedError, match="other writers"):
        commit_update(store, lambda base: commit_update(store, increment_counter) and increment_counter(base))


def test_store_without_conditional_writes_is_rejected(bucket):
    class UnconditionalStore(Store):
        def create(self, name, data):
            self.write(name, [data])
            return True

    with pytest.raises(DatasetError, match="ignores"):
        commit_update(UnconditionalStore(bucket), increment_counter)
    assert find_newest_root(Store(bucket)) is None


def test_store_time_does_not_exceed_later_modification_times(dataset_url):
    store = Store(dataset_url)
    now = read_store_time(store)
    store.write("chunks/later", [b"."])
    assert now <= store.stat("chunks/later").modified_time
    assert now == pytest.approx(time.time(), abs=30)


def test_commits_of_concurrent_processes_are_all_published(dataset_url):
    script = (
        "import sys; from shardmill.storage.store import Store; from shardmill.table.commit import *\n"
        "store = Store(sys.argv[1]); read_store_time(store); print(flush=True); input()\n"
        "for _ in range(10):\n"
        "    commit_update(store, lambda base: create_next_root(base, 'count', {'by': sys.argv[2]}))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", script, dataset_url, name], **pipes) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    for writer in writers:
        writer.communicate()
    assert sorted(entry.summary["by"] for entry in read_history(Store(dataset_url))) == sorted("abc" * 10)


def test_directories_are_synced_before_and_after_the_root_is_linked(tmp_path, monkeypatch):
    def record_sync(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            synced.append((status.st_ino, (tmp_path / get_root_path(1)).exists()))

    synced = []
    store = Store(tmp_path)
    store.write("chunks/a", [b"."])
    monkeypatch.setattr(os, "fsync", record_sync)
    commit_update(store, increment_counter)
    assert {((tmp_path / "chunks").stat().st_ino, False), (tmp_path.stat().st_ino, False)} <= set(synced)
    assert synced[-1] == ((tmp_path / "versions").stat().st_ino, True)
