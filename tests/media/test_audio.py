"""Audio files that start with an ID3 tag. The loader's tests cover decoding in general."""

import pytest

from shardmill.media.audio import measure_audio
from shardmill.media.files import validate_not_truncated
from tests.support.media import make_tone

TITLE_FRAME = b"TIT2\0\0\0\2\0\0\3a"
TAG = b"ID3\4\0\0\0\0\0\x0c" + TITLE_FRAME
TAG_WITH_FOOTER = b"ID3\4\0\x10\0\0\0\x0c" + TITLE_FRAME + b"3DI\4\0\x10\0\0\0\x0c"


@pytest.mark.parametrize("tag", [TAG, TAG_WITH_FOOTER, TAG * 2], ids=["plain", "footer", "two"])
@pytest.mark.parametrize("file_format", ["WAV", "FLAC", "OGG", "MP3"])
def test_id3_tag_does_not_change_the_duration(file_format, tag):
    assert measure_audio(tag + make_tone(0.5, file_format=file_format))["duration"] == 0.5


@pytest.mark.parametrize("validate", [measure_audio, validate_not_truncated])
def test_truncated_wav_after_an_id3_tag_is_rejected(validate):
    with pytest.raises(ValueError, match="truncated"):
        validate(TAG + make_tone(0.5)[:5000])
