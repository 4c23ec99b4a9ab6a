"""`prepare` stores a selection's counts, and later datasets use them in place of a scan."""

import re
import shutil
import subprocess
import sys
from functools import partial
from unittest import mock

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shardmill.errors import CorruptionError, UsageError
from shardmill.format.version import Version
from shardmill.loaders import Budget, Mixture, Pack, Split, StreamingDataLoader, StreamingDataset
from shardmill.loaders.batching import pool_table
from shardmill.loaders.sources import count_runner
from shardmill.loaders.sources.parquet import ParquetSource
from shardmill.storage.store import Store
from shardmill.table.count_files import parse_arrays, read_count_file, serialize_arrays, write_count_file
from shardmill.table.gc import collect_garbage
from shardmill.tasks.maintenance.delete import delete_rows
from shardmill.tasks.maintenance.verify import verify_dataset
from tests.loaders.counting import append_token_chunks, make_token_table, record_scanned_blocks
from tests.support.datasets import publish_tables
from tests.support.in_process import InProcessCluster, ingest
from tests.support.loading import make_rank_loaders, run_steps
from tests.support.shards import write_parquet
from tests.support.versions import backdate_files

pytestmark = pytest.mark.usefixtures("use_threads")

FILTER = pc.field("score") != 2
BUDGET = Budget("tokens", 40)
CASES = {
    "filter": ({"filter": FILTER}, None),
    "split_subset": ({"split": Split("id", 0, 0.7), "subset": 90}, None),
    "pack": ({"filter": FILTER, "pack": Pack("tokens", 16)}, None),
    "pack_subset": ({"subset": 0.5, "pack": Pack("tokens", 16)}, None),
    "whole_documents": ({"pack": Pack("tokens", 16, split=False), "subset": 0.8}, None),
    "budget": ({"filter": FILTER}, BUDGET),
}

open_dataset = partial(StreamingDataset, shuffle=True, cache_size=0, version="latest")


@pytest.fixture(autouse=True)
def _use_small_regions(monkeypatch):
    monkeypatch.setattr(pool_table, "_REGION_BYTES", 4000)


@pytest.fixture
def url(tmp_path):
    append_token_chunks(tmp_path / "dataset", range(4))
    return tmp_path / "dataset"


def read_epoch(url, options, budget=None):
    """Return the batches and the state of each step. Three ranks must split the last bins."""
    make_dataset = partial(open_dataset, url, **options)
    loaders = make_rank_loaders(make_dataset, 3, None if budget else 4, budget=budget)
    return list(run_steps(loaders, "tokens" if "pack" in options else "id"))


@pytest.mark.parametrize("case", CASES)
def test_prepared_ranks_scan_nothing_and_read_the_same_steps(url, case):
    options, budget = CASES[case]
    with record_scanned_blocks() as scanned_blocks:
        expected = read_epoch(url, options, budget)
    assert scanned_blocks
    open_dataset(url, **options).prepare(budget=budget)
    with record_scanned_blocks() as scanned_blocks:
        assert read_epoch(url, options, budget) == expected
        open_dataset(url, **options).prepare(budget=budget)
    assert not scanned_blocks


@pytest.mark.parametrize("uses_dask", [False, True])
def test_workers_store_the_same_files_as_one_process(url, tmp_path, request, uses_dask):
    def prepare_files(name, **arguments):
        open_dataset(url, filter=FILTER, counts_dir=tmp_path / name).prepare(budget=BUDGET, **arguments)
        store = Store(tmp_path / name)
        return {file_name: store.read(file_name) for file_name in store.list("counts")}

    arguments = {"scheduler": request.getfixturevalue("scheduler")} if uses_dask else {"workers": 2}
    with record_scanned_blocks() as scanned_blocks:
        parallel_files = prepare_files("parallel", **arguments)
    assert uses_dask or not scanned_blocks  # The test cluster's workers are threads of this process.
    assert parallel_files == prepare_files("serial", workers=1)


def test_a_workers_error_is_raised_with_its_type(url):
    (next((url / "chunks").iterdir())).write_bytes(b"")
    with pytest.raises(CorruptionError):
        open_dataset(url, filter=FILTER).prepare(workers=2)


