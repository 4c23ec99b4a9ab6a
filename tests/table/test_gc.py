import errno
import os
import random
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.durations import parse_duration
from shardmill.errors import CorruptionError, DatasetError, NotFoundError, StorageError, UsageError
from shardmill.format.root_lookup import find_root
from shardmill.format.version import Version
from shardmill.storage.backends import local
from shardmill.storage.store import Store
from shardmill.table import gc
from shardmill.table.gc import collect_garbage, merge_ranges
from shardmill.table.tags import delete_tag, set_tag
from tests.support.ingestion import read_ids
from tests.support.versions import backdate_files, commit_source, wait_for_clock_tick

pytestmark = pytest.mark.integration

FILE_ID = "0123456789abcdef" * 2


@pytest.fixture
def store(tmp_path):
    """Version 1 holds row 1, and version 2 row 2 instead."""
    store = Store(tmp_path)
    commit_source(store, [1])
    commit_source(store, [2], replace=True)
    wait_for_clock_tick(store)
    return store


def list_names(store):
    return set(store.list())


def run_before_first_call(monkeypatch, function_name, action):
    """Run `action` once, when the gc module next calls the function of that name."""
    original = getattr(gc, function_name)

    def run_action_first(*arguments, **options):
        monkeypatch.setattr(gc, function_name, original)
        action()
        return original(*arguments, **options)

    monkeypatch.setattr(gc, function_name, run_action_first)


def test_superseded_version_expires_and_raises_when_opened(dataset_url):
    store = Store(dataset_url)
    commit_source(store, [1])
    commit_source(store, [2], replace=True)
    wait_for_clock_tick(store)
    report = collect_garbage(store, "0")
    assert (report.version, report.versions_expired) == (3, [1])
    assert not list_names(store) & set(report.files)
    assert len(store.list("chunks")) == 1
    assert read_ids(dataset_url) == read_ids(dataset_url, 2) == [2]
    with pytest.raises(DatasetError, match=r"Version 1 .* has expired"):
        read_ids(dataset_url, 1)
    assert collect_garbage(store, "0").version is None


def test_retention_starts_when_a_version_is_superseded(tmp_path):
    store = Store(tmp_path)
    commit_source(store, [1])
    backdate_files(tmp_path, days=400)
    commit_source(store, [2], replace=True)
    backdate_files(tmp_path, days=29)
    assert collect_garbage(store).files == []
    assert read_ids(tmp_path, 1) == [1]
    backdate_files(tmp_path, days=2)
    assert collect_garbage(store).versions_expired == [1]


def test_tag_retains_its_version_until_it_is_deleted(store):
    set_tag(store, "paper", 1)
    collect_garbage(store, "0")
    assert read_ids(store.url, "paper") == [1]
    delete_tag(store, "paper")
    wait_for_clock_tick(store)
    assert 1 in collect_garbage(store, "0").versions_expired


def test_dry_run_lists_the_same_files_and_writes_nothing(store):
    before = store.list()
    planned = collect_garbage(store, "0", dry_run=True)
    assert store.list() == before
    assert planned.files == collect_garbage(store, "0").files != []


def test_only_files_with_shardmill_names_are_deleted(store):
    foreign_names = {
        "README.md",
        "raw/a.jsonl",
        "chunks/notes.txt",
        "chunks/mine.arrow",
        f"chunks/{FILE_ID}.arrow.bak",
    }
    foreign_names |= {
        f"chunks/old/{FILE_ID}.arrow",
        f"other/chunks/{FILE_ID}.arrow",
        f"manifests/{FILE_ID}.mine.parquet",
    }
    collectable_names = {
        f"chunks/{FILE_ID}.arrow",
        f"receipts/{FILE_ID}.arrow",
        f"rejects/{FILE_ID}.json",
        f"chunks/{FILE_ID}.arrow.{FILE_ID}.tmp",
    }
    for name in foreign_names | collectable_names:
        store.write(name, [b"."])
    backdate_files(store.url, days=31)
    collect_garbage(store)
    assert list_names(store) & (foreign_names | collectable_names) == foreign_names


