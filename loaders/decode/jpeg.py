"""Parse a JPEG's header, and decode only what a crop needs: at a reduced scale, down to its lower edge."""

import math
import re
import struct
from typing import Any, NamedTuple

import simplejpeg
from numpy.typing import NDArray

from shardmill.loaders.decode.crop import Crop

_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_BASELINE_FRAME, _START_OF_SCAN, _EXIF_SEGMENT, _ADOBE_SEGMENT = 0xC0, 0xDA, 0xE1, 0xEE
_HUFFMAN_FRAMES = (_BASELINE_FRAME, 0xC1, 0xC2)
_COMMON_SAMPLING_FACTORS = (b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11", b"\x11")
"""4:4:4, 4:2:2, 4:2:0 and greyscale."""
_EXIF_PREFIX = b"Exif\0\0"
_TIFF_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_IFD_ENTRY_SIZE = 12
_ORIENTATION_TAG, _SHORT_TYPE = 0x0112, 3
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)[2-8]')


class JpegHeader(NamedTuple):
    """The size of a JPEG, and the byte offsets of the segments that decoding patches or reads."""

    width: int
    height: int
    frame_offset: int
    exif_offsets: list[int]
    """Where each APP1 segment starts."""
    is_baseline: bool
    """Whether it is sequential YCbCr or greyscale with common subsampling, which hardware decodes."""


def parse_header(data: bytes | memoryview) -> JpegHeader | None:
    """Return the header of a complete 8-bit JPEG with one or three components, or None for any other file.

    Args:
        data: The file's bytes.
    """
    if data[:2] != _START_OF_IMAGE or data[-2:] != _END_OF_IMAGE:
        return None
    offset, frame_offset, exif_offsets, is_rgb = 2, 0, [], False
    try:
        while data[offset] == 0xFF and data[offset + 1] != _START_OF_SCAN:
            marker = data[offset + 1]
            if marker in _HUFFMAN_FRAMES:
                frame_offset = frame_offset or offset
            elif marker == _EXIF_SEGMENT:
                exif_offsets.append(offset)
            elif marker == _ADOBE_SEGMENT:
                is_rgb = data[offset + 15] == 0
            offset += 2 + (data[offset + 2] << 8 | data[offset + 3])
    except IndexError:
        return None
    if not frame_offset or data[offset] != 0xFF or offset < frame_offset + 13:
        return None
    frame = bytes(data[frame_offset : frame_offset + 19])
    height, width, component_count = int.from_bytes(frame[5:7]), int.from_bytes(frame[7:9]), frame[9]
    if frame[4] != 8 or component_count not in (1, 3) or not width or not height:
        return None
    components = frame[10 : 10 + 3 * component_count]
    is_ycbcr = not is_rgb and components[::3] != b"RGB"
    is_baseline = frame[1] == _BASELINE_FRAME and is_ycbcr and components[1::3] in _COMMON_SAMPLING_FACTORS
    return JpegHeader(width, height, frame_offset, exif_offsets, is_baseline)


def may_have_orientation(data: bytes | memoryview, header: JpegHeader) -> bool:
    """Return False if a JPEG is certainly stored upright, at a small fraction of the cost of opening it.

    Args:
        data: The file's bytes.
        header: The result of `parse_header` for `data`.
    """
    for offset in header.exif_offsets:
        segment = data[offset + 4 : offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])]
        if segment[: len(_EXIF_PREFIX)] == _EXIF_PREFIX:
            if not _is_exif_upright(memoryview(segment)[len(_EXIF_PREFIX) :]):
                return True
        elif _XMP_ORIENTATION.search(segment):
            return True
    return False


def _is_exif_upright(tiff: memoryview) -> bool:
    """Return whether the first directory is well formed, and has no orientation other than 1."""
    try:
        byte_order = _TIFF_BYTE_ORDERS[bytes(tiff[:4])]
        [directory_offset] = struct.unpack_from(f"{byte_order}I", tiff, 4)
        [entry_count] = struct.unpack_from(f"{byte_order}H", tiff, directory_offset)
        [entries] = struct.unpack_from(f"{entry_count * _IFD_ENTRY_SIZE}s", tiff, directory_offset + 2)
    except KeyError, struct.error:
        return False
    return all(
        (data_type, count, value) == (_SHORT_TYPE, 1, 1)
        for tag, data_type, count, value in struct.iter_unpack(f"{byte_order}HHIH2x", entries)
        if tag == _ORIENTATION_TAG
    )


def choose_reduction(crop: Crop) -> int:
    """Return the factor by which libjpeg can shrink the image without going below the crop's resolution.

    Args:
        crop: The source region and the output size.
    """
    max_reduction = min(crop.step_x, crop.step_y, crop.right / 16)
    return next((factor for factor in (8, 4, 2) if factor <= max_reduction), 1)


def decode_jpeg(data: bytes, header: JpegHeader, crop: Crop, is_gray: bool) -> NDArray[Any] | None:
    """Return the top of the image, reduced by `choose_reduction`. None leaves an unusual file to Pillow.

    Args:
        data: The file's bytes.
        header: The result of `parse_header` for `data`.
        crop: The source region and the output size.
        is_gray: Whether to decode one channel, in place of RGB.
    """
    # Given a smaller height in the header, libjpeg stops there, and only warns of the remaining bytes.
    height = min(header.height, math.ceil(crop.bottom + 4 * crop.step_y + 4))
    height_offset = header.frame_offset + 5
    patched = b"".join((data[:height_offset], height.to_bytes(2), memoryview(data)[height_offset + 2 :]))
    reduction = choose_reduction(crop)
    min_height = min_width = 0
    if reduction > 1:
        min_height, min_width = -(-height // reduction), -(-header.width // reduction)
    try:
        pixels: NDArray[Any] = simplejpeg.decode_jpeg(
            patched, "GRAY" if is_gray else "RGB", min_height=min_height, min_width=min_width, strict=False
        )
    except KeyError, ValueError:
        return None
    return pixels
