"""Real torchrun jobs on gloo: one that is killed and resumed, and one whose ranks could disagree."""

import json
import os
import signal
from itertools import chain

import pytest

from tests.examples import torchrun
from tests.examples.model_inputs import publish_vectors
from tests.support.datasets import publish_tables
from tests.support.servers import wait_until


def read_batch_logs(directory):
    """Return each rank's batches."""
    return [
        list(map(json.loads, path.read_text().splitlines())) for path in sorted(directory.glob("*.jsonl"))
    ]


def collect_sorted_ids(ranks, steps=slice(None)):
    return sorted(chain.from_iterable(batch for batches in ranks for batch in batches[steps]))


def test_job_killed_on_three_ranks_and_resumed_on_two_reads_every_row_once(bucket, tmp_path):
    dataset = publish_vectors(f"{bucket}/dataset", range(1001))
    job = ("tests.examples.killed_job", dataset, tmp_path / "output")
    killed_logs = tmp_path / "killed"
    resumed_logs = tmp_path / "resumed"
    killed_logs.mkdir()
    resumed_logs.mkdir()

    with torchrun.start_job(3, *job, killed_logs, 13, log=killed_logs / "log") as launcher:
        wait_until(
            lambda: launcher.poll() or len(list(killed_logs.glob("*.waiting"))) == 3,
            "step 13",
        )
        assert launcher.poll() is None, (killed_logs / "log").read_text()
        for marker in killed_logs.glob("*.waiting"):
            os.kill(int(marker.stem), signal.SIGKILL)
        assert launcher.wait() != 0
    assert "Signal 9 (SIGKILL) received" in (killed_logs / "log").read_text()
    publish_vectors(dataset, range(5000, 5100))
    torchrun.run_job(2, *job, resumed_logs, 0, log=resumed_logs / "log")

    # The last checkpoint is from step 10. That leaves 521 rows, or 17 steps, and the next epoch has 32.
    killed = read_batch_logs(killed_logs)
    resumed = read_batch_logs(resumed_logs)
    assert [len(batches) for batches in killed + resumed] == [13, 13, 13, 49, 49]
    first_epoch_ids = collect_sorted_ids(killed, slice(10)) + collect_sorted_ids(resumed, slice(17))
    assert sorted(first_epoch_ids) == list(range(1001))
    assert collect_sorted_ids(resumed, slice(17, None)) == list(range(1001))


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    publish_tables(directory / "static", {"id": range(100)})
    torchrun.run_job(2, "tests.examples.ranks_job", directory, log=directory / "log")
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", ["in the group", "before the group", "forked workers", "after indexing"])
def test_ranks_read_one_version_despite_a_concurrent_commit(rank_results, case):
    ranks = [results[case] for results in rank_results]
    assert len(ranks[0]) == len(ranks[1])
    assert collect_sorted_ids(ranks) in (list(range(100)), list(range(200)))


def test_ranks_without_a_group_must_pass_a_version(rank_results):
    assert "pass version=1" in rank_results[0]["no group"]
    assert "pass version=2" in rank_results[1]["no group"]


def test_one_rank_may_use_a_dataset_alone(rank_results):
    assert collect_sorted_ids([rank_results[0]["alone"]]) == list(range(100))
    assert rank_results[0]["indexed row"] == {"id": 7}


@pytest.mark.parametrize("loader_type", ["streaming", "torch", "workers"])
def test_ranks_agree_on_the_epoch_after_one_iterated_alone(rank_results, loader_type):
    ranks = [results[f"after a pass alone, {loader_type}"] for results in rank_results]
    assert collect_sorted_ids(ranks) == list(range(100))


def test_restarted_job_agrees_on_a_new_version(tmp_path):
    publish_tables(tmp_path / "dataset", {"id": range(10)})
    torchrun.run_job(2, "tests.examples.restarted_job", tmp_path, log=tmp_path / "log", restarts=1)
    assert [os.readlink(tmp_path / f"{attempt}-{rank}") for attempt in "01" for rank in "01"] == list("1122")


@pytest.mark.parametrize(
    "case", ["different seeds", "seeds in branches", "seeds in workers", "different seeds, no group"]
)
def test_ranks_with_different_seeds_raise(rank_results, case):
    [message] = [results[case] for results in rank_results if isinstance(results[case], str)]
    assert "on another rank" in message


def test_ranks_without_a_group_compare_their_seed_through_torchrun(rank_results):
    assert collect_sorted_ids(results["one seed, no group"] for results in rank_results) == list(range(100))


def test_dataset_created_in_each_epoch_opens_the_newest_version(rank_results):
    assert [results["versions in a loop"] for results in rank_results] == [[1, 2], [1, 2]]


def test_accelerate_must_not_shard_the_rows_again(rank_results):
    for results in rank_results:
        assert "Accelerate" in results["prepared with 0 workers"]
        assert "Accelerate" in results["prepared with 1 workers"]
    ranks = [results["streaming loader prepared"] for results in rank_results]
    assert collect_sorted_ids(ranks) == list(range(100))
