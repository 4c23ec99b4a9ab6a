"""Train a small CLIP-style model on image tars, excluding the pairs with a low similarity score.

    python examples/clip.py
    python examples/clip.py 's3://raw/pairs/{00000..00127}.tar'

Stop it at any time. The same command resumes from the last checkpoint.
"""

import argparse
import subprocess
import sys
import zlib
from pathlib import Path

import pyarrow.compute as pc
import samples
import torch
from checkpoints import load_checkpoint, save_checkpoint
from torch import nn

from shardmill.loaders import DecodeImage, Split, StreamingDataLoader, StreamingDataset

SHARDMILL = Path(sys.executable).with_name("shardmill")
IMAGE_SIZE = 32
VOCABULARY_SIZE = 4096
CAPTION_LENGTH = 16
HIDDEN_SIZE = 32


class Clip(nn.Module):
    """An image encoder and a text encoder that share an embedding space."""

    def __init__(self):
        super().__init__()
        self.image_encoder = nn.Sequential(
            nn.Conv2d(3, HIDDEN_SIZE, kernel_size=8, stride=8),
            nn.GELU(),
            nn.Flatten(),
            nn.Linear(16 * HIDDEN_SIZE, HIDDEN_SIZE),
        )
        self.text_encoder = nn.EmbeddingBag(VOCABULARY_SIZE, HIDDEN_SIZE, padding_idx=0)

    def forward(self, batch):
        """Return the contrastive loss of a batch."""
        image_embeddings = nn.functional.normalize(self.image_encoder(batch["jpg"] / 127.5 - 1))
        text_embeddings = nn.functional.normalize(self.text_encoder(batch["tokens"]))
        logits = 10 * image_embeddings @ text_embeddings.T
        labels = torch.arange(len(logits))
        image_loss = nn.functional.cross_entropy(logits, labels)
        text_loss = nn.functional.cross_entropy(logits.T, labels)
        return (image_loss + text_loss) / 2


def tokenize_captions(batch):
    """Add `tokens` to a batch. Hashing each word is a substitute for a real tokenizer."""
    rows = []
    for caption in batch["txt"]:
        tokens = [zlib.crc32(word.encode()) % VOCABULARY_SIZE for word in caption.split()[:CAPTION_LENGTH]]
        rows.append(tokens + [0] * (CAPTION_LENGTH - len(tokens)))
    return batch | {"tokens": torch.tensor(rows)}


def create_loader(dataset_path, split, shuffle):
    """Return a loader of one split's decoded images and tokenized captions."""
    dataset = StreamingDataset(
        dataset_path,
        columns=["jpg", "txt"],
        filter=pc.field("json", "similarity") > 0.3,
        split=split,
        decode={"jpg": DecodeImage(size=IMAGE_SIZE)},
        shuffle=shuffle,
    )
    return StreamingDataLoader(dataset, batch_size=24, batch_transform=tokenize_captions)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("shards", nargs="?", help='tars of .jpg, .txt, and .json with a "similarity"')
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--output", type=Path, default=Path("runs/clip"))
args = parser.parse_args()

source = args.shards or samples.write_captioned_images(args.output / "raw")
dataset_path = args.output / "dataset"
subprocess.run([SHARDMILL, "ingest", source, "--to", dataset_path], check=True)  # Converts only new shards.

train_split, validation_split = Split.by("__key__", 0.9, 0.1)
loader = create_loader(dataset_path, train_split, shuffle=True)
validation_loader = create_loader(dataset_path, validation_split, shuffle=False)

torch.manual_seed(0)
model = Clip()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

checkpoint_path = args.output / "checkpoint.pt"
components = {"model": model, "optimizer": optimizer, "loader": loader}
step = load_checkpoint(checkpoint_path, components)

for epoch in range(loader.epoch, args.epochs):
    for batch in loader:
        loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.6f}")
            save_checkpoint(checkpoint_path, components, step)
    with torch.no_grad():
        validation_loss = sum(model(batch) for batch in validation_loader) / len(validation_loader)
    print(f"epoch {epoch}: validation loss {validation_loss:.6f}")
