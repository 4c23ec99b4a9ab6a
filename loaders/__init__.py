"""Stream a dataset into PyTorch."""

from shardmill.errors import validate_installed
from shardmill.loaders.batching.budget import Budget
from shardmill.loaders.batching.pack import Pack
from shardmill.loaders.collate.pad import Pad
from shardmill.loaders.decode.array import DecodeArray
from shardmill.loaders.decode.audio import DecodeAudio
from shardmill.loaders.decode.decoder import Decoder
from shardmill.loaders.decode.image import DecodeImage
from shardmill.loaders.decode.video import DecodeVideo
from shardmill.loaders.plan.split import Split

# These import torch, which the loader's subprocesses must not pay for when they import this package.
lazy from shardmill.loaders.dataset import StreamingDataset
lazy from shardmill.loaders.loader import StreamingDataLoader
lazy from shardmill.loaders.mixture import Mixture

validate_installed("torch", extra="torch")

__all__ = [
    "Budget",
    "DecodeArray",
    "DecodeAudio",
    "DecodeImage",
    "DecodeVideo",
    "Decoder",
    "Mixture",
    "Pack",
    "Pad",
    "Split",
    "StreamingDataLoader",
    "StreamingDataset",
]
