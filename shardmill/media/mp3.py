"""Split MP3 data into streams that state their true length, since libsndfile stops at the stated one."""

import re
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from shardmill.media.files import detect_media_type, skip_id3_tags

_FRAME_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
_PADDED_FRAME_SYNC = re.compile(rb"\0*" + _FRAME_SYNC.pattern)
_LENGTH_TAG = re.compile(rb"(?:Xing|Info)\0\0\0(?P<flags>.)(?P<xing>....)|VBRI.{10}(?P<vbri>....)", re.DOTALL)
_MAX_LENGTH_TAG_END = 54
_MPEG_1 = 3
_SAMPLE_RATES = {_MPEG_1: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_MPEG_1_KILOBITS = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG_2_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MONO_HEADER_BYTE = 0xC0
_RESYNC_FRAME_COUNT = 3
"""Tags can contain a header by chance. This many consecutive ones occur less than once in 10^12 bytes."""


class _Header(NamedTuple):
    frame_size: int
    sample_rate: int


def _build_header_table() -> dict[bytes, _Header]:
    """Map the first three bytes of every valid Layer III header to what they state."""
    headers = {}
    for version, has_no_crc, byte in product(_SAMPLE_RATES, (0, 1), range(256)):
        bit_rate_index = byte >> 4
        rate_index = byte >> 2 & 3
        padding = byte >> 1 & 1
        if 0 < bit_rate_index < 15 and rate_index < 3:
            sample_count = 1152 if version == _MPEG_1 else 576
            kilobits = _MPEG_1_KILOBITS if version == _MPEG_1 else _MPEG_2_KILOBITS
            sample_rate = _SAMPLE_RATES[version][rate_index]
            frame_size = sample_count * kilobits[bit_rate_index - 1] * 125 // sample_rate + padding
            headers[bytes([0xFF, 0xE2 | version << 3 | has_no_crc, byte])] = _Header(frame_size, sample_rate)
    return headers


_HEADERS = _build_header_table()


@dataclass
class _Stream:
    """Audio frames of one sample rate and channel count."""

    sample_rate: int
    is_mono: bool
    xing_frame: bytes = b""
    stated_frame_count: int = 0
    frames: list[bytes] = field(default_factory=list)

    def has_same_format(self, other: _Stream) -> bool:
        return self.sample_rate == other.sample_rate and self.is_mono == other.is_mono

    def to_bytes(self) -> bytes:
        """Return an MP3 file whose Xing frame states the true length, or empty bytes if it has no frames."""
        frame_count = len(self.frames)
        if frame_count < self.stated_frame_count - 1:  # Some encoders count the tag's own frame.
            raise ValueError(
                f"it is truncated: it has {frame_count:,} MP3 frames, "
                f"but its tag states {self.stated_frame_count:,}"
            )
        if self.xing_frame and frame_count <= self.stated_frame_count:
            return b"".join([self.xing_frame, *self.frames])
        return b"".join([self._build_xing_frame(), *self.frames]) if self.frames else b""

    def _build_xing_frame(self) -> bytes:
        _, version_byte, rate_byte, channel_byte = self.frames[0][:4]
        # No CRC, and the ninth bit rate, whose frames always have room for the tag.
        header = bytes([0xFF, version_byte | 1, 9 << 4 | rate_byte & 0b1100, channel_byte])
        mono_size, stereo_size = (17, 32) if self.sample_rate in _SAMPLE_RATES[_MPEG_1] else (9, 17)
        side_information = bytes(mono_size if self.is_mono else stereo_size)
        frame = header + side_information + b"Xing\0\0\0\1" + len(self.frames).to_bytes(4)
        return frame.ljust(_HEADERS[header[:3]].frame_size, b"\0")


def is_mp3(data: bytes) -> bool:
    """Return whether a file starts with a Layer III frame, or with ID3 tags before no other known format.

    Args:
        data: The file's bytes.
    """
    offset = skip_id3_tags(data, 0)
    return bool(_PADDED_FRAME_SYNC.match(data, offset) or (offset and not detect_media_type(data[offset:])))


def split_mp3(data: bytes) -> list[bytes]:
    """Split concatenated MP3 streams.

    Args:
        data: The file's bytes.

    Returns:
        Each stream as a file, with a Xing frame and without ID3 or APE tags.

    Raises:
        ValueError: There is no frame, or a stream has fewer than its Xing or VBRI tag states.
    """
    streams: list[_Stream] = []
    offset = 0
    while (offset := _find_frame(data, offset)) < len(data):
        header = _HEADERS[data[offset : offset + 3]]
        stream = _Stream(header.sample_rate, data[offset + 3] >= _MONO_HEADER_BYTE)
        tag = _LENGTH_TAG.search(data, offset, offset + min(header.frame_size, _MAX_LENGTH_TAG_END))
        if tag:
            if tag["vbri"]:
                stream.stated_frame_count = int.from_bytes(tag["vbri"])
            elif tag["flags"][0] & 1:
                stream.stated_frame_count = int.from_bytes(tag["xing"])
                stream.xing_frame = data[offset : offset + header.frame_size]
            offset += header.frame_size
        elif streams and streams[-1].has_same_format(stream):
            stream = streams.pop()
        streams.append(stream)
        offset = _read_frames(data, offset, stream)
    files = list(filter(None, (stream.to_bytes() for stream in streams)))
    if not files:
        raise ValueError("it has no complete MP3 frame")
    return files


def _read_frames(data: bytes, offset: int, stream: _Stream) -> int:
    """Add consecutive frames to `stream`, up to its stated count. Return the offset after them."""
    while header := _HEADERS.get(data[offset : offset + 3]):
        frame = data[offset : offset + header.frame_size]
        if len(frame) < header.frame_size:
            return len(data)
        if header.sample_rate != stream.sample_rate or (frame[3] >= _MONO_HEADER_BYTE) != stream.is_mono:
            break
        stream.frames.append(frame)
        offset += header.frame_size
        if len(stream.frames) == stream.stated_frame_count:
            break
    return offset


def _find_frame(data: bytes, offset: int) -> int:
    """Return the offset of the next frame, or `len(data)`."""
    offset = skip_id3_tags(data, offset)
    if _has_frames(data, offset, 1):
        return offset
    for match in _FRAME_SYNC.finditer(data, offset):
        if _has_frames(data, match.start(), _RESYNC_FRAME_COUNT):
            return match.start()
    return len(data)


def _has_frames(data: bytes, offset: int, frame_count: int) -> bool:
    for _ in range(frame_count):
        header = _HEADERS.get(data[offset : offset + 3])
        if header is None:
            return False
        offset += header.frame_size
    return offset <= len(data)
