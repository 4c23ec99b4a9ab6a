"""Images as tensors, cropped as they are decoded."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, override

import numpy as np
from numpy.typing import NDArray
lazy import cv2
lazy import torch
lazy from PIL.ImageFile import ImageFile

from shardmill.errors import UsageError, validate_choice
from shardmill.format.dtypes import BFLOAT16, cast_values, get_dtype_name
from shardmill.loaders.decode.crop import Crop, CropOptions
from shardmill.loaders.decode.decoder import Decoder
from shardmill.media.images import (
    JPEG_FORMATS,
    MAX_PIXELS,
    apply_orientation,
    convert_to_rgb,
    get_upright_size,
    has_deep_colour,
    open_image,
    read_orientation,
)
lazy from shardmill.loaders.decode import jpeg, resample

type Dtype = torch.dtype | str
"""An alias, since `dataclass` would evaluate a plain annotation, and so import torch."""

_FLOAT_DTYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": BFLOAT16,
}
_WIDER_DTYPES = {"b1": "u1", "u2": "i4"}
"""PyTorch has few kernels for uint16."""


@dataclass(frozen=True)
class DecodeImage(CropOptions, Decoder):
    """Decodes an image into a tensor of `[channels, height, width]`.

    Args:
        size: A number, or `(height, width)`. The image is scaled to cover it, and cropped.
        resize: Scale the shorter side to this, before any crop.
        crop: `"center"` or `"random"`. Without `resize`, a random crop's area is a fraction within `scale`,
            and its aspect ratio is within `ratio`.
        flip: Mirror half of the images.
        mode: `"rgb"` and `"gray"` are uint8. `"raw"` keeps the file's own channels and values.
        exif: Rotate photographs upright, as their EXIF orientation says. False keeps the stored pixel order.
        mean: One number, or one for each channel, to subtract once values are scaled to [0, 1].
        std: Likewise, to divide by.
        dtype: `torch.float32`, `torch.float16` or `torch.bfloat16`, which scale values to [0, 1]. The
            default is float32 with `mean` or `std`, and otherwise uint8.

    Raises:
        UsageError: An option is out of range, or conflicts with another.
    """

    size: int | tuple[int, int] | None = None
    _: KW_ONLY
    mode: Literal["rgb", "gray", "raw"] = "rgb"
    exif: bool = True
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    dtype: Dtype | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("mode", self.mode, ("rgb", "gray", "raw"))
        is_normalized = self.mean is not None or self.std is not None
        if self.mode == "raw" and (is_normalized or self.dtype is not None):
            raise UsageError('mode="raw" keeps the file\'s values, so it takes no mean, std or dtype.')
        if self.dtype is not None or is_normalized:
            # Stored by name, so that a subprocess can unpickle the decoder without importing torch.
            object.__setattr__(self, "dtype", get_dtype_name(self.dtype or "float32"))
            validate_choice("dtype", self.dtype, (*_FLOAT_DTYPES, *([] if is_normalized else ["uint8"])))
        for name in ("mean", "std"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, self._parse_channel_values(name))

    def _parse_channel_values(self, name: str) -> tuple[float, ...]:
        raw_value = getattr(self, name)
        values = tuple(np.asarray(raw_value, float).ravel().tolist())
        is_valid = all(math.isfinite(value) and (name == "mean" or value > 0) for value in values)
        if len(values) not in (1, self.channel_count) or not is_valid:
            raise UsageError(
                f"Expected 1 or {self.channel_count} finite numbers for mean, and positive ones for std, got "
                f"{name}={raw_value!r}."
            )
        if max(map(abs, values)) > 2:
            raise UsageError(f"{name}={raw_value!r} applies to values in [0, 1]. Divide it by 255.")
        return values

    @property
    @override
    def stacks(self) -> bool:
        return self.size is not None

    @property
    @override
    def pad_axis(self) -> None:
        return None

    @property
    def channel_count(self) -> int:
        """1 for `"gray"` and 3 for `"rgb"`. In `"raw"` mode, the file determines the channels."""
        return 1 if self.mode == "gray" else 3

    @property
    def is_float(self) -> bool:
        """Whether values are scaled to [0, 1] and normalised, in a floating-point `dtype`."""
        return self.dtype in _FLOAT_DTYPES

    @override
    def decode(self, data: bytes, seed: int) -> NDArray[Any]:
        pixels = self._decode_common_jpeg(data, seed)
        if pixels is None:
            pixels = self._decode_with_pillow(data, seed)
        return resample.apply_lookup_tables(pixels, self._lookup_tables) if self.is_float else pixels

    def compute_normalization(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the factor and the offset for each channel that map 8-bit values to the output's."""
        mean = np.broadcast_to(0 if self.mean is None else self.mean, self.channel_count)
        std = np.broadcast_to(1 if self.std is None else self.std, self.channel_count)
        return 1 / (255 * std), -mean / std

    @cached_property
    def _lookup_tables(self) -> NDArray[Any]:
        factors, offsets = self.compute_normalization()
        values = np.arange(256) * factors[:, None] + offsets[:, None]
        return cast_values(values, _FLOAT_DTYPES[str(self.dtype)])

    def needs_rotation(self, data: bytes | memoryview, header: jpeg.JpegHeader) -> bool:
        """Return whether a JPEG has an orientation that `exif` applies.

        Args:
            data: The file's bytes.
            header: The result of `parse_header` for `data`.
        """
        if not self.exif or not jpeg.may_have_orientation(data, header):
            return False
        return read_orientation(open_image(bytes(data))) != 1

    def _decode_common_jpeg(self, data: bytes, seed: int) -> NDArray[Any] | None:
        header = None if self.mode == "raw" else jpeg.parse_header(data)
        if header is None or header.width * header.height > MAX_PIXELS or self.needs_rotation(data, header):
            return None
        crop = self._choose_bounded_crop(header.width, header.height, seed)
        pixels = jpeg.decode_jpeg(data, header, crop, self.mode == "gray")
        if pixels is None:
            return None
        reduction = jpeg.choose_reduction(crop)
        return resample.resample_bilinear(pixels, crop.with_source(0, 0, reduction, reduction))

    def _decode_with_pillow(self, data: bytes, seed: int) -> NDArray[Any]:
        image = open_image(data)
        is_deep_colour = has_deep_colour(image)
        orientation = read_orientation(image) if self.exif else 1
        crop = self._choose_bounded_crop(*get_upright_size(image, orientation), seed)
        if self.mode == "raw":
            raw_pixels = _read_raw(image, data, is_deep_colour)
            return resample.resample_nearest(apply_orientation(raw_pixels, orientation), crop)
        reduction = jpeg.choose_reduction(crop) if image.format in JPEG_FORMATS else 1
        image.draft(None, (image.width // reduction, image.height // reduction))
        converted = convert_to_rgb(image).convert("L") if self.mode == "gray" else convert_to_rgb(image)
        pixels = apply_orientation(np.atleast_3d(np.asarray(converted)), orientation)
        return resample.resample_bilinear(pixels, crop.with_source(0, 0, reduction, reduction))

    def _choose_bounded_crop(self, width: int, height: int, seed: int) -> Crop:
        crop = self.choose_crop(width, height, seed)
        if crop.width * crop.height > MAX_PIXELS:
            raise ValueError(f"resized, it would have more than the limit of {MAX_PIXELS:,} pixels")
        return crop


def _read_raw(image: ImageFile, data: bytes, is_deep_colour: bool) -> NDArray[Any]:
    """Return the stored values. A palette image gives its indices, and 16-bit values become int32."""
    if is_deep_colour:
        image.load()
        stored: Any = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
        pixels: NDArray[Any] = stored[..., [2, 1, 0, 3][: stored.shape[2]]]
    else:
        pixels = np.atleast_3d(np.asarray(image))
    native_dtype = pixels.dtype.str[1:]
    return pixels.astype(_WIDER_DTYPES.get(native_dtype, native_dtype), copy=False)
