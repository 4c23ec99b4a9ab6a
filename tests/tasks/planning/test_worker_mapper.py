"""Planning media files on workers gives the plan of a single process."""

import os
import pickle
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from shardmill.discover import packed_list, task_mapper
from shardmill.errors import ShardmillError, StorageError
from shardmill.tasks.executors.auto_executor import AutoExecutor
from shardmill.tasks.executors.executor import ClusterError
from shardmill.tasks.planning import file_sets, worker_mapper
from shardmill.tasks.planning.sample_index import RecordedSamples, SampleSelection
from tests.support.effort import get_repeat_count
from tests.support.in_process import InProcessCluster, ingest
from tests.support.media import make_solid_jpeg
from tests.support.media_trees import PERMISSIVE_SETTINGS, RandomMediaTree, describe_plan
from tests.support.permissions import deny_listing
from tests.support.shards import write_bytes

pytestmark = pytest.mark.integration


class PicklingCluster(InProcessCluster):
    """Copies the arguments and the results, as a transfer to a worker does."""

    def map_unordered(self, function, items, *shared, **options):
        def copy(value):
            return pickle.loads(pickle.dumps(value))

        for item, result in super().map_unordered(function, copy(list(items)), *copy(shared), **options):
            yield item, copy(result)


@contextmanager
def distribute_planning(files_per_task=3):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker_mapper, "MIN_DISTRIBUTED_FILE_COUNT", 0)
        patch.setattr(task_mapper, "FILES_PER_TASK", files_per_task)
        patch.setattr(packed_list, "MAX_PACKED_ITEM_COUNT", 4)
        patch.setattr(packed_list, "MIN_COMPRESSED_ITEM_COUNT", 2)
        yield


@contextmanager
def compare_every_sample():
    def select_all(self, listed, force):
        return SampleSelection(set(), listed[:0], np.zeros(len(listed), bool), np.ones(len(listed), bool))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RecordedSamples, "select_samples", select_all)
        yield


@pytest.fixture
def dataset(tmp_path):
    return str(tmp_path / "data")


@pytest.fixture
def source(tmp_path):
    for index in range(24):
        write_bytes(tmp_path / f"raw/class{index // 4}/{index}.jpg", make_solid_jpeg(index))
    return str(tmp_path / "raw")


@pytest.mark.parametrize("seed", range(get_repeat_count(6, 200)))
def test_distributed_plan_equals_comparing_every_sample_in_one_process(tmp_path, dataset, monkeypatch, seed):
    monkeypatch.setattr(file_sets, "MAX_SET_SAMPLES", 5)
    tree = RandomMediaTree(tmp_path, seed)
    cluster = PicklingCluster()
    for _ in range(8):
        sources, settings = tree.change_files()
        with compare_every_sample():
            expected_plan = describe_plan(sources, dataset, InProcessCluster(), **settings)
        with distribute_planning(files_per_task=1 + seed % 7):
            assert describe_plan(sources, dataset, cluster, **settings) == expected_plan
        with suppress(ShardmillError):
            ingest(*sources, to=dataset, **settings)
    assert cluster.get_items("plan_files")


@pytest.mark.parametrize("executor_type", ["processes", "dask"])
def test_real_workers_give_the_same_plan(tmp_path, dataset, monkeypatch, request, executor_type):
    monkeypatch.setattr(file_sets, "MAX_SET_SAMPLES", 5)
    monkeypatch.setattr(worker_mapper, "_WORK_BYTES_PER_FILE", 2**30)
    tree = RandomMediaTree(tmp_path, seed=0)
    sources = [str(tree.root)]
    ingest(*sources, to=dataset, exclude="ant*", **PERMISSIVE_SETTINGS)
    settings = {"exclude": "c.*", "settle": "1h"} | PERMISSIVE_SETTINGS
    expected_plan = describe_plan(sources, dataset, InProcessCluster(), **settings)
    scheduler = request.getfixturevalue("scheduler") if executor_type == "dask" else None
    with distribute_planning(), AutoExecutor(2, scheduler) as executor:
        assert describe_plan(sources, dataset, executor, **settings) == expected_plan
    assert expected_plan["sets"]


def test_s3_source_gives_the_same_plan(tmp_path, dataset, bucket, s3):
    tree = RandomMediaTree(tmp_path, seed=1)
    s3.put(str(tree.root), f"{bucket}/raw", recursive=True)
    ingest(f"{bucket}/raw", to=dataset, exclude="ant*", **PERMISSIVE_SETTINGS)
    expected_plan = describe_plan([f"{bucket}/raw"], dataset, InProcessCluster(), **PERMISSIVE_SETTINGS)
    cluster = PicklingCluster()
    with distribute_planning():
        assert describe_plan([f"{bucket}/raw"], dataset, cluster, **PERMISSIVE_SETTINGS) == expected_plan
    assert expected_plan["sets"]
    assert cluster.get_items("plan_files")
    assert bucket not in repr(cluster.get_items("plan_files"))


def test_small_source_is_planned_without_an_executor(source, dataset):
    assert len(describe_plan([source], dataset, executor=None)["actions"]["add"]) == 24


def test_unchanged_and_unrelated_samples_are_not_compared(source, dataset, monkeypatch):
    monkeypatch.setattr(file_sets, "MAX_SET_SAMPLES", 4)
    ingest(source, to=dataset)
    write_bytes(f"{source}/class0/new.jpg", make_solid_jpeg(size=(200, 200)))
    write_bytes(f"{source}/class1/4.jpg", make_solid_jpeg(size=(300, 300)))
    os.truncate(f"{source}/class1/4.jpg", 5000)
    compared_urls = []
    make_plan = file_sets.make_plan

    def record_and_plan(discovery, *arguments, **options):
        compared_urls.extend(discovery.shards)
        return make_plan(discovery, *arguments, **options)

    monkeypatch.setattr(file_sets, "make_plan", record_and_plan)
    actions = describe_plan([source], dataset, InProcessCluster())["actions"]
    assert (actions["add"], actions["replace"]) == ([f"{source}/class0/new.jpg"], [f"{source}/class1/4.jpg"])
    assert compared_urls == [f"{source}/class1/{index}.jpg" for index in range(4, 8)]


def test_first_error_is_raised_whichever_task_ends_first(source, dataset):
    for name in ("class2/x_locked", "class4/y_locked"):
        os.mkdir(f"{source}/{name}")
    with deny_listing("locked"):
        expected_plan = describe_plan([source], dataset, InProcessCluster())
        with distribute_planning():
            assert describe_plan([source], dataset, PicklingCluster()) == expected_plan
    assert issubclass(expected_plan["error"][0], StorageError)


def test_workers_must_see_the_source(source, dataset):
    class ClusterWithoutSource(InProcessCluster):
        def validate_paths_visible(self, paths):
            raise ClusterError(f"cannot access {paths}")

    cluster = ClusterWithoutSource()
    with distribute_planning():
        assert describe_plan([source], dataset, cluster) == {
            "error": (ClusterError, f"cannot access {[source]}")
        }
    assert not cluster.get_items("plan_files")


def test_directories_that_are_empty_only_on_workers_are_not_pruned(source, dataset):
    class ClusterWithoutMounts(InProcessCluster):
        def map_unordered(self, *arguments, **options):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(os, "listdir", lambda path: [])
                return list(super().map_unordered(*arguments, **options))

    ingest(source, to=dataset)
    cluster = ClusterWithoutMounts()
    with distribute_planning():
        assert describe_plan([source], dataset, cluster, prune=True)["actions"]["prune"] == []
    assert cluster.get_items("plan_files")
