"""Small images, recordings and videos for tests."""

import io
from fractions import Fraction

import av
import numpy as np
import soundfile
from PIL import ExifTags, Image


def encode_image(image, file_format, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, file_format, **options)
    return file.getvalue()


def make_solid_jpeg(shade=0, size=(16, 12)):
    return encode_image(Image.new("RGB", size, (shade,) * 3), "JPEG")


def make_pixels(width, height, seed=0):
    """Return RGB pixels with detail at every scale."""
    random, pixels = np.random.default_rng(seed), np.full((height, width, 3), 128.0)
    for cell, strength, channels in ((64, 0.6, 3), (8, 0.3, 1), (1, 0.3, 1)):
        noise = random.integers(256, size=(height // cell + 1, width // cell + 1, 3), dtype=np.uint8)
        layer = np.asarray(Image.fromarray(noise).resize((width, height)), float)
        pixels += strength * (layer[..., :channels] - 128)
    return pixels.clip(0, 255).astype(np.uint8)


def make_tone(seconds, rate=16000, file_format="WAV", pitches=(440,), **options):
    """Encode a sine wave, with a channel for each of `pitches`."""
    file, times = io.BytesIO(), np.arange(round(seconds * rate)) / rate
    soundfile.write(
        file, 0.5 * np.sin(2 * np.pi * times[:, None] * pitches), rate, format=file_format, **options
    )
    return file.getvalue()


def make_video(frames=40, container="mp4", codec="libx264", rotation=0, muxing=None, **options):
    """Encode a moving pattern at 10 frames a second. A corner's brightness gives the frame index."""
    file, background = io.BytesIO(), make_pixels(64 + frames, 48)
    with av.open(file, "w", format=container, options=muxing or {}) as output:
        stream = output.add_stream(codec, 10, options)
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = 64, 48, "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame_index in range(frames):
            pixels = background[:, frame_index : frame_index + 64].copy()
            pixels[:16, :16] = 5 * frame_index
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = frame_index, Fraction(1, 10)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def make_exif(orientation, byte_order="<"):
    exif = Image.Exif()
    exif.endian = byte_order
    exif[ExifTags.Base.Make] = "A camera"
    exif[ExifTags.Base.Orientation] = orientation
    return exif


class _Pipe:
    """An output that cannot seek, so that a muxer cannot complete its header."""

    def __init__(self, file):
        self.write = file.write


def encode_audio(samples, sample_rate, container, codec, is_piped=False, **muxer_options):
    """Encode float32 `samples` of `[channels, frames]` with FFmpeg."""
    file, layout = io.BytesIO(), {1: "mono", 2: "stereo"}[len(samples)]
    with av.open(_Pipe(file) if is_piped else file, "w", format=container, options=muxer_options) as output:
        stream = output.add_stream(codec, sample_rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate, frame.pts = sample_rate, 0
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def encode_video(frames_by_millisecond, container="mp4", pixel_aspect_ratio=1, **display_options):
    """Encode RGB frames as H.264. `display_options` are those of PyAV's `set_display_rotation`."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream("libx264", 25, {"g": "6"})
        stream.cctx.height, stream.cctx.width, _ = frames_by_millisecond[0].shape
        stream.cctx.time_base = Fraction(1, 1000)
        stream.cctx.sample_aspect_ratio = Fraction(pixel_aspect_ratio)
        if display_options:
            stream.set_display_rotation(display_options.pop("degrees"), **display_options)
        for millisecond, pixels in frames_by_millisecond.items():
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = millisecond, Fraction(1, 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()
