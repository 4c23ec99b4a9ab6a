"""Decode images with Pillow."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from shardmill.media.files import Measurements
lazy from shardmill.media.jpeg import verify_scans

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
"""Pillow supports more formats, but runs external programs for some of them."""
JPEG_FORMATS = ("JPEG", "MPO")
"""MPO, which cameras write, is a JPEG followed by further images."""
MAX_PIXELS = 178_000_000
"""Pillow's default limit. It applies here even if the user's program has disabled it in Pillow."""

_UNSCALED_MODES = {"I": "signed or 32-bit integers", "F": "floats"}
"""Pillow's modes whose values have no defined white level."""
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_AXIS_DIRECTIONS = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}
"""By EXIF orientation, the directions in which an upright image's rows and columns are stored."""


def open_image(data: bytes) -> ImageFile:
    """Parse an image's header.

    Args:
        data: The file's bytes.

    Returns:
        The image, whose pixels are not yet decoded.

    Raises:
        ValueError: If the format is not in `FORMATS`, or the image has more than `MAX_PIXELS` pixels.
    """
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height <= MAX_PIXELS:
            return image
    except UnidentifiedImageError:
        raise ValueError("it is not a JPEG, PNG, WebP, AVIF, GIF, BMP or TIFF image") from None
    except Image.DecompressionBombError:
        pass
    raise ValueError(f"its dimensions exceed the limit of {MAX_PIXELS:,} pixels")


def read_orientation(image: ImageFile) -> int:
    """Return the EXIF orientation that remains to be applied, from 1 to 8. Invalid metadata counts as 1.

    Args:
        image: The result of `open_image`. A PNG is decoded.
    """
    if image.format == "TIFF":  # Pillow rotates a TIFF by itself.
        return 1
    if image.format == "PNG":  # Its metadata may follow its pixels, whose errors must propagate.
        image.load()
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Pillow has no single error type for it.
        return 1
    return int(orientation) if orientation in _AXIS_DIRECTIONS else 1


def get_upright_size(image: Image.Image, orientation: int) -> tuple[int, int]:
    """Return the width and height after an EXIF orientation is applied.

    Args:
        image: The image as stored.
        orientation: The result of `read_orientation`.
    """
    return (image.height, image.width) if orientation in _TRANSPOSED_ORIENTATIONS else image.size


def apply_orientation(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return an upright view of stored pixels.

    Args:
        pixels: `[height, width, channels]`.
        orientation: The result of `read_orientation`.
    """
    if orientation in _TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    row_direction, column_direction = _AXIS_DIRECTIONS.get(orientation, (1, 1))
    return pixels[::row_direction, ::column_direction]


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit RGB.

    Args:
        image: An image of any mode. Alpha is dropped, and 16-bit values are scaled.

    Returns:
        The decoded image, which may be `image` itself.

    Raises:
        ValueError: If the file does not define the range of its pixel values.
    """
    if image.mode in _UNSCALED_MODES:
        raise ValueError(
            f"its pixels are {_UNSCALED_MODES[image.mode]}, which have no defined range of brightness. "
            'Decode it with mode="raw", and scale the values in a transform'
        )
    image.load()
    if image.mode.startswith("I;16"):  # `convert` would clip it to white.
        bit_count = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
        image = Image.fromarray((np.asarray(image) >> (bit_count - 8)).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def decode_rgb(data: bytes, side: int) -> Image.Image:
    """Decode an image to RGB, and apply its EXIF orientation.

    Args:
        data: The file's bytes.
        side: A JPEG is decoded at the smallest scale at which both sides have at least this many pixels.

    Returns:
        The upright image.

    Raises:
        ValueError: If `open_image` or `convert_to_rgb` rejects it.
        OSError: If the pixel data is corrupt.
    """
    image = open_image(data)
    orientation = read_orientation(image)
    image.draft("RGB", (side, side))
    return Image.fromarray(apply_orientation(np.asarray(convert_to_rgb(image)), orientation))


def measure_image(data: bytes) -> Measurements:
    """Decode all of an image, at a reduced scale where possible.

    Args:
        data: The file's bytes.

    Returns:
        The upright `width` and `height`.

    Raises:
        ValueError: If `open_image` rejects it, or its JPEG scan data is corrupt.
        OSError: If Pillow finds it truncated or corrupt.
        SyntaxError: If a PNG chunk fails its CRC.
    """
    image = open_image(data)
    width, height = get_upright_size(image, read_orientation(image))
    if image.format == "PNG":  # Decoding does not check the CRCs of the pixel data.
        open_image(data).verify()
    elif image.format not in JPEG_FORMATS or not verify_scans(data):
        image.draft(None, (1, 1))
        image.load()
    return {"width": width, "height": height}


def has_deep_colour(image: ImageFile) -> bool:
    """Return whether an image has several 16-bit channels, which Pillow reduces to 8 bits.

    Args:
        image: The result of `open_image`, before it is loaded.
    """
    return len(image.getbands()) > 1 and any(";16" in str(tile.args) for tile in image.tile[:1])