def test_local_preparation_imports_neither_dask_nor_ingestion(url):
    script = f"""
import sys
from shardmill.loaders import Split, StreamingDataset
StreamingDataset({str(url)!r}, split=Split("id", 0, 0.5)).prepare()
assert not {{"dask", "distributed", "shardmill.tasks"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    # Another process derives the same key.
    with record_scanned_blocks() as scanned_blocks:
        assert len(open_dataset(url, split=Split("id", 0, 0.5)))
    assert not scanned_blocks


@pytest.mark.parametrize("collects_garbage", [False, True])
def test_an_append_scans_only_its_own_chunks(tmp_path, collects_garbage):
    url, options = tmp_path / "dataset", {"split": Split("id", 0, 0.5)}
    for index in range(3):
        if index:
            open_dataset(url, **options).prepare()
        write_parquet(tmp_path / "raw" / f"{index}.parquet", make_token_table(100 * index))
        ingest(str(tmp_path / "raw"), to=str(url))
    version = Version.open(url)
    assert len(version.root.segments) == 1  # The prepared segment was merged into a new one.
    if collects_garbage:
        backdate_files(url, days=1)
        assert collect_garbage(Store(url), "0").versions_expired == [1, 2]
    for count_rows in (len, StreamingDataset.prepare):
        with record_scanned_blocks() as scanned_blocks:
            count_rows(open_dataset(url, **options))
        assert sorted(scanned_blocks) == list(version.get_chunk_blocks(2))
    prepared_steps = read_epoch(url, options)
    shutil.rmtree(url / "counts")
    assert read_epoch(url, options) == prepared_steps


def test_an_append_forms_pools_again_only_from_the_last_region_on(url):
    open_dataset(url).prepare(budget=BUDGET)
    block_nbytes = Version.open(url).index.block_nbytes
    append_token_chunks(url, [4])
    with record_scanned_blocks() as scanned_blocks:
        open_dataset(url).prepare(budget=BUDGET)
    assert block_nbytes[min(scanned_blocks) :].sum() < pool_table._REGION_BYTES + block_nbytes.max()
    prepared_steps = read_epoch(url, {}, BUDGET)
    for path in url.glob("counts/*/*.part"):  # The last steps then read their pools' lengths.
        path.unlink()
    assert read_epoch(url, {}, BUDGET) == prepared_steps
    shutil.rmtree(url / "counts")
    assert read_epoch(url, {}, BUDGET) == prepared_steps


def test_a_prepared_rank_reads_one_file_for_rows_and_one_for_pools_with_no_entry_for_a_bin(url):
    open_dataset(url, filter=FILTER).prepare(budget=BUDGET)
    with mock.patch.object(Store, "read", autospec=True, side_effect=Store.read) as read_file:
        next(iter(StreamingDataLoader(open_dataset(url, filter=FILTER), budget=BUDGET)))
    names = [call.args[1] for call in read_file.mock_calls if call.args[1].startswith("counts/")]
    assert [name.rpartition(".")[2] for name in names] == ["result", "result"]
    pools = parse_arrays(read_count_file(Store(url), names[0]))
    assert len(pools["bin_counts"]) > 1
    assert not len(pools["bin_sizes"])


def test_a_prepared_job_makes_one_request_for_its_counts_on_s3(bucket, proxy):
    append_token_chunks(f"{bucket}/data", range(4))
    make_dataset = partial(open_dataset, f"{bucket}/data", filter=FILTER, storage_options=proxy.options)
    make_dataset().prepare()
    proxy.requests.clear()
    assert len(make_dataset()) == 192
    downloads = [path for method, path in proxy.requests if method == "GET"]
    assert len([path for path in downloads if "/counts/" in path]) == 1
    assert not [path for path in downloads if ".arrow" in path or ".statistics." in path]


def test_counts_are_never_taken_for_another_selection(url, caplog):
    first_filter, second_filter = (pc.field("id").isin([*range(50), n, *range(150, 200)]) for n in (99, 999))
    assert str(first_filter) == str(second_filter)
    open_dataset(url, filter=first_filter).prepare()
    [first_result] = url.glob("counts/*/*.result")
    assert len(open_dataset(url, filter=second_filter)) == 100
    assert len(open_dataset(url, filter=first_filter, subset=7)) == 7

    open_dataset(url, filter=second_filter).prepare()
    [second_result] = set(url.glob("counts/*/*.result")) - {first_result}
    shutil.copy(first_result, second_result)
    assert len(open_dataset(url, filter=second_filter)) == 100
    assert "does not match its checksum" in caplog.text


def test_counts_are_not_reused_once_an_append_widens_a_column(tmp_path):
    url = publish_tables(tmp_path, {"value": pa.array([1, 2, 3], pa.int64())})
    expression = pc.field("value") / 2 > 1
    open_dataset(url, filter=expression).prepare()
    assert len(open_dataset(url, filter=expression)) == 0  # Integer division.
    publish_tables(url, {"value": [0.5]})
    assert [row["value"] for row in open_dataset(url, filter=expression)] == [3]


def test_each_selection_has_its_own_counts(url):
    selections = [
        *({"filter": pc.field("score") / divisor > 1} for divisor in (2, 2.0)),
        *({"filter": pc.field(name) < 3} for name in ("id", "score")),
        *({"split": Split(name, 0, stop)} for name in ("id", "score") for stop in (0.5, 0.6)),
        *({"filter": FILTER, "subset": subset} for subset in (None, 1, 1.0)),
        {"filter": FILTER, "pack": Pack("tokens", 16)},
    ]
    expected = [len(open_dataset(url, **options)) for options in selections]
    for options in selections:
        open_dataset(url, **options).prepare()
    assert len(list(url.glob("counts/*/*.result"))) == len(selections)
    assert [len(open_dataset(url, **options)) for options in selections] == expected


@pytest.mark.parametrize(("case", "array_name"), [("pack", "tokens"), ("budget", "bin_counts")])
def test_counts_that_contradict_the_data_are_refused(url, case, array_name):
    options, budget = CASES[case]
    open_dataset(url, **options).prepare(budget=budget)
    store = Store(url)
    for name in store.list("counts"):
        arrays = dict(parse_arrays(read_count_file(store, name)))
        if name.endswith(".result") and array_name in arrays:
            arrays[array_name] = arrays[array_name] + 1
            write_count_file(store, name, serialize_arrays(arrays))
    with pytest.raises(CorruptionError, match="were counted"):
        list(StreamingDataLoader(open_dataset(url, **options), budget=budget))


@pytest.mark.parametrize("suffix", ["result", "part"])
def test_verify_reports_a_corrupt_file_and_prepare_replaces_it(url, caplog, suffix):
    open_dataset(url, filter=FILTER).prepare()
    [path] = url.glob(f"counts/*/*.{suffix}")
    intact_bytes = path.read_bytes()
    for repair in (False, True):
        path.write_bytes(intact_bytes[:100] + bytes([intact_bytes[100] ^ 1]) + intact_bytes[101:])
        caplog.clear()
        assert verify_dataset(str(url), InProcessCluster(), repair=repair).ok
        assert f"{path.name} does not match its checksum" in caplog.text
        assert path.exists() != repair
        assert len(open_dataset(url, filter=FILTER)) == 192
        open_dataset(url, filter=FILTER).prepare()
        assert path.read_bytes() == intact_bytes


def test_deleted_rows_are_not_counted_and_gc_deletes_their_counts(url):
    open_dataset(url, filter=FILTER).prepare()
    delete_rows(Store(url), "id", ["0", "1"], InProcessCluster())
    with record_scanned_blocks() as scanned_blocks:
        assert len(open_dataset(url, filter=FILTER)) == 190
    assert sorted(scanned_blocks) == list(Version.open(url).get_chunk_blocks(0))
    backdate_files(url, days=1)
    collect_garbage(Store(url), "0")
    assert not Store(url).list("counts")


def test_gc_keeps_exactly_the_counts_of_retained_versions(url, tmp_path):
    open_dataset(url, filter=FILTER).prepare(budget=BUDGET)
    append_token_chunks(url, [4])
    open_dataset(url, filter=FILTER, counts_dir=tmp_path / "expected").prepare(budget=BUDGET)
    open_dataset(url, filter=FILTER).prepare(budget=BUDGET)
    old_names = set(Store(url).list("counts"))
    backdate_files(url, days=1)
    collect_garbage(Store(url), "0")
    assert set(Store(tmp_path / "expected").list("counts")) <= set(Store(url).list("counts")) < old_names
    assert len(list(url.glob("counts/*/*.result"))) == 2
    with record_scanned_blocks() as scanned_blocks:
        read_epoch(url, {"filter": FILTER}, BUDGET)
    assert not scanned_blocks


def test_an_unwritable_dataset_is_refused_before_the_scan_and_works_with_counts_dir(url, tmp_path):
    (url / "counts").touch()  # Unlike a permission, it also stops the superuser.
    with record_scanned_blocks() as scanned_blocks, pytest.raises(UsageError, match="counts_dir="):
        open_dataset(url, filter=FILTER).prepare()
    open_dataset(url, filter=FILTER, counts_dir=tmp_path / "counts").prepare(workers=1)
    assert len(open_dataset(url, filter=FILTER, counts_dir=tmp_path / "counts")) == 192
    assert not scanned_blocks


def test_parquet_files_need_counts_dir_and_are_counted_again_if_they_change(tmp_path):
    path = write_parquet(tmp_path / "raw" / "a.parquet", make_token_table(0), row_group_size=10)
    with pytest.raises(UsageError, match="counts_dir="):
        open_dataset(path, filter=FILTER).prepare()
    make_dataset = partial(open_dataset, path, filter=FILTER, counts_dir=tmp_path / "counts")
    make_dataset().prepare()
    with mock.patch.object(ParquetSource, "scan_blocks", side_effect=AssertionError("scanned")):
        assert len(make_dataset()) == 48
    write_parquet(path, make_token_table(0)[:30], row_group_size=10)
    assert len(make_dataset()) == 24


def test_a_mixture_prepares_each_dataset(url):
    def create_mixture():
        return Mixture([open_dataset(url, filter=FILTER), open_dataset(url, filter=~FILTER)])

    create_mixture().prepare()
    with record_scanned_blocks() as scanned_blocks:
        assert len(create_mixture()) == 240
    assert not scanned_blocks


def test_invalid_lengths_are_refused_by_prepare_and_by_later_jobs(url):
    with pytest.raises(UsageError, match="over the budget of 5"):
        open_dataset(url).prepare(budget=Budget("tokens", 5))
    with pytest.raises(UsageError, match="over the budget of 5"):
        len(StreamingDataLoader(open_dataset(url), budget=Budget("tokens", 5)))


def test_a_long_scan_logs_its_progress(url, monkeypatch, caplog):
    monkeypatch.setattr(count_runner, "_PROGRESS_INTERVAL_SECONDS", 0)
    len(open_dataset(url, split=Split("id", 0, 0.5)))
    assert re.search(r"Counting the selected rows of .*prepare\(\).*: 1 of 1 tasks", caplog.text)
