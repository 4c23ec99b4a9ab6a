"""The programs that go from raw shards to a checkpoint, run on their own samples."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from shardmill import ShardmillError

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """A function that runs an example in this process, and returns the lines that it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run_program(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)  # More would busy-wait and starve the other tests' processes.
    yield run_program
    torch.set_num_threads(thread_count)


def parse_metric(lines, metric):
    return [float(value) for value in re.findall(rf"{metric} (\S+)", "\n".join(lines))]


def filter_step_lines(lines):
    return [line for line in lines if line.startswith("step")]


def test_language_model_learns_resumes_exactly_and_changes_its_mixture(run_example, tmp_path):
    uninterrupted = run_example("language_model", "--steps", 20)
    (tmp_path / "runs/language_model/checkpoint.pt").unlink()
    interrupted = run_example("language_model", "--steps", 13)
    resumed = run_example("language_model", "--steps", 20)
    assert interrupted + resumed == uninterrupted
    early_loss, late_loss = parse_metric(uninterrupted, "loss")
    assert late_loss < min(early_loss, 6)  # Chance is 10.8.

    with pytest.raises(ShardmillError, match="strict=False"):
        run_example("language_model", "--weights", 0, 1)
    lines = run_example(
        "language_model", "--steps", 30, "--weights", 0, 1, "--change-mixture", "--skip", 2, "--trace", 0
    )
    assert filter_step_lines(lines)[0].endswith("corpora [1, 1, 1, 1]")
    assert all("code/0.jsonl" in line for line in lines[:-1])
    assert len(lines) > 4


def test_clip_learns_and_resumes_exactly(run_example, tmp_path):
    uninterrupted = run_example("clip", "--epochs", 2)
    (tmp_path / "runs/clip/checkpoint.pt").unlink()
    interrupted = run_example("clip", "--epochs", 1)
    resumed = run_example("clip", "runs/clip/raw", "--epochs", 2)
    assert filter_step_lines(interrupted + resumed) == filter_step_lines(uninterrupted)
    assert resumed[-1] == uninterrupted[-1]
    # Chance is about 3. Eight colours in a batch of 24 allow about 1.2, and only if the filter is applied.
    assert parse_metric(uninterrupted, "validation loss")[-1] < 1.6


def test_resnet_learns_and_resumes_with_the_same_crops(run_example, tmp_path):
    uninterrupted = run_example("resnet", "--epochs", 3)
    (tmp_path / "runs/resnet/checkpoint.pt").unlink()
    interrupted = run_example("resnet", "--epochs", 1)
    resumed = run_example("resnet", "--epochs", 3)
    assert filter_step_lines(interrupted + resumed) == filter_step_lines(uninterrupted)
    assert parse_metric(uninterrupted, "accuracy")[-1] > 0.8


def test_whisper_learns_and_resumes_exactly(run_example, tmp_path):
    uninterrupted = run_example("whisper", "--steps", 4)
    (tmp_path / "runs/whisper/checkpoint.pt").unlink()
    assert run_example("whisper", "--steps", 2) + run_example("whisper", "--steps", 4) == uninterrupted
    assert parse_metric(uninterrupted, "loss")[-1] < 0.85 * parse_metric(uninterrupted, "loss")[0]


def test_probe_learns_from_parquet_in_place_and_resumes_exactly(run_example, tmp_path):
    uninterrupted = run_example("embeddings", "--epochs", 2, "--output", "uninterrupted")
    interrupted = run_example("embeddings", "--epochs", 1)
    resumed = run_example("embeddings", "--epochs", 2)
    assert filter_step_lines(interrupted + resumed) == filter_step_lines(uninterrupted)
    assert parse_metric(resumed, "accuracy")[-1] == parse_metric(uninterrupted, "accuracy")[-1] > 0.8
    assert {path.suffix for path in (tmp_path / "runs").rglob("*") if path.is_file()} == {".parquet", ".pt"}
