"""The entrants: each is an endless iterator of batches."""

import os
import tempfile
from collections.abc import Generator
from typing import Any

import torch
import webdataset
from torchvision.io import decode_jpeg
from torchvision.transforms import v2

from benchmarks.gpu.datasets import BUCKET, HOME, get_raw_directory
from shardmill.loaders import DecodeImage, Mixture, Pack, StreamingDataLoader, StreamingDataset

SEQ_LEN = 1024

_REPEATS = 1000
"""Real epochs last minutes, so no measurement spans the start of one. Each repeat verifies again."""
_RECIPE = {"decode": {"jpg": DecodeImage(224, crop="random", flip=True)}, "columns": ["jpg", "cls"]}
_JOBS = {
    "recipe": ("photos", _RECIPE),
    "resized": ("resized", _RECIPE),
    "bytes": ("photos", {}),
    "text": ("text", {}),
    "packed": ("documents", {"pack": Pack("tokens", SEQ_LEN)}),
}

Batches = Generator[dict[str, Any]]


def iter_shardmill(job: str, batch_size: int, settings: list[str], stats: dict[str, Any]) -> Batches:
    """`settings` may hold `s3`, `device` and `pin`. `stats` receives the loader's statistics at the end."""
    name, options = _JOBS[job]
    url = str(BUCKET / name)
    if "s3" in settings:
        url = f"s3://{BUCKET.name}/{name}{'-zstd' * (job == 'packed')}"
    with tempfile.TemporaryDirectory(dir=HOME) as cache_directory:
        dataset = StreamingDataset(url, shuffle=True, cache_dir=cache_directory, **options)
        loader_options = {"device": "cuda"} if "device" in settings else {"pin_memory": "pin" in settings}
        # Repeats would hit the cache, so bytes from S3 are measured over one pass.
        is_single_pass = job == "bytes"
        mixture = dataset if is_single_pass else Mixture([dataset], repeats=[_REPEATS])
        loader = StreamingDataLoader(mixture, batch_size, **loader_options)
        try:
            yield from loader
        finally:
            stats |= loader.stats()


def iter_webdataset(batch_size: int, pin_memory: bool) -> Batches:
    recipe = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])

    def decode_sample(sample: dict[str, bytes]) -> dict[str, Any]:
        image = decode_jpeg(torch.frombuffer(sample["jpg"], dtype=torch.uint8), "RGB")
        return {"jpg": recipe(image), "cls": int(sample["cls"])}

    shards = sorted(map(str, get_raw_directory("photos").iterdir()))
    samples = (
        webdataset.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(1000).map(decode_sample)
    )
    worker_count = len(os.sched_getaffinity(0))
    yield from torch.utils.data.DataLoader(
        samples, batch_size, num_workers=worker_count, pin_memory=pin_memory, multiprocessing_context="fork"
    )
