"""Fine-tune a chat model on packed, unsplit conversations, with the Hugging Face Trainer or with TRL.

    python examples/fine_tune.py
    torchrun --nproc-per-node 2 examples/fine_tune.py TRAIN VALIDATION --trl

TRAIN and VALIDATION are datasets that were ingested with fine_tune.yaml. The default is two small samples.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import samples
import torch
from streaming_trainer import Streaming
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from shardmill.loaders import Pack, Pad, StreamingDataLoader, StreamingDataset

SHARDMILL = Path(sys.executable).with_name("shardmill")
INGEST_CONFIG = Path(__file__).with_suffix(".yaml")
COLUMNS = ["input_ids", "labels"]


def make_packed_inputs(batch):
    """Disable the cache. Without that or an attention mask, transformers separates chats by position id."""
    return batch | {"use_cache": False}


def make_padded_inputs(batch):
    """Select the model's inputs from a padded batch."""
    return {
        "input_ids": batch["input_ids"],
        "labels": batch["labels"],
        "attention_mask": batch["input_ids_mask"],
    }


def compute_token_accuracy(evaluation):
    """Return the number of chats, and the next-token accuracy on the assistant's turns."""
    predictions = evaluation.predictions[:, :-1]
    labels = evaluation.label_ids[:, 1:]
    is_correct = (predictions == labels)[labels != -100]
    return {"chats": len(labels), "accuracy": is_correct.mean()}


def create_transformers_trainer(model, training_arguments, **options):
    """Return a Hugging Face `Trainer` that reads from the loaders in `options`."""

    class StreamingTrainer(Streaming, Trainer):
        pass

    return StreamingTrainer(model, TrainingArguments(**training_arguments), **options)


def create_trl_trainer(model, training_arguments, **options):
    """Return a TRL `SFTTrainer` that reads from the loaders in `options`."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    class StreamingTrainer(Streaming, SFTTrainer):
        pass

    config = SFTConfig(
        **training_arguments, dataset_kwargs={"skip_prepare_dataset": True}, loss_type="nll", bf16=False
    )
    placeholder = Dataset.from_dict({"input_ids": [[0]]})  # TRL requires a dataset, but never reads it.
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    return StreamingTrainer(model, config, train_dataset=placeholder, processing_class=tokenizer, **options)


def ingest_samples(directory):
    """Write and ingest sample chats, and return the paths of the training and validation datasets."""
    dataset_paths = []
    for name, chat_count in [("train", 400), ("validation", 47)]:
        source = samples.write_chats(directory / "raw" / name, chat_count)
        command = [SHARDMILL, "ingest", source, "--to", directory / name, "--config", INGEST_CONFIG]
        subprocess.run(command, check=True)
        dataset_paths.append(directory / name)
    return dataset_paths


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("datasets", nargs="*", metavar="DATASET")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--trl", action="store_true")
parser.add_argument("--seq-len", type=int, default=256)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--output", type=Path, default=Path("runs/fine_tune"))
parser.add_argument("--resume", metavar="CHECKPOINT")

if __name__ == "__main__":
    args = parser.parse_args()
    train_path, validation_path = args.datasets or ingest_samples(args.output)
    packed = StreamingDataset(train_path, pack=Pack(COLUMNS, args.seq_len, split=False), shuffle=True)
    padded = StreamingDataset(validation_path, columns=COLUMNS, pad=[Pad(column) for column in COLUMNS])
    training_arguments = {
        "output_dir": args.output,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 16,
        "max_steps": args.steps,
        "save_steps": 5,
        "learning_rate": args.learning_rate,
        "ddp_find_unused_parameters": False,
        "use_cpu": not torch.accelerator.is_available(),
    }
    create_trainer = create_trl_trainer if args.trl else create_transformers_trainer
    trainer = create_trainer(
        AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        training_arguments,
        loader=StreamingDataLoader(packed, 2, batch_transform=make_packed_inputs),
        eval_loader=StreamingDataLoader(padded, 16, pad_last=True, batch_transform=make_padded_inputs),
        compute_metrics=compute_token_accuracy,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    )
    trainer.train(args.resume)
    metrics = trainer.evaluate()
    trainer.save_metrics("eval", metrics)
    trainer.log_metrics("eval", metrics)
    trainer.end()
