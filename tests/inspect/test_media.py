"""The report's thumbnails and audio clips."""

import base64
import io

import numpy as np
from PIL import Image

from shardmill.inspect.media import render_media_elements
from tests.support.media import encode_audio, encode_image, make_exif


def test_thumbnail_applies_the_exif_orientation():
    pixels = np.zeros((200, 800), np.uint8)
    pixels[:, :400] = 255
    [element] = render_media_elements(encode_image(pixels, "JPEG", exif=make_exif(6)))
    thumbnail = Image.open(io.BytesIO(base64.b64decode(element.data_url.partition("base64,")[2]))).convert(
        "L"
    )
    assert thumbnail.size == (48, 192)
    assert thumbnail.getpixel((24, 10)) > 127 > thumbnail.getpixel((24, 180))


def test_m4a_is_rendered_as_audio_and_avif_as_an_image():
    m4a = encode_audio(np.zeros((1, 8000), np.float32), 16000, "ipod", "aac")
    avif = encode_image(Image.new("RGB", (8, 8)), "AVIF")
    assert [element.media_type for element in render_media_elements([m4a, avif])] == ["audio", "image"]
