"""Train a small ResNet on one directory of images per class, with ImageNet's preprocessing.

    python examples/resnet.py
    python examples/resnet.py imagenet/train --side 224

On a GPU, the loader decodes the JPEGs there. Stop it at any time. The same command resumes.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import samples
import torch
from checkpoints import load_checkpoint, save_checkpoint
from torch import nn

from shardmill.loaders import DecodeImage, Split, StreamingDataLoader, StreamingDataset

SHARDMILL = Path(sys.executable).with_name("shardmill")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NORMALIZATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def make_convolution(in_channels, out_channels, stride=1):
    """Return a 3x3 convolution with batch normalization."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size=3, stride=stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class ResidualBlock(nn.Module):
    """Two convolutions and a shortcut, which halve the resolution."""

    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.residual = nn.Sequential(
            make_convolution(in_channels, out_channels, stride=2),
            nn.ReLU(),
            make_convolution(out_channels, out_channels),
        )
        self.shortcut = nn.Conv2d(in_channels, out_channels, kernel_size=1, stride=2)

    def forward(self, features):
        """Return the block's output features."""
        return torch.relu(self.residual(features) + self.shortcut(features))


def create_loader(dataset_path, split, decoder, shuffle):
    """Return a loader of one split's decoded images. It skips any that are corrupt."""
    dataset = StreamingDataset(
        dataset_path, split=split, decode={"jpg": decoder}, on_error="skip", shuffle=shuffle
    )
    return StreamingDataLoader(dataset, batch_size=32, device=DEVICE)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("photos", nargs="?", help="a directory with a subdirectory of JPEGs for each class")
parser.add_argument("--side", type=int, default=28)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--output", type=Path, default=Path("runs/resnet"))
args = parser.parse_args()

source = args.photos or samples.write_class_directories(args.output / "raw")
dataset_path = args.output / "dataset"
subprocess.run([SHARDMILL, "ingest", source, "--to", dataset_path], check=True)

train_split, validation_split = Split.by("__key__", 0.9, 0.1)
random_crop = DecodeImage(args.side, crop="random", flip=True, **NORMALIZATION)
center_crop = DecodeImage(args.side, resize=args.side * 8 // 7, **NORMALIZATION)
loader = create_loader(dataset_path, train_split, random_crop, shuffle=True)
validation_loader = create_loader(dataset_path, validation_split, center_crop, shuffle=False)

torch.manual_seed(0)
classifier = nn.Linear(64, len(loader.dataset.classes))
model = nn.Sequential(
    make_convolution(3, 16),
    nn.ReLU(),
    ResidualBlock(16, 32),
    ResidualBlock(32, 64),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    classifier,
).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

checkpoint_path = args.output / "checkpoint.pt"
components = {"model": model, "optimizer": optimizer, "loader": loader}
step = load_checkpoint(checkpoint_path, components)

for epoch in range(loader.epoch, args.epochs):
    model.train()
    for batch in loader:
        loss = nn.functional.cross_entropy(model(batch["jpg"]), batch["cls"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.6f}")
            save_checkpoint(checkpoint_path, components, step)
    model.eval()
    with torch.no_grad():
        is_correct = [model(batch["jpg"]).argmax(1) == batch["cls"] for batch in validation_loader]
    print(f"epoch {epoch}: accuracy {torch.cat(is_correct).float().mean():.3f}")
