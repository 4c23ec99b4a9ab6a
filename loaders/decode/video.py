"""Video as tensors of chosen frames."""

import math
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from typing import Any, Literal, override

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import UsageError, validate_choice
from shardmill.loaders.decode.crop import CropOptions
from shardmill.loaders.decode.decoder import Decoder, draw_uniform
lazy from shardmill.loaders.decode.resample import resample_bilinear
lazy from shardmill.media.video import Video

MAX_CLIP_BYTES = 2**32

_MAX_FRAMES = 2**24
_TIME_TOLERANCE = 1e-3
"""Matroska stores times to the millisecond."""


@dataclass(frozen=True)
class DecodeVideo(CropOptions, Decoder):
    """Decodes a video into uint8 RGB of `[frames, 3, height, width]`. All frames get one crop.

    Args:
        frames: How many to take, spread evenly in time. By default, all.
        fps: Take frames at this rate. With `frames`, they make one clip, whose last frame repeats if the
            video is too short.
        start: Where in the video that clip lies.

    `size`, `resize`, `crop`, `scale`, `ratio` and `flip` are those of `DecodeImage`.

    Raises:
        UsageError: An option is out of range, or conflicts with another.
        MissingExtraError: The `video` extra is not installed.
    """

    frames: int | None = None
    _: KW_ONLY
    fps: float | None = None
    start: Literal["center", "random"] = "center"

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("start", self.start, ("center", "random"))
        if not all(number is None or 0 < number < math.inf for number in (self.frames, self.fps)):
            raise UsageError(f"frames is {self.frames} and fps is {self.fps}, but each must be above 0.")
        if self.start == "random" and not (self.frames and self.fps):
            raise UsageError('start is "random", but the frames span the whole video. Set frames and fps.')
        import_module("shardmill.media.video")  # Reports a missing extra now.

    @property
    @override
    def stacks(self) -> bool:
        return bool(self.frames and self.size)

    @override
    def decode(self, data: bytes, seed: int) -> NDArray[Any]:
        video, clip = Video(data), None
        frame_indices = self._choose_frames(video.frame_times, video.duration, seed).tolist()
        for index, pixels in enumerate(video.decode_frames(frame_indices)):
            crop = self.choose_crop(pixels.shape[1], pixels.shape[0], seed)
            if clip is None:
                _validate_clip_size(len(frame_indices) * 3 * crop.height * crop.width <= MAX_CLIP_BYTES)
                clip = np.empty((len(frame_indices), 3, crop.height, crop.width), np.uint8)
            clip[index] = resample_bilinear(pixels, crop)
        assert clip is not None
        return clip

    def _choose_frames(self, times: NDArray[Any], duration: float, seed: int) -> NDArray[Any]:
        if self.fps:
            frame_count = self.frames or max(1, round(duration * self.fps))
            _validate_clip_size(frame_count <= _MAX_FRAMES)
            slack = max(0, duration - frame_count / self.fps) if self.frames else 0
            start = slack * (draw_uniform(seed, "start") if self.start == "random" else 0.5)
            sample_times = start + np.arange(frame_count) / self.fps
        elif self.frames:
            sample_times = (np.arange(self.frames) + 0.5) * duration / self.frames
        else:
            return np.arange(len(times))
        tolerance = min(_TIME_TOLERANCE, duration / len(times) / 4)
        return times.searchsorted(sample_times + tolerance, "right") - 1


def _validate_clip_size(is_within_limit: bool) -> None:
    if not is_within_limit:
        raise ValueError(f"its frames would take over {MAX_CLIP_BYTES >> 30} GiB. Set frames, fps or size")
