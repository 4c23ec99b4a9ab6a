"""How the peers decode, each by its library's fastest documented way."""

import io
from typing import Any

import soundfile
import soxr
import torch
from torchvision.io import decode_jpeg
from torchvision.transforms import v2

from benchmarks.job import IMAGE_SIDE, SAMPLE_RATE

Batch = dict[str, Any]

_RECIPE = v2.Compose([v2.RandomResizedCrop(IMAGE_SIDE), v2.RandomHorizontalFlip()])


def decode_batch(batch: Batch) -> Batch:
    if "flac" in batch:
        clips = (soundfile.read(io.BytesIO(data), dtype="float32") for data in batch["flac"])
        return batch | pad_clips([torch.from_numpy(soxr.resample(*clip, SAMPLE_RATE)) for clip in clips])
    images = (decode_jpeg(torch.frombuffer(data, dtype=torch.uint8), "RGB") for data in batch["jpg"])
    return batch | {"jpg": torch.stack(list(map(_RECIPE, images)))}


def pad_clips(clips: list[torch.Tensor]) -> Batch:
    samples = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)
    return {"flac": samples, "samples": torch.tensor(list(map(len, clips)))}
