"""Decode audio with libsndfile and soxr, and with FFmpeg for files that libsndfile does not fully read."""

import io
import os
import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import needs_extra
from shardmill.media.files import Measurements, detect_media_type, skip_id3_tags, validate_not_truncated
from shardmill.media.mp3 import is_mp3, split_mp3
from shardmill.media.ogg import split_ogg
from shardmill.processes.memory_file import create_memory_file
lazy from shardmill.media.ffmpeg_audio import read_with_ffmpeg

with needs_extra("audio"):
    import soundfile
    import soxr

Samples = NDArray[np.float32]
Block = tuple[Samples, int]
"""Samples of `[frames, channels]`, and their rate."""

MAX_SAMPLES = 2**30
"""The limit over all channels, before or after resampling: 3 hours of 48 kHz stereo."""

_BLOCK_SAMPLES = 2**22
_UNKNOWN_LENGTH = 2**63 - 1
"""The frame count that libsndfile reports for a FLAC file that was written to a pipe."""
_FLAC_START = re.compile(rb"fLaC[\0\x80]\0\0\x22")
"""The signature, and the header of the STREAMINFO block."""


class _Recording(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Return False, so that soundfile does not seek after a read. That fails for an unknown length."""
        return False

    def read_blocks(self) -> Iterator[Block]:
        """Yield at least one block. Raises `ValueError` if a FLAC stream has fewer frames than it states."""
        is_length_known = self.frames != _UNKNOWN_LENGTH
        if is_length_known:
            _validate_sample_count(self.frames * self.channels)
        remaining_count = self.frames
        while True:
            frame_count = min(remaining_count, _BLOCK_SAMPLES // self.channels)
            samples = self.read(frame_count, "float32", always_2d=True)
            remaining_count -= len(samples)
            yield samples, self.samplerate
            if not remaining_count or not len(samples):
                break
        if remaining_count and is_length_known and self.format == "FLAC":
            raise ValueError(f"it is truncated: {remaining_count:,} of its samples are missing")


def decode_audio(data: bytes, sample_rate: int, mono: bool, seconds: float | None = None) -> Samples:
    """Decode a recording.

    Args:
        data: The file's bytes.
        sample_rate: The rate to resample to.
        mono: Whether to average the channels.
        seconds: The maximum duration to decode, from the start.

    Returns:
        `[samples]` with `mono`, and otherwise `[channels, samples]`.

    Raises:
        ValueError: The file is truncated, corrupt, too long or not audio.
    """
    blocks = []
    frame_count = 0
    for block, file_rate in _read_blocks(data):
        blocks.append(block)
        frame_count += len(block)
        if seconds is not None and frame_count >= seconds * file_rate:
            frame_count = int(seconds * file_rate)
            break
    samples = (blocks[0] if len(blocks) == 1 else np.concatenate(blocks))[:frame_count]
    if mono:
        channels = list(samples.T)
        samples = channels[0] if len(channels) == 1 else sum(channels[1:], channels[0]) / len(channels)
    if file_rate != sample_rate:
        _validate_sample_count(samples.size * sample_rate / file_rate)
        samples = soxr.resample(samples, file_rate, sample_rate)
    return np.ascontiguousarray(samples.T)


def measure_audio(data: bytes) -> Measurements:
    """Decode all of a recording, without keeping its samples.

    Args:
        data: The file's bytes.

    Returns:
        `duration` in seconds, `sample_rate` and `channels`.

    Raises:
        ValueError: The file is truncated, corrupt, too long or not audio.
    """
    shapes = [(*samples.shape, sample_rate) for samples, sample_rate in _read_blocks(data)]
    _, channel_count, sample_rate = shapes[0]
    duration = sum(frame_count for frame_count, _, _ in shapes) / sample_rate
    return {"duration": duration, "sample_rate": sample_rate, "channels": channel_count}


def encode_mp3(samples: Samples, sample_rate: int) -> bytes:
    """Return samples encoded as an MP3 file.

    Args:
        samples: `[frames]` or `[frames, channels]`. They are clipped to the range -1 to 1.
        sample_rate: Their rate in Hz.
    """
    file = io.BytesIO()
    soundfile.write(file, np.nan_to_num(samples).clip(-1, 1), sample_rate, format="MP3")
    return file.getvalue()


def _read_blocks(data: bytes) -> Iterator[Block]:
    """Yield one or more blocks of the same rate and channel count, from all concatenated streams."""
    if detect_media_type(data) not in ("audio", "video"):
        raise ValueError(f"it is not a valid audio file: it begins with {data[:16]!r}")
    first_format = None
    sample_count = 0
    for samples, sample_rate in _read_streams(data):
        block_format = f"{sample_rate} Hz with channels={samples.shape[1]}"
        first_format = first_format or block_format
        if block_format != first_format:
            raise ValueError(
                f"it changes from {first_format} to {block_format}. Split it into separate files"
            )
        sample_count += samples.size
        _validate_sample_count(sample_count)
        yield samples, sample_rate
    if first_format is None:
        raise ValueError("it has no decodable audio")


def _read_streams(data: bytes) -> Iterator[Block]:
    has_exact_mp3_length = is_mp3(data)
    streams = split_mp3(data) if has_exact_mp3_length else _split_streams(data)
    for stream in streams:
        validate_not_truncated(stream)
        recording = _open_with_libsndfile(stream)
        if recording is None:
            yield from read_with_ffmpeg(stream)
            continue
        with recording:
            if recording.subtype.startswith("MPEG") and not has_exact_mp3_length:
                yield from read_with_ffmpeg(stream)  # libsndfile would stop at its estimate of the length.
            elif not recording.frames:  # The header may be unfinished, in which case FFmpeg reads to the end.
                yield from recording.read_blocks()
                yield from read_with_ffmpeg(stream, ignore_length=True)
            else:
                try:
                    yield from recording.read_blocks()
                except soundfile.LibsndfileError as error:
                    raise ValueError(
                        f"it is not a valid audio file ({error.error_string.rstrip('.')})"
                    ) from None


def _split_streams(data: bytes) -> list[bytes]:
    data = data[skip_id3_tags(data, 0) :]
    if data.startswith(b"OggS"):
        return split_ogg(data)
    if data.startswith(b"fLaC"):
        starts = [match.start() for match in _FLAC_START.finditer(data)] or [0]
        return [data[start:end] for start, end in pairwise([*starts, len(data)])]
    return [data]


def _open_with_libsndfile(data: bytes) -> _Recording | None:
    """Return None if libsndfile cannot open `data`.

    It reads from a `memfd`, since a Python file object would need the GIL for each small read.
    """
    with open(create_memory_file("shardmill-audio"), "w+b", buffering=0) as memory_file:
        memory_file.write(data)
        memory_file.seek(0)
        try:
            return _Recording(os.dup(memory_file.fileno()))
        except soundfile.LibsndfileError:
            return None


def _validate_sample_count(sample_count: float) -> None:
    if sample_count > MAX_SAMPLES:
        raise ValueError(f"it would have {sample_count:,.0f} samples, and the limit is {MAX_SAMPLES:,}")
