"""The fine-tuning example, on a tiny model with SmolLM2's tokenizer."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from shardmill.loaders import Pack, StreamingDataLoader, StreamingDataset
from tests.examples import torchrun

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
pytestmark = pytest.mark.xdist_group("fine_tune")


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        return runpy.run_path(str(EXAMPLES / "fine_tune.py"))


@pytest.fixture(scope="module")
def directory(example, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fine_tune")
    assert [path.name for path in example["ingest_samples"](directory)] == ["train", "validation"]
    tokenizer = AutoTokenizer.from_pretrained(example["parser"].get_default("model"))
    torch.manual_seed(0)
    model_size = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **model_size)).save_pretrained(
        directory / "model"
    )
    tokenizer.save_pretrained(directory / "model")
    return directory


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_packed_chat_has_the_same_logits_as_alone(example, directory, attention):
    model = AutoModelForCausalLM.from_pretrained(directory / "model", attn_implementation=attention)
    dataset = StreamingDataset(directory / "train", pack=Pack(example["COLUMNS"], 256, split=False))
    batch = next(iter(StreamingDataLoader(dataset, 2, batch_transform=example["make_packed_inputs"])))
    tokens = batch["input_ids"].flatten()
    logits = model(**batch).logits.flatten(0, 1)
    starts = (batch["position_ids"].flatten() == 0).nonzero()[1:, 0].tolist()
    assert len(starts) > 3
    for chat, packed_logits in zip(tokens.tensor_split(starts), logits.tensor_split(starts), strict=True):
        torch.testing.assert_close(packed_logits, model(chat[None]).logits[0])


@pytest.mark.parametrize("flags", [[], ["--trl"]], ids=["trainer", "trl"])
def test_model_learns_on_two_ranks_and_evaluates_each_chat_once(directory, tmp_path, flags, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES))
    arguments = [
        "--model",
        directory / "model",
        "--output",
        tmp_path,
        "--learning-rate",
        0.1,
        "--seq-len",
        128,
    ]
    torchrun.run_job(
        2,
        "fine_tune",
        directory / "train",
        directory / "validation",
        *arguments,
        *flags,
        log=tmp_path / "log",
    )
    metrics = json.loads((tmp_path / "eval_results.json").read_text())
    assert metrics["eval_chats"] == 47
    assert metrics["eval_loss"] < 7  # Chance is 10.8.

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-10")
    is_correct = []
    for row in StreamingDataset(directory / "validation"):
        predictions = model(torch.tensor([row["input_ids"]])).logits[0, :-1].argmax(-1)
        labels = torch.tensor(row["labels"][1:])
        is_correct += (predictions == labels)[labels != -100].tolist()
    assert metrics["eval_accuracy"] == pytest.approx(sum(is_correct) / len(is_correct))
