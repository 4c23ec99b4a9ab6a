"""Decode audio that libsndfile does not read, such as AAC and the audio stream of a video, with PyAV."""

import io
from collections.abc import Iterator
from itertools import chain
from typing import Any

from numpy.typing import NDArray

from shardmill.errors import needs_extra

with needs_extra("audio"):
    import av

_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,au,caf,nistsphere,flac,mp3,ogg,aac,mov,matroska,avi",
    "threads": "1",
}
"""Other containers, such as playlists, would make FFmpeg open the files and URLs that they name."""
_BLOCK_FRAMES = 2**16


def read_with_ffmpeg(data: bytes, ignore_length: bool = False) -> Iterator[tuple[NDArray[Any], int]]:
    """Decode the first audio stream.

    Args:
        data: The file's bytes.
        ignore_length: Whether to read a WAV file to its end, whatever size its header states.

    Yields:
        Blocks of float32 samples of `[frames, channels]`, each with its sample rate.

    Raises:
        ValueError: There is no audio stream, or a part of it does not decode.
    """
    options = _OPTIONS | {"ignore_length": str(int(ignore_length))}
    try:
        with av.open(io.BytesIO(data), "r", options=options) as container:
            if not container.streams.audio:
                raise ValueError("it has no audio stream")
            converter = av.AudioResampler("flt", frame_size=_BLOCK_FRAMES, threads=1)
            for frame in chain(container.decode(audio=0), [None]):
                for block in converter.resample(frame):
                    yield block.to_ndarray().reshape(block.samples, -1), block.sample_rate
    except av.FFmpegError as error:
        raise ValueError(f"it is not a valid audio file ({error.strerror})") from None