def test_quarantine_files_of_a_retained_version_are_kept(store):
    store.write(f"rejects/{FILE_ID}.arrow", [b"."])
    commit_source(store, [3], quarantine=(f"rejects/{FILE_ID}.arrow",))
    wait_for_clock_tick(store)
    collect_garbage(store, "0")
    assert f"rejects/{FILE_ID}.arrow" in list_names(store)


def test_recent_temporary_file_is_kept_regardless_of_retention(store):
    store.write(f"chunks/{FILE_ID}.arrow.{FILE_ID}.tmp", [b"."])
    wait_for_clock_tick(store)
    assert not any(name.endswith(".tmp") for name in collect_garbage(store, "0").files)


def test_cutoff_is_published_before_deletion_and_the_next_run_completes_it(store):
    failing_store = Store(store.url)
    failing_store.delete = lambda names: 1 / 0
    with pytest.raises(ZeroDivisionError):
        collect_garbage(failing_store, "0")
    assert find_root(store).has_expired(1)
    assert find_root(store).cutoff > max(file.modified_time for file in store.list("chunks").values())
    collect_garbage(store, "0")
    assert len(store.list("chunks")) == 1


def test_longer_retention_never_lowers_the_cutoff(store):
    collect_garbage(store, "0")
    cutoff = find_root(store).cutoff
    store.write(f"chunks/{FILE_ID}.arrow", [b"."])
    backdate_files(store.url, days=31)
    assert collect_garbage(store).files
    assert find_root(store).cutoff == cutoff


def test_writer_whose_chunks_were_collected_publishes_new_ones(store):
    commit_source(store, [3], before_commit=lambda: wait_for_clock_tick(store) or collect_garbage(store, "0"))
    assert read_ids(store.url) == [2, 3]


@pytest.mark.parametrize(
    "concurrent_commit", [lambda store: set_tag(store, "paper", 1), lambda store: commit_source(store, [3])]
)
def test_commit_during_a_collection_is_preserved(store, monkeypatch, concurrent_commit):
    run_before_first_call(monkeypatch, "create_next_root", lambda: concurrent_commit(store))
    collect_garbage(store, "0")
    assert read_ids(store.url) in ([2], [2, 3])
    assert [read_ids(store.url, tag) for tag in find_root(store).tags] in ([], [[1]])
    assert find_root(store).has_expired(1) != bool(find_root(store).tags)


def test_collection_retries_when_a_concurrent_one_deletes_its_manifests(store, monkeypatch):
    run_before_first_call(monkeypatch, "read_roots", lambda: collect_garbage(store, "0"))
    assert collect_garbage(store).files == []


def test_reader_of_a_version_that_expires_reports_the_expiry(store):
    unopened = Version.open(store.url, 1)
    opened = Version.open(store.url, 1)
    list(opened.scan())
    collect_garbage(store, "0")
    for version in (unopened, opened):
        with pytest.raises(DatasetError, match="has expired"):
            list(version.scan())


def test_nothing_is_deleted_while_a_retained_manifest_is_corrupt(store):
    Path(store.get_url(f"manifests/{find_root(store).segments[0].id}.chunks.parquet")).write_bytes(b"junk")
    before = list_names(store)
    with pytest.raises(CorruptionError, match="Nothing was deleted"):
        collect_garbage(store, "0")
    assert list_names(store) == before


def test_directory_without_a_dataset_is_not_modified(tmp_path):
    with pytest.raises(NotFoundError, match="not a shardmill dataset"):
        collect_garbage(Store(tmp_path), "0")
    assert not list(tmp_path.iterdir())


