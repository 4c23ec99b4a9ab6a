"""Crop and resize pixels of `[height, width, channels]` into `[channels, height, width]`, on the CPU."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from shardmill.loaders.decode.crop import Crop

Pixels = NDArray[Any]

_MIN_BLUR_WEIGHT = 0.03

cv2.setNumThreads(0)  # Its thread pool would compete with the loader's, and can hang in a forked worker.


def resample_nearest(pixels: Pixels, crop: Crop) -> Pixels:
    """Take the nearest pixel, so that the output has no value that the source lacks.

    Args:
        pixels: The source, as `[height, width, channels]`.
        crop: The source region and the output size.

    Returns:
        `[channels, crop.height, crop.width]`, in the source's dtype.
    """
    rows = (crop.top + (np.arange(crop.height) + 0.5) * crop.step_y).astype(np.intp)
    columns = (crop.left + (np.arange(crop.width) + 0.5) * crop.step_x).astype(np.intp)
    if crop.is_flipped:
        columns = columns[::-1]
    return pixels.take(rows, 0, mode="clip").take(columns, 1, mode="clip").transpose(2, 0, 1)


def resample_bilinear(pixels: Pixels, crop: Crop) -> Pixels:
    """Resize 8-bit pixels with an antialiased bilinear filter.

    That filter is a triangle as wide as the step. A box filter over whole cells, a blur of three taps and
    plain bilinear sampling add up to the same variance, and take half the time.

    Args:
        pixels: The source, as `[height, width, channels]`.
        crop: The source region and the output size.

    Returns:
        `[channels, crop.height, crop.width]`, as uint8.
    """
    margin = math.ceil(max(crop.step_x, crop.step_y))
    left = max(0, int(crop.left) - margin)
    top = max(0, int(crop.top) - margin)
    pixels = pixels[top : math.ceil(crop.bottom) + margin, left : math.ceil(crop.right) + margin]
    channel_count = pixels.shape[2]
    cell_width, cell_height = max(1, int(crop.step_x)), max(1, int(crop.step_y))
    crop = crop.with_source(left, top, cell_width, cell_height)
    if cell_width > 1 or cell_height > 1:
        pixels = cv2.resize(pixels, None, fx=1 / cell_width, fy=1 / cell_height, interpolation=cv2.INTER_AREA)
    weights = _compute_blur_weight(crop.step_x, cell_width), _compute_blur_weight(crop.step_y, cell_height)
    if max(weights) > _MIN_BLUR_WEIGHT:
        kernel_x, kernel_y = (np.array([weight, 1 - 2 * weight, weight], np.float32) for weight in weights)
        pixels = cv2.sepFilter2D(pixels, -1, kernel_x, kernel_y, borderType=cv2.BORDER_REPLICATE)
    step_x, start = (-crop.step_x, crop.right) if crop.is_flipped else (crop.step_x, crop.left)
    to_source = [[step_x, 0, start + step_x / 2 - 0.5], [0, crop.step_y, crop.top + crop.step_y / 2 - 0.5]]
    flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, (crop.width, crop.height)
    pixels = cv2.warpAffine(pixels, np.array(to_source), size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    planes = np.empty((channel_count, crop.height, crop.width), np.uint8)
    cv2.split(pixels, list(planes))
    return planes


def apply_lookup_tables(planes: Pixels, tables: NDArray[Any]) -> Pixels:
    """Replace each 8-bit value with its entry in the table of its channel.

    Args:
        planes: `[channels, height, width]`, as uint8.
        tables: `[channels, 256]`.

    Returns:
        An array with the shape of `planes` and the dtype of `tables`.
    """
    bits = tables.view(f"i{tables.itemsize}")
    output = np.empty(planes.shape, bits.dtype)
    for plane, table, output_plane in zip(planes, bits, output, strict=True):
        cv2.LUT(plane, table, output_plane)
    return output.view(tables.dtype)


def _compute_blur_weight(step: float, cell_size: int) -> float:
    """Return the weight of each outer tap: half the variance that the other two filters do not supply."""
    return max(0, (step**2 - 1) / 6 - (1 - 1 / cell_size**2) / 12) / 2
