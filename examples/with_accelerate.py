"""Accelerate, on a dataset with the columns `embedding` (32 floats) and `label` (0 to 9).

torchrun --nproc-per-node 2 examples/with_accelerate.py DATASET OUTPUT [CHECKPOINT]
"""

import sys

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import send_to_device
from torch import nn

from shardmill.loaders import StreamingDataLoader, StreamingDataset


def train(dataset_path, output_directory, checkpoint=None):
    """Train from the start or from `checkpoint`, and return the model."""
    accelerator = Accelerator(cpu=not torch.accelerator.is_available(), gradient_accumulation_steps=2)
    torch.manual_seed(0)
    model = nn.Linear(32, 10)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    model, optimizer = accelerator.prepare(model, optimizer)

    # The loader shards and resumes by itself: it needs neither prepare() nor skip_first_batches().
    loader = StreamingDataLoader(StreamingDataset(dataset_path, shuffle=True), batch_size=16)
    accelerator.register_for_checkpointing(loader)
    if checkpoint:
        accelerator.load_state(checkpoint)

    while loader.epoch < 3:
        for batch in loader:
            batch = send_to_device(batch, accelerator.device)
            with accelerator.accumulate(model):
                loss = nn.functional.cross_entropy(model(batch["embedding"]), batch["label"])
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            # A checkpoint holds no gradients, so save only when none have accumulated.
            if accelerator.sync_gradients and accelerator.step % 10 == 0:
                accelerator.save_state(f"{output_directory}/batch-{accelerator.step}")
    return model


if __name__ == "__main__":
    train(*sys.argv[1:])
    PartialState().destroy_process_group()