def test_concurrent_writes_tags_and_collections_leave_every_live_version_readable(dataset_url):
    commit_source(Store(dataset_url), [0])

    def write_rows(first_row):
        for row in range(first_row, first_row + 6):
            commit_source(Store(dataset_url), [row], replace=row % 2)

    def set_tags():
        for index in range(6):
            version = random.Random(index).randint(1, 3 * index + 1)
            with suppress(DatasetError):  # It may have expired.
                set_tag(Store(dataset_url), f"t{index}", version)

    def collect_repeatedly():
        for _ in range(6):
            collect_garbage(Store(dataset_url), "0")

    with ThreadPoolExecutor(5) as pool:
        futures = [pool.submit(write_rows, 10), pool.submit(write_rows, 20), pool.submit(set_tags)]
        futures += [pool.submit(collect_repeatedly), pool.submit(collect_repeatedly)]
        for future in futures:
            future.result()
    newest = find_root(Store(dataset_url))
    assert not any(map(newest.has_expired, newest.tags.values()))
    for version in range(1, newest.version + 1):
        assert newest.has_expired(version) or read_ids(dataset_url, version)


@settings(max_examples=20)
@given(st.lists(st.sampled_from(["append", "replace", "tag", "wait", "gc"]), min_size=4, max_size=10))
def test_version_is_readable_until_it_is_untagged_and_past_the_retention(steps):
    with tempfile.TemporaryDirectory() as directory:
        store = Store(directory)
        rows = {commit_source(store, [0]): [0]}
        commit_days = {1: 0}
        day = 0
        for row, step in enumerate([*steps, "gc"], 1):
            expected = rows[max(rows)]
            if step == "wait":
                backdate_files(directory, days=20)
                day += 20
            elif step == "tag":
                set_tag(store, f"t{row}")
            elif step == "gc":
                collect_garbage(store)
            else:
                commit_source(store, [row], replace=step == "replace")
                expected = [row] if step == "replace" else [*expected, row]
            rows[find_root(store).version] = expected
            commit_days.setdefault(max(rows), day)
        newest = find_root(store)
        for version, expected in rows.items():
            if newest.has_expired(version):
                assert version not in newest.tags.values()
                assert day - commit_days[version + 1] > 30
            else:
                assert read_ids(directory, version) == expected


@given(st.sets(st.integers(1, 30)))
def test_merged_ranges_are_minimal_and_cover_exactly_their_numbers(numbers):
    ranges = merge_ranges((number, number) for number in numbers)
    assert [number for first, last in ranges for number in range(first, last + 1)] == sorted(numbers)
    assert len(ranges) == sum(number - 1 not in numbers for number in numbers)


@pytest.mark.parametrize("text", ["30", "-1d", "1M", "soon", "", "nan"])
def test_ambiguous_retention_is_rejected(text):
    with pytest.raises(UsageError, match="a number and a unit"):
        parse_duration(text, "retention")


def test_nothing_is_deleted_through_a_symlink_out_of_the_dataset(store, tmp_path_factory):
    other = Store(tmp_path_factory.mktemp("other"))
    commit_source(other, [7])
    shutil.rmtree(store.get_url("chunks"))
    os.symlink(other.get_url("chunks"), store.get_url("chunks"))
    wait_for_clock_tick(store)
    report = collect_garbage(store, "0")
    assert (report.linked, report.failed, read_ids(other.url)) == (["chunks"], {}, [7])
    causes = store.delete(other.list("chunks")).values()
    assert list(causes) == ["its directory is a link out of the dataset"]


@pytest.mark.parametrize("failing_suffix", ["clock", ".json"])
def test_full_disk_error_lists_files_that_are_safe_to_delete(store, monkeypatch, failing_suffix):
    def write_or_fail(publish, path, parts):
        if path.endswith(failing_suffix):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original_write(publish, path, parts)

    original_write = local._write_then
    with monkeypatch.context() as patch:
        patch.setattr(local, "_write_then", write_or_fail)
        with pytest.raises(StorageError, match="safe to delete") as failure:
            collect_garbage(store, "0")
    [line] = str(failure.value).splitlines()[1:]
    os.unlink(line.split()[0])
    assert (collect_garbage(store, "0").versions_expired, read_ids(store.url)) == ([1], [2])
