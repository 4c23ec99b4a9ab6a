"""Downscale an image file. The caller selects the resampling, since pixels do not identify a mask."""

import io
from typing import Any, Literal, NamedTuple

from PIL import ExifTags, Image, PngImagePlugin
from PIL.ImageFile import ImageFile

from shardmill.media.images import (
    JPEG_FORMATS,
    get_upright_size,
    has_deep_colour,
    open_image,
    read_orientation,
)

ResizeMode = Literal["rgb", "raw"]
"""`"rgb"` interpolates colours, and `"raw"` takes the nearest pixel."""

_LOSSY_QUALITY = 90
_PNG_COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP")
_PNG_SIGNATURE_SIZE = 8
_RIFF_HEADER_SIZE = 12
_LOSSLESS_OPTIONS: dict[str, dict[str, Any]] = {
    "WEBP": {"lossless": True, "exact": True},
    "TIFF": {"compression": "tiff_adobe_deflate"},
    "GIF": {"optimize": False},  # Optimizing would renumber the palette.
}


class ModeRequiredError(ValueError):
    """The file may be a mask, and no mode was stated."""


class ResizedImage(NamedTuple):
    """The result of `resize_image`.

    Attributes:
        data: The new file's bytes.
        original_width: The width of the upright original.
        original_height: The height of the upright original.
    """

    data: bytes
    original_width: int
    original_height: int


def resize_image(data: bytes, size: int, mode: ResizeMode | None) -> ResizedImage:
    """Shrink an image's shorter side to `size`. Smaller images, animations and 16-bit colour stay unchanged.

    Args:
        data: The file's bytes.
        size: The maximum length of the shorter side.
        mode: How to resample. None means `"rgb"`, and is valid only for JPEG and lossy WebP.

    Returns:
        The new file, and the dimensions of the original.

    Raises:
        ModeRequiredError: `mode` is None, and the file's encoding can be lossless.
    """
    image = open_image(data)
    is_lossy = image.format in JPEG_FORMATS or (image.format == "WEBP" and _is_lossy_webp(data))
    if mode is None and not is_lossy:
        raise ModeRequiredError(
            f"this {image.format} file may be a picture or a mask. Set {{size: {size}, mode: rgb}} to "
            f"interpolate colours, or {{size: {size}, mode: raw}} to keep its values"
        )
    is_animated = image.format not in JPEG_FORMATS and getattr(image, "is_animated", False)
    is_unchanged = min(image.size) <= size or is_animated or has_deep_colour(image)
    orientation = read_orientation(image)
    original_size = get_upright_size(image, orientation)
    if is_unchanged:
        return ResizedImage(data, *original_size)
    scale = size / min(image.size)
    output_size = round(image.width * scale), round(image.height * scale)
    if mode == "raw":
        resized = image.resize(output_size, Image.Resampling.NEAREST)
    else:
        resized = _interpolate_colours(image, output_size)
    file_format, options = _choose_encoding(image, resized, mode, is_lossy)
    output = io.BytesIO()
    resized.save(output, file_format, **options, **_collect_metadata(image, data, orientation))
    return ResizedImage(output.getvalue(), *original_size)


def _is_lossy_webp(data: bytes) -> bool:
    """Return whether the file has a `VP8 ` chunk. A lossless one has `VP8L`."""
    offset = _RIFF_HEADER_SIZE
    while offset < len(data) and not data.startswith(b"VP8 ", offset):
        chunk_size = int.from_bytes(data[offset + 4 : offset + 8], "little")
        offset += 8 + chunk_size + chunk_size % 2
    return offset < len(data)


def _interpolate_colours(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    _, box = image.draft(None, (2 * size[0], 2 * size[1])) or (None, None)
    is_gray = image.mode in ("1", "L", "LA")
    if image.has_transparency_data and not image.mode.startswith("I"):
        # Pillow would premultiply by alpha, which turns the colour of transparent pixels into black.
        image = image.convert("LA" if is_gray else "RGBA")
        bands = [band.resize(size, Image.Resampling.BICUBIC) for band in image.split()]
        return Image.merge(image.mode, bands)
    if image.mode in ("1", "P"):  # Pillow does not interpolate these.
        image = image.convert("L" if is_gray else "RGB")
    return image.resize(size, Image.Resampling.BICUBIC, box)


def _choose_encoding(
    image: ImageFile, resized: Image.Image, mode: ResizeMode | None, is_lossy: bool
) -> tuple[str, dict[str, Any]]:
    """Return the format and the encoder's options: the original format, if it can represent the result."""
    file_format = "JPEG" if image.format in JPEG_FORMATS else str(image.format)
    if mode != "raw" and (is_lossy or file_format == "AVIF"):
        return file_format, {"quality": _LOSSY_QUALITY, "exact": True}
    if resized.mode == "CMYK":
        file_format = "TIFF"
    elif file_format in ("JPEG", "AVIF") or (file_format in ("GIF", "BMP") and resized.mode != image.mode):
        file_format = "PNG"
    return file_format, _LOSSLESS_OPTIONS.get(file_format, {})


def _collect_metadata(image: ImageFile, data: bytes, orientation: int) -> dict[str, Any]:
    """Return the encoder's options that preserve the colour space and the orientation."""
    options: dict[str, Any] = {"icc_profile": image.info.get("icc_profile")}
    if orientation != 1:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    if image.format == "PNG":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        offset = _PNG_SIGNATURE_SIZE
        while (chunk_type := data[offset + 4 : offset + 8]) not in (b"IDAT", b""):
            end = offset + 8 + int.from_bytes(data[offset : offset + 4])
            if chunk_type in _PNG_COLOUR_CHUNKS:
                options["pnginfo"].add(chunk_type, data[offset + 8 : end])
            offset = end + 4  # Skips the CRC.
    return options
