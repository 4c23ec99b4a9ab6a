"""Decode video with PyAV. All packets are demuxed, which is cheap, and only those required are decoded."""

import io
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import needs_extra
from shardmill.media.files import Measurements, validate_not_truncated

with needs_extra("video"):
    import av
    from av.video.reformatter import VideoReformatter

MAX_FRAME_PIXELS = 8192**2
MAX_FRAMES = 2_000_000

_DEFAULT_FRAME_RATE = 25
_OPTIONS = {"format_whitelist": "mov,matroska,avi", "max_pixels": str(MAX_FRAME_PIXELS), "threads": "1"}
"""Other containers, such as playlists, would make FFmpeg open the files and URLs that they name."""


class Video:
    """The frames of a file's first video stream, indexed in presentation order.

    Args:
        data: The file's bytes.

    Raises:
        ValueError: If the file is truncated, is not a supported video, or exceeds a limit.

    Attributes:
        frame_times: The presentation time of each frame, in seconds from the first.
        duration: The time in seconds at which the last frame ends.
    """

    def __init__(self, data: bytes) -> None:
        self._container = _open_container(data)
        stream = self._container.streams.video[0]
        self._codec = stream.cctx
        self._stored_size = self._codec.width, self._codec.height
        self._display_matrix = self._codec.coded_side_data.get("display_matrix")
        self._pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
        if self._codec.width * self._codec.height * max(1, self._pixel_aspect_ratio) > MAX_FRAME_PIXELS:
            raise ValueError(f"its dimensions exceed the limit of {MAX_FRAME_PIXELS:,} pixels in a frame")
        self._codec.thread_count = 1
        self._codec.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        self._reformatter = VideoReformatter()

        packets = islice(self._container.demux(stream), MAX_FRAMES + 2)
        self._packets = [packet for packet in packets if packet.size]
        if not 0 < len(self._packets) <= MAX_FRAMES:
            raise ValueError(f"it has no frames, or more than the limit of {MAX_FRAMES:,}")
        self._timestamps: list[Any] = [packet.pts for packet in self._packets]
        # AVI stores no timestamps. FFmpeg's estimates are wrong if frames are stored out of order.
        are_estimated = self._container.format.name == "avi" and self._codec.has_b_frames
        are_unique = len({*self._timestamps} - {None}) == len(self._timestamps)
        self._has_timestamps = are_unique and not are_estimated

        self._packet_indices = [index for index, packet in enumerate(self._packets) if not packet.is_discard]
        """For each frame, the index of its packet."""
        if self._has_timestamps:
            self._packet_indices.sort(key=self._timestamps.__getitem__)
        self.frame_times, self.duration = self._compute_timing(stream)

    def decode_frames(self, frame_indices: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        """Decode selected frames.

        Args:
            frame_indices: Indices into `frame_times`, in ascending order. They may repeat.

        Yields:
            For each index, RGB pixels of `[height, width, 3]`, scaled and rotated as a player displays them.

        Raises:
            ValueError: If the frames do not decode.
        """
        yielded_count = 0
        if self._has_timestamps:
            timestamps = [self._timestamps[self._packet_indices[index]] for index in frame_indices]
            for frame in self._decode_from_keyframes(frame_indices):
                while yielded_count < len(timestamps) and frame.pts == timestamps[yielded_count]:
                    yield self._convert_frame(frame)
                    yielded_count += 1
        if yielded_count < len(frame_indices):  # The packets do not map to frames one to one.
            yield from map(self._convert_frame, self._decode_sequentially(frame_indices[yielded_count:]))

    def measure(self) -> Measurements:
        """Decode every frame.

        Returns:
            `duration` in seconds, `frames`, `fps`, and the displayed `width` and `height`.

        Raises:
            ValueError: If a packet does not decode.
        """
        [last_frame] = self._decode_sequentially([len(self._packets)])
        height, width, _ = self._convert_frame(last_frame).shape
        frame_count = len(self.frame_times)
        return {
            "duration": self.duration,
            "frames": frame_count,
            "fps": frame_count / self.duration,
            "width": width,
            "height": height,
        }

    def _compute_timing(self, stream: av.VideoStream) -> tuple[NDArray[Any], float]:
        """Return `frame_times` and `duration`."""
        interval = 1 / float(stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE)
        frame_times: NDArray[Any] = np.arange(len(self._packet_indices)) * interval
        if self._has_timestamps:
            ticks = np.array([self._timestamps[index] for index in self._packet_indices])
            tick_seconds = float(stream.time_base or 0)
            frame_times = (ticks - ticks[0]) * tick_seconds
            # With a variable frame rate, the last frame's duration differs from the average.
            last_duration = (self._packets[self._packet_indices[-1]].duration or 0) * tick_seconds
            if last_duration and abs(last_duration - interval) > tick_seconds:
                interval = last_duration
        return frame_times, float(frame_times[-1]) + interval

    def _decode_from_keyframes(self, frame_indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        """Yield the requested frames and others on the way. For H.264, skip other non-reference frames."""
        requested_packets = {self._packet_indices[index] for index in frame_indices}
        can_skip = self._codec.name == "h264"
        for packet_range in self._find_packet_ranges(requested_packets):
            for packet_index in packet_range:
                is_skippable = can_skip and packet_index not in requested_packets
                self._codec.skip_frame = "NONREF" if is_skippable else "DEFAULT"
                yield from self._codec.decode(self._packets[packet_index])
            yield from self._codec.decode(None)
            self._codec.flush_buffers()

    def _find_packet_ranges(self, requested_packets: set[int]) -> list[range]:
        """Return disjoint ranges of packets that each start at a keyframe, and cover the requested ones."""
        keyframes = [0, *(index for index, packet in enumerate(self._packets) if packet.is_keyframe)]
        ranges: list[range] = []
        for packet_index in sorted(requested_packets):
            group_index = bisect_right(keyframes, packet_index) - 1
            # In an open group of pictures, a frame that precedes its keyframe references the previous group.
            if self._timestamps[packet_index] < self._timestamps[keyframes[group_index]]:
                group_index = max(0, group_index - 1)
            start = keyframes[group_index]
            while ranges and start <= ranges[-1].stop:
                start = min(start, ranges.pop().start)
            ranges.append(range(start, packet_index + 1))
        return ranges

    def _decode_sequentially(self, frame_indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        """Decode from the start, and yield the requested frames. An index past the end yields the last."""
        self._codec.skip_frame = "DEFAULT"
        frames = (frame for packet in (*self._packets, None) for frame in self._codec.decode(packet))
        latest_frame = None
        decoded_count = 0
        for frame_index in frame_indices:
            for frame in islice(frames, frame_index + 1 - decoded_count):
                latest_frame = frame
                decoded_count += 1
            if latest_frame is None:
                raise ValueError("it has no decodable frame")
            yield latest_frame

    def _convert_frame(self, frame: av.VideoFrame) -> NDArray[np.uint8]:
        """Scale to the stream's initial size with square pixels, and apply the display matrix."""
        stored_width, height = self._stored_size
        width = max(1, round(stored_width * self._pixel_aspect_ratio))
        pixels: Any = self._reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
        return _apply_display_matrix(pixels, self._display_matrix) if self._display_matrix else pixels


def _open_container(data: bytes) -> av.container.InputContainer:
    validate_not_truncated(data)
    try:
        container = av.open(io.BytesIO(data), "r", options=_OPTIONS)
    except av.FFmpegError as error:
        raise ValueError(f"it is not a valid MP4, MOV, WebM, MKV or AVI file ({error.strerror})") from None
    if not container.streams.video:
        raise ValueError("it has no video stream")
    return container


def _apply_display_matrix(pixels: NDArray[np.uint8], matrix: bytes) -> NDArray[np.uint8]:
    """Return a view that is mirrored, and rotated to the nearest multiple of 90 degrees.

    The matrix maps a stored pixel at (x, y) to (a * x + c * y, b * x + d * y).
    """
    a, b, _, c, d = struct.unpack_from("=5i", matrix)
    column_factor, row_factor = a, d
    if abs(b) > abs(a):
        pixels = pixels.swapaxes(0, 1)
        column_factor, row_factor = c, b
    row_step = -1 if row_factor < 0 else 1
    column_step = -1 if column_factor < 0 else 1
    return pixels[::row_step, ::column_step]
