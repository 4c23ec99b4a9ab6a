"""Images, audio and video in the report. Each is re-encoded, so that the page holds only small previews."""

import base64
import io
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image

from shardmill.media.files import detect_media_type, get_file_bytes
from shardmill.media.images import decode_rgb
lazy from shardmill.media.audio import decode_audio, encode_mp3
lazy from shardmill.media.video import Video

_THUMBNAIL_PIXELS = 192
_VIDEO_FRAME_COUNT = 4
_MAX_LIST_ITEMS = 4
_MAX_AUDIO_SECONDS = 15
_AUDIO_SAMPLE_RATE = 24_000


class MediaElement(NamedTuple):
    """An `<img>` or `<audio>` element of the report.

    Attributes:
        media_type: "image", "audio" or "video frame".
        data_url: The encoded preview, as a `data:` URL.
    """

    media_type: str
    data_url: str


def render_media_elements(value: Any) -> list[MediaElement]:
    """Render previews of a cell's media.

    Args:
        value: The cell's Python value. Of a list, only the first few items are rendered.

    Returns:
        One element for an image or an audio file, and several for a video. There are none for any other
        value, or for a file that cannot be decoded with the installed libraries.
    """
    if isinstance(value, list):
        return [element for item in value[:_MAX_LIST_ITEMS] for element in render_media_elements(item)]
    data = get_file_bytes(value)
    if not isinstance(data, bytes):
        return []
    media_type = detect_media_type(data)
    if media_type is None:
        return []
    # A video container, such as that of an M4A file, may hold only audio.
    renderers = {"image": [_render_image], "audio": [_render_audio], "video": [_render_video, _render_audio]}
    for render in renderers[media_type]:
        with suppress(Exception):  # Each decoder raises its own exception types.
            return render(data)
    return []


def _render_image(data: bytes) -> list[MediaElement]:
    return [MediaElement("image", _encode_thumbnail(decode_rgb(data, _THUMBNAIL_PIXELS)))]


def _render_audio(data: bytes) -> list[MediaElement]:
    samples = decode_audio(data, _AUDIO_SAMPLE_RATE, True, _MAX_AUDIO_SECONDS)
    return [MediaElement("audio", _encode_data_url("audio/mpeg", encode_mp3(samples, _AUDIO_SAMPLE_RATE)))]


def _render_video(data: bytes) -> list[MediaElement]:
    video = Video(data)
    frame_count = len(video.frame_times)
    frame_indices = {frame_count * index // _VIDEO_FRAME_COUNT for index in range(_VIDEO_FRAME_COUNT)}
    frames = video.decode_frames(sorted(frame_indices))
    return [MediaElement("video frame", _encode_thumbnail(Image.fromarray(pixels))) for pixels in frames]


def _encode_thumbnail(image: Image.Image) -> str:
    file = io.BytesIO()
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    image.save(file, "WEBP")
    return _encode_data_url("image/webp", file.getvalue())


def _encode_data_url(mime_type: str, data: bytes) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(data).decode()}"
