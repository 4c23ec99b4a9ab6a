"""`DecodeVideo`: frame sampling, crops and invalid input."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
import torch

from shardmill.loaders import DecodeVideo
from shardmill.media import video
from tests.support.effort import get_repeat_count
from tests.support.media import encode_video, make_pixels, make_solid_jpeg, make_video

pytestmark = pytest.mark.integration

VIDEO_OPTIONS = {
    "h264": {"g": "12", "bf": "3", "b_strategy": "0"},
    "open groups": {"x264-params": "open-gop=1:keyint=10:bframes=3:b-adapt=0:scenecut=0"},
    "hevc": {"codec": "libx265", "x265-params": "keyint=12:log-level=none:pools=none"},
    "vp9": {"container": "webm", "codec": "libvpx-vp9", "g": "12", "deadline": "realtime"},
    "avi": {"container": "avi", "codec": "mpeg4", "g": "12"},
    "avi out of order": {"container": "avi", "g": "12", "bf": "3", "b_strategy": "0"},
    "fragments": {"g": "12", "muxing": {"movflags": "frag_keyframe+empty_moov"}},
}
CASE_COUNT = get_repeat_count(6, 40)


def decode_all_frames(data):
    with av.open(io.BytesIO(data)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return np.stack(frames).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("name", VIDEO_OPTIONS)
def test_sampled_frames_match_a_full_decode(name):
    data = make_video(**VIDEO_OPTIONS[name])
    all_frames = decode_all_frames(data)
    assert np.array_equal(DecodeVideo()(data), all_frames)
    assert np.array_equal(DecodeVideo(4)(data), all_frames[5::10])
    assert np.array_equal(DecodeVideo(fps=5)(data), all_frames[::2])
    assert np.array_equal(DecodeVideo(4, fps=10)(data), all_frames[18:22])
    assert np.array_equal(DecodeVideo(6, fps=1)(data), all_frames[[0, 10, 20, 30, 39, 39]])
    for frame_index in range(40):
        [pixels] = video.Video(data).decode_frames([frame_index])
        assert np.array_equal(pixels.transpose(2, 0, 1), all_frames[frame_index])


def test_only_the_required_packets_are_decoded():
    reader = video.Video(make_video(**VIDEO_OPTIONS["h264"]))
    packet_limit = 6  # Frames 24 to 30 are 7 packets from the keyframe on, and unused B-frames are skipped.
    assert 1 < len(list(reader._decode_from_keyframes([30]))) < packet_limit


def test_clip_frames_share_one_crop_and_the_start_depends_on_the_seed():
    data, options = make_video(), {"size": 16, "crop": "random", "flip": True}
    starts = set()
    for seed in range(8):
        all_frames = DecodeVideo(**options)(data, seed)
        clip = DecodeVideo(4, fps=10, start="random", **options)(data, seed)
        [start] = [
            frame_index
            for frame_index in range(37)
            if torch.equal(all_frames[frame_index : frame_index + 4], clip)
        ]
        starts.add(start)
    max_collisions = 4  # 8 seeds draw from 37 start frames, so most starts are distinct.
    assert len(starts) > 8 - max_collisions


def test_display_rotation_is_applied():
    assert np.array_equal(
        DecodeVideo(2)(make_video(4, rotation=90)), np.rot90(DecodeVideo(2)(make_video(4)), axes=(2, 3))
    )


def filter_with_ffmpeg(data, *filters):
    """Return `[frames, 3, height, width]` from a chain of FFmpeg's filters, each as `name=arguments`."""
    with av.open(io.BytesIO(data)) as container:
        graph = av.filter.Graph()
        source = graph.add_buffer(template=container.streams.video[0])
        nodes = [graph.add(*text.split("=", 1)) for text in ("format=rgb24", *filters, "buffersink")]
        graph.link_nodes(source, *nodes).configure()
        frames = []
        for frame in container.decode(video=0):
            graph.push(frame)
            frames.append(graph.pull().to_ndarray(format="rgb24"))
    return np.stack(frames).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("flip", ["null", "hflip", "vflip"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_matches_ffmpeg_filters(degrees, flip, container):
    frames = {0: make_pixels(32, 16), 40: make_pixels(32, 16, 1)}
    data = encode_video(frames, container, degrees=degrees, hflip=flip == "hflip", vflip=flip == "vflip")
    expected = filter_with_ffmpeg(data, *["transpose=cclock"] * (degrees // 90), flip)
    assert np.array_equal(DecodeVideo()(data), expected)


@pytest.mark.parametrize(
    ("ratio", "degrees", "shape"), [(2, 0, (32, 128)), (Fraction(3, 4), 0, (32, 48)), (2, 90, (128, 32))]
)
def test_pixels_are_made_square(ratio, degrees, shape):
    gradient = np.linspace(0, 255, 64).astype(np.uint8)[None, :, None].repeat(32, 0).repeat(3, 2)
    data = encode_video({0: gradient, 40: gradient}, pixel_aspect_ratio=ratio, degrees=degrees)
    expected = filter_with_ffmpeg(data, f"scale=iw*{ratio}:ih", *["transpose=cclock"] * (degrees // 90))
    actual, facts = DecodeVideo()(data), video.Video(data).measure()
    assert actual.shape[2:] == (facts["height"], facts["width"]) == shape
    max_error = 4  # One step of the gradient: the two scale with different filters.
    assert np.abs(actual.int().numpy() - expected).max() <= max_error


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_frames_are_those_on_screen_at_even_times(container):
    for seed in range(CASE_COUNT):
        random = np.random.default_rng(seed)
        milliseconds = np.cumsum([0, *random.choice([20, 40, 1000], 20, p=[0.5, 0.3, 0.2])]).tolist()
        data = encode_video({time: make_pixels(16, 16, time) for time in milliseconds}, container)
        with av.open(io.BytesIO(data)) as reference:
            times = np.array([frame.time for frame in reference.decode(video=0)])
        duration, frame_count = video.Video(data).duration, int(random.integers(2, 12))
        assert times[-1] < duration <= times[-1] + 1.001  # No frame lasts over a second.
        sample_times = (np.arange(frame_count) + 0.5) * duration / frame_count
        indices = [np.flatnonzero(times <= time + 0.001)[-1] for time in sample_times]
        assert np.array_equal(DecodeVideo(frame_count)(data), decode_all_frames(data)[indices]), f"{seed=}"


def test_frames_keep_the_initial_size_when_the_resolution_changes():
    file = io.BytesIO()
    with av.open(file, "w", format="avi") as output:
        stream = output.add_stream("mjpeg", 10, width=32, height=16, pix_fmt="yuvj420p")
        for index, size in enumerate([(32, 16), (64, 48)]):
            packet = av.Packet(make_solid_jpeg(200, size))
            packet.stream, packet.pts, packet.dts, packet.time_base = stream, index, index, Fraction(1, 10)
            output.mux(packet)
    frames = DecodeVideo()(file.getvalue())
    assert (frames.shape, frames.unique().tolist()) == ((2, 3, 16, 32), [200])


def test_corrupt_or_oversized_video_raises(monkeypatch, tmp_path):
    (tmp_path / "secret.mp4").write_bytes(make_video(4))
    webm = make_video(**VIDEO_OPTIONS["vp9"])
    cases = {
        make_video()[:3000]: "truncated",
        webm[:2000]: "truncated",
        webm[: len(webm) // 2].ljust(len(webm), b"\0"): "corrupt",
        f"ffconcat version 1.0\nfile {tmp_path}/secret.mp4\n".encode(): "not a valid MP4",
    }
    for data, cause in cases.items():
        with pytest.raises(ValueError, match=cause):
            DecodeVideo(2)(data)
    with pytest.raises(ValueError, match="over 4 GiB"):
        DecodeVideo(fps=1e6)(make_video(20))
    monkeypatch.setattr(video, "MAX_FRAME_PIXELS", 1000)
    with pytest.raises(ValueError, match="limit of 1,000 pixels"):
        DecodeVideo(2)(make_video(4))
