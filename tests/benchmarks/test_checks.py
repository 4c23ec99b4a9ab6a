import numpy as np
import pytest

from benchmarks.checks import WrongResultError, check_batch_types, check_ids, measure_shuffle_quality
from benchmarks.job import Job

JOB = Job("epoch", "text", 0.02, "")
IDS = np.arange(JOB.workload.count_rows(JOB.scale))
SHUFFLED = np.random.default_rng(1).permutation(IDS)


@pytest.mark.parametrize(
    "ids",
    [IDS[1:], np.append(IDS, 5), np.append(IDS[:-1], 0), np.concatenate([[0, 0, 3, 3], IDS[4:]])],
    ids=["lost", "repeated", "replaced", "replaced with the same sum"],
)
def test_the_check_accepts_any_order_but_no_other_rows(ids):
    check_ids(JOB, SHUFFLED)
    with pytest.raises(WrongResultError, match="once"):
        check_ids(JOB, ids)


def test_a_list_instead_of_a_tensor_is_rejected():
    with pytest.raises(WrongResultError, match=r"id arrives as list\[int\]"):
        check_batch_types(JOB, {"id": [1], "label": [0], "score": [0.5], "text": ["a"]})


def test_shuffle_quality_distinguishes_sorted_from_shuffled():
    assert measure_shuffle_quality(JOB, np.array_split(IDS, 64)) < 0.1
    assert measure_shuffle_quality(JOB, np.array_split(SHUFFLED, 64)) == pytest.approx(1, abs=0.02)
