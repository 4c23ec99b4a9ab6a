"""Train a linear probe on embeddings in Parquet files, which are read in place, without ingestion.

    python examples/embeddings.py
    python examples/embeddings.py s3://data/vectors --classes 1000

Stop it at any time. The same command resumes from the last checkpoint.
"""

import argparse
from pathlib import Path

import samples
import torch
from checkpoints import load_checkpoint, save_checkpoint
from torch import nn

from shardmill.loaders import DecodeArray, Split, StreamingDataLoader, StreamingDataset

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("directory", nargs="?", help="Parquet files with the columns id, embedding and label")
parser.add_argument("--classes", type=int, default=10)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--output", type=Path, default=Path("runs/embeddings"))
args = parser.parse_args()

source = args.directory or samples.write_embeddings(args.output / "raw")
embedding_size = len(StreamingDataset(source, columns=["embedding"])[0]["embedding"])
# Parquet often stores vectors as variable-length lists. With the shape stated, a batch is still one tensor.
options = {"columns": ["embedding", "label"], "decode": {"embedding": DecodeArray(shape=(embedding_size,))}}
train_split, validation_split = Split.by("id", 0.9, 0.1)
train_dataset = StreamingDataset(source, split=train_split, shuffle=True, **options)
validation_dataset = StreamingDataset(source, split=validation_split, **options)
loader = StreamingDataLoader(train_dataset, batch_size=64)
validation_loader = StreamingDataLoader(validation_dataset, batch_size=256)

torch.manual_seed(0)
model = nn.Linear(embedding_size, args.classes)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

args.output.mkdir(parents=True, exist_ok=True)
checkpoint_path = args.output / "checkpoint.pt"
components = {"model": model, "optimizer": optimizer, "loader": loader}
step = load_checkpoint(checkpoint_path, components)

for epoch in range(loader.epoch, args.epochs):
    for batch in loader:
        loss = nn.functional.cross_entropy(model(batch["embedding"].float()), batch["label"].long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.6f}")
            save_checkpoint(checkpoint_path, components, step)
    correct_count = 0
    for batch in validation_loader:
        predictions = model(batch["embedding"].float()).argmax(1)
        correct_count += (predictions == batch["label"]).sum()
    print(f"epoch {epoch}: validation accuracy {correct_count / len(validation_dataset):.3f}")
