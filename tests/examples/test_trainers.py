"""Lightning, Accelerate and the Hugging Face Trainer on two processes, checked through the model's inputs."""

import json
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import pytest

from tests.examples import model_inputs, torchrun


class Example(NamedTuple):
    publish_rows: Callable
    ids: range
    batches_per_epoch: int
    epoch_count: int
    batches_before_checkpoint: dict[str, int]


EXAMPLES = {
    "lightning": Example(
        model_inputs.publish_vectors,
        ids=range(299),
        batches_per_epoch=10,
        epoch_count=3,
        batches_before_checkpoint={f"step={step}.ckpt": step for step in range(5, 31, 5)}
        | {f"epoch={epoch}.ckpt": 10 * epoch + 10 for epoch in range(3)},
    ),
    "accelerate": Example(
        model_inputs.publish_vectors,
        ids=range(451),
        batches_per_epoch=15,
        epoch_count=3,
        batches_before_checkpoint={f"batch-{count}": count for count in (10, 20, 30, 40)},
    ),
    # An epoch is four updates: three of two batches, and one of the remaining batch.
    "trainer": Example(
        model_inputs.publish_tokens,
        ids=range(16 * 51),
        batches_per_epoch=7,
        epoch_count=2,
        batches_before_checkpoint={
            "checkpoint-2": 4,
            "checkpoint-4": 7,
            "checkpoint-6": 11,
            "checkpoint-8": 14,
        },
    ),
}


@pytest.fixture(scope="module", params=EXAMPLES)
def example_name(request):
    return request.param


@pytest.fixture(scope="module")
def rank_results(example_name, tmp_path_factory):
    """Each rank's results: of an uninterrupted run, and of a run from each checkpoint after an append."""
    example = EXAMPLES[example_name]
    directory = tmp_path_factory.mktemp(example_name)
    example.publish_rows(directory / "dataset", example.ids)
    arguments = (f"examples/with_{example_name}.py", directory, example.publish_rows.__name__)
    torchrun.run_job(2, "tests.examples.resuming_job", *arguments, log=directory / "log")
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]


def test_each_epoch_trains_on_every_row_once_in_a_new_order(example_name, rank_results):
    example = EXAMPLES[example_name]
    steps = example.batches_per_epoch
    first, second = (rank["uninterrupted"]["batches"] for rank in rank_results)
    assert len(first) == len(second) == steps * example.epoch_count
    orders = {
        tuple(chain(*first[start : start + steps], *second[start : start + steps]))
        for start in range(0, len(first), steps)
    }
    assert [sorted(order) for order in orders] == [list(example.ids)] * example.epoch_count
    assert rank_results[0]["uninterrupted"]["weights"] == rank_results[1]["uninterrupted"]["weights"]


def test_resumed_run_reads_the_remaining_batches_and_ends_with_the_same_weights(example_name, rank_results):
    checkpoints = EXAMPLES[example_name].batches_before_checkpoint
    for runs in rank_results:
        assert set(runs) == {"uninterrupted", *checkpoints}
        for checkpoint, batch_count in checkpoints.items():
            assert runs[checkpoint]["batches"] == runs["uninterrupted"]["batches"][batch_count:], checkpoint
            assert runs[checkpoint]["weights"] == runs["uninterrupted"]["weights"], checkpoint
