"""Which region of an image is taken, and at what size. It is chosen before any pixel is decoded."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import UsageError, validate_choice
from shardmill.loaders.decode.decoder import draw_uniform

_RATIO_SAMPLE_COUNT = 33


class Crop(NamedTuple):
    """A source region, whose edges may lie between pixels, and the size of the output."""

    left: float
    top: float
    step_x: float
    step_y: float
    """The source pixels for each output pixel."""
    width: int
    height: int
    is_flipped: bool

    def with_source(self, left: int = 0, top: int = 0, reduction_x: int = 1, reduction_y: int = 1) -> Crop:
        """Return the same crop in a source that starts at this corner and is reduced by these factors.

        Args:
            left: The new source's left edge, in pixels of the present one.
            top: Likewise, its top edge.
            reduction_x: The present pixels for each new one, horizontally.
            reduction_y: Likewise, vertically.
        """
        return Crop(
            (self.left - left) / reduction_x,
            (self.top - top) / reduction_y,
            self.step_x / reduction_x,
            self.step_y / reduction_y,
            self.width,
            self.height,
            self.is_flipped,
        )

    @property
    def right(self) -> float:
        return self.left + self.width * self.step_x

    @property
    def bottom(self) -> float:
        return self.top + self.height * self.step_y


@dataclass(frozen=True, kw_only=True)
class CropOptions:
    """The options that `DecodeImage` and `DecodeVideo` share."""

    size: int | tuple[int, int] | None = None
    resize: int | None = None
    crop: Literal["center", "random"] = "center"
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = False

    def __post_init__(self) -> None:
        validate_choice("crop", self.crop, ("center", "random"))
        sides = list(self.output_shape)
        if self.resize is not None:
            sides.append(self.resize)
        are_positive = all(isinstance(side, int | np.integer) and side > 0 for side in sides)
        if len(self.output_shape) not in (0, 2) or not are_positive:
            raise UsageError(f"Expected positive integers, got size={self.size} and resize={self.resize}.")
        if self.resize and max(sides) > self.resize:
            raise UsageError(f"Expected size <= resize, got size={self.size} and resize={self.resize}.")
        if self.crop == "random" and self.size is None:
            raise UsageError('crop="random" requires a size.')
        if not 0 < self.scale[0] <= self.scale[1] <= 1:
            raise UsageError(f"Expected 0 < scale[0] <= scale[1] <= 1, got scale={self.scale}.")
        if not 0 < self.ratio[0] <= self.ratio[1]:
            raise UsageError(f"Expected 0 < ratio[0] <= ratio[1], got ratio={self.ratio}.")

    @property
    def output_shape(self) -> tuple[int, ...]:
        """`(height, width)`, or empty without a `size`."""
        if self.size is None:
            return ()
        return tuple(self.size) if isinstance(self.size, tuple | list) else (self.size, self.size)

    def choose_crop(self, width: int, height: int, seed: int) -> Crop:
        """Return the crop of an image. One `seed` gives images of one aspect ratio the same region.

        Args:
            width: The image's width, in pixels.
            height: The image's height, in pixels.
            seed: The row's seed, from which all random choices are derived.
        """
        is_flipped = self.flip and draw_uniform(seed, "flip") < 0.5
        x_fraction = y_fraction = 0.5
        if self.crop == "random":
            x_fraction, y_fraction = draw_uniform(seed, "across"), draw_uniform(seed, "down")
        if self.resize:
            resized_width = width * self.resize // min(width, height)
            resized_height = height * self.resize // min(width, height)
            output_height, output_width = self.output_shape or (resized_height, resized_width)
            step_x, step_y = width / resized_width, height / resized_height
            left = round(x_fraction * (resized_width - output_width)) * step_x
            top = round(y_fraction * (resized_height - output_height)) * step_y
            return Crop(left, top, step_x, step_y, output_width, output_height, is_flipped)
        output_height, output_width = self.output_shape or (height, width)
        step_x = step_y = min(width / output_width, height / output_height)
        if self.crop == "random":
            area_fraction, ratio = self._draw_area_and_ratio(width / height, seed)
            crop_width = math.sqrt(area_fraction * width * height * ratio)
            step_x, step_y = crop_width / output_width, crop_width / ratio / output_height
        left = x_fraction * (width - step_x * output_width)
        top = y_fraction * (height - step_y * output_height)
        return Crop(left, top, step_x, step_y, output_width, output_height, is_flipped)

    def _draw_area_and_ratio(self, aspect: float, seed: int) -> tuple[float, float]:
        """Draw from the distribution of torchvision's RandomResizedCrop, without its rejection sampling.

        Rejection would sometimes give a mask, whose aspect differs by a rounded pixel, an unrelated crop.
        """
        probabilities, ratios = _compute_ratio_distribution(aspect, tuple(self.scale), tuple(self.ratio))
        ratio = float(np.interp(draw_uniform(seed, "ratio"), probabilities, ratios))
        max_area = min(self.scale[1], aspect / ratio, ratio / aspect)
        min_area = min(self.scale[0], max_area)
        return min_area + draw_uniform(seed, "share") * (max_area - min_area), ratio


@lru_cache(4096)
def _compute_ratio_distribution(
    aspect: float, scale: tuple[float, float], ratio: tuple[float, float]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the cumulative probability of some ratios. Each is as likely as the areas that fit with it."""
    ratios = ratio[0] * (ratio[1] / ratio[0]) ** (np.arange(_RATIO_SAMPLE_COUNT) / (_RATIO_SAMPLE_COUNT - 1))
    densities = np.minimum(aspect / ratios, ratios / aspect).clip(*scale) - scale[0] + 1e-3
    sums = densities.cumsum() - densities / 2 - densities[0] / 2
    return sums / sums[-1], ratios
