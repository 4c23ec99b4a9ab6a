"""Detect corrupt JPEG scan data. libjpeg conceals it and emits a warning, which Pillow discards."""

import re

from shardmill.errors import needs_extra

with needs_extra("flows"):
    import simplejpeg

_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")
"""A marker that is followed by a segment length."""
_START_OF_SCAN = 0xDA
_PROGRESSIVE_FRAMES = (0xC2, 0xCA)
_FIRST_METADATA_MARKER = 0xE0
_SEQUENTIAL_SCAN_PARAMETERS = bytes([0, 63, 0])
_CORRUPTION_WARNING = "Corrupt JPEG data"


def verify_scans(data: bytes) -> bool:
    """Decode all scan data of a JPEG file.

    Args:
        data: The file's bytes.

    Returns:
        True if it decodes without a warning. False if the check does not apply to this file, as with
        chroma subsampling that TurboJPEG lacks.

    Raises:
        ValueError: libjpeg reports corrupt scan data.
    """
    header, scans = _split_header(data)
    warning = _get_first_warning(header + scans)
    if warning.startswith(_CORRUPTION_WARNING) and _get_first_warning(header + _strip_padding(scans)):
        raise ValueError(f"libjpeg reports: {warning}")
    return not warning


def _split_header(data: bytes) -> tuple[bytes, bytes]:
    """Return a normalized header and the remaining bytes.

    libjpeg reports only its first warning, so the header must cause none. It therefore has no metadata, no
    bytes between segments, and the standard parameters for a sequential scan, which decoders ignore.
    """
    segments = [_START_OF_IMAGE]
    offset = len(_START_OF_IMAGE)
    is_progressive = False
    while match := _MARKER.search(data, offset):
        marker = match[1][0]
        offset = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        is_progressive |= marker in _PROGRESSIVE_FRAMES
        if marker < _FIRST_METADATA_MARKER:
            segments.append(data[match.start() : offset])
        if marker == _START_OF_SCAN:
            if not is_progressive:
                segments[-1] = segments[-1][:-3] + _SEQUENTIAL_SCAN_PARAMETERS
            break
    return b"".join(segments), data[offset:]


def _strip_padding(scans: bytes) -> bytes:
    """Remove the zeros before the end marker. They are padding if the image is complete without them."""
    stripped = scans.partition(_END_OF_IMAGE)[0].rstrip(b"\0")
    if stripped.endswith(b"\xff"):  # A zero after 0xFF is byte stuffing.
        stripped += b"\0"
    return stripped + _END_OF_IMAGE


def _get_first_warning(data: bytes) -> str:
    """Return libjpeg's first warning or error, or an empty string. It decodes at an eighth of the size."""
    try:
        simplejpeg.decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)
    except (KeyError, ValueError) as error:
        return str(error)
    return ""
