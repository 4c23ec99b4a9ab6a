"""Plain data-parallel training, on a dataset with the columns `embedding` (32 floats) and `label` (0 to 9).

    torchrun --nproc-per-node 3 examples/with_torchrun.py DATASET OUTPUT

Kill it at any time, and start it again on any number of processes. It resumes from the last checkpoint.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from shardmill.loaders import StreamingDataLoader, StreamingDataset


def train(dataset_path, output_directory):
    """Train for two epochs, resuming from any checkpoint in `output_directory`, and return the model."""
    loader = StreamingDataLoader(StreamingDataset(dataset_path, shuffle=True), batch_size=16)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(32, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    Path(output_directory).mkdir(parents=True, exist_ok=True)
    checkpoint_path = Path(output_directory, "checkpoint.pt")
    components = {"model": model, "optimizer": optimizer, "loader": loader}
    step = 0
    if checkpoint_path.exists():
        step, states = torch.load(checkpoint_path)
        for name, component in components.items():
            component.load_state_dict(states[name])

    while loader.epoch < 2:
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["embedding"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % 5 == 0 and dist.get_rank() == 0:  # The loader's state is the same on every rank.
                print(f"step {step}: loss {loss.item():.6f}")
                states = {name: component.state_dict() for name, component in components.items()}
                temporary_path = checkpoint_path.with_suffix(".new")
                torch.save((step, states), temporary_path)
                temporary_path.replace(checkpoint_path)
    return model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(*sys.argv[1:])
    dist.destroy_process_group()
