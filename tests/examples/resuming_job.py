"""One rank: train with an example from start to end, append rows, then resume from each checkpoint."""

import hashlib
import json
import os
import runpy
import sys
from pathlib import Path

import torch.distributed as dist

from tests.examples import model_inputs


def record_training(train, *arguments):
    """Train, and return the ids in each batch and a hash of the final weights."""
    batches = []
    with model_inputs.watch_model_inputs(batches.append):
        model = train(*map(str, arguments))
    weights = b"".join(weight.detach().numpy().tobytes() for weight in model.parameters())
    dist.barrier()
    return {"batches": batches, "weights": hashlib.sha256(weights).hexdigest()}


if __name__ == "__main__":
    example = sys.argv[1]
    directory = Path(sys.argv[2])
    publish_rows = getattr(model_inputs, sys.argv[3])
    sys.path.insert(0, str(Path(example).parent))
    train = runpy.run_path(example)["train"]
    dataset = directory / "dataset"
    runs = {"uninterrupted": record_training(train, dataset, directory / "uninterrupted")}
    if dist.get_rank() == 0:
        publish_rows(dataset, range(5000, 5200))
    dist.barrier()
    for checkpoint in sorted((directory / "uninterrupted").iterdir()):
        runs[checkpoint.name] = record_training(
            train, dataset, directory / f"from-{checkpoint.name}", checkpoint
        )
    (directory / f"{os.environ['RANK']}.json").write_text(json.dumps(runs))
    dist.destroy_process_group()
