"""The Hugging Face Trainer, on a dataset with a column of GPT-2 `tokens`, as language_model.py writes.

torchrun --nproc-per-node 2 examples/with_trainer.py DATASET OUTPUT [CHECKPOINT]
"""

import sys

import torch
from streaming_trainer import Streaming
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from shardmill.loaders import Pack, StreamingDataLoader, StreamingDataset


class StreamingTrainer(Streaming, Trainer):
    """A Trainer that reads from a StreamingDataLoader."""


def make_model_inputs(batch):
    """Convert a packed batch to the model's keyword arguments."""
    tokens = batch["tokens"]
    position_ids = batch["position_ids"]
    labels = tokens.masked_fill(position_ids == 0, -100)  # A document's first token cannot be predicted.
    return {"input_ids": tokens, "labels": labels, "position_ids": position_ids, "use_cache": False}


def train(dataset_path, output_directory, checkpoint=None):
    """Train from the start or from `checkpoint`, and return the model."""
    args = TrainingArguments(
        output_directory,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        save_steps=2,
        save_total_limit=5,
        ddp_find_unused_parameters=False,
        use_cpu=not torch.accelerator.is_available(),
    )
    dataset = StreamingDataset(dataset_path, pack=Pack("tokens", 16), shuffle=True)
    loader = StreamingDataLoader(dataset, args.train_batch_size, batch_transform=make_model_inputs)
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_positions=16, n_embd=8, n_layer=1, n_head=1))
    StreamingTrainer(model, args, loader=loader).train(checkpoint)
    return model


if __name__ == "__main__":
    train(*sys.argv[1:])
