"""`DecodeAudio`: agreement with FFmpeg, resampling, missing lengths and invalid input."""

import io
from contextlib import suppress

import av
import numpy as np
import pytest
import soundfile
import torch

from shardmill.loaders import DecodeAudio
from shardmill.media.audio import measure_audio
from tests.support.effort import get_repeat_count
from tests.support.media import encode_audio, make_tone, make_video

pytestmark = pytest.mark.integration

AUDIO_OPTIONS = {"WAV": {}, "FLAC": {}, "MP3": {}, "OGG": {"subtype": "OPUS"}}

# Empirical tolerances for lossy codecs. An aliased 11 kHz tone would add 0.25 in mono and 0.5 in stereo.
MAX_MONO_ERROR = 0.03
MAX_STEREO_ERROR = 0.06

CASE_COUNT = get_repeat_count(3, 30)
ENCODINGS = [
    ("wav", "pcm_s16le"),
    ("wav", "pcm_mulaw"),
    ("wav", "libmp3lame"),
    ("w64", "pcm_s24le"),
    ("aiff", "pcm_s16be"),
    ("au", "pcm_s16be"),
    ("caf", "alac"),
    ("flac", "flac"),
    ("mp2", "mp2"),
    ("mp3", "libmp3lame"),
    ("ogg", "libopus"),
    ("ogg", "flac"),
    ("adts", "aac"),
    ("ipod", "aac"),
    ("ipod", "alac"),
    ("webm", "libopus"),
    ("matroska", "flac"),
]
MAX_DECODER_ERROR = 0.01
"""Empirical: Opus decoders are not bit-exact. A shift by one sample gives over 0.05 on these signals."""
MP3_DECODER_DELAY = 529
"""libsndfile drops this many leading samples of an MP3 without a Xing frame, and FFmpeg keeps them."""


def make_signal(random, sample_rate, channel_count):
    times = np.arange(random.integers(sample_rate // 4, sample_rate)) / sample_rate
    return 0.4 * np.sin(2 * np.pi * random.uniform(1000, 2000, (channel_count, 1)) * times).astype(np.float32)


def decode_with_ffmpeg(data):
    """Return `[channels, samples]`. Like the `ffmpeg` program, it skips packets that hold a tag."""
    blocks, converter = [], av.AudioResampler("fltp")
    with av.open(io.BytesIO(data)) as container:
        for packet in container.demux(audio=0):
            with suppress(av.InvalidDataError):
                blocks += [converter.resample(frame)[0].to_ndarray() for frame in packet.decode()]
    return np.concatenate(blocks, axis=1)


@pytest.mark.parametrize(("container", "codec"), ENCODINGS)
def test_samples_and_duration_match_ffmpeg(container, codec):
    for seed in range(CASE_COUNT):
        random = np.random.default_rng(seed)
        sample_rate = 48000 if codec == "libopus" else int(random.choice([16000, 22050, 44100, 48000]))
        channel_count = int(random.integers(1, 3))
        data = encode_audio(make_signal(random, sample_rate, channel_count), sample_rate, container, codec)
        expected = decode_with_ffmpeg(data)
        actual = DecodeAudio(sample_rate, mono=False)(data)
        np.testing.assert_allclose(actual, expected, atol=MAX_DECODER_ERROR, err_msg=f"{seed=}")
        assert measure_audio(data) == {
            "duration": expected.shape[1] / sample_rate,
            "sample_rate": sample_rate,
            "channels": channel_count,
        }


@pytest.mark.parametrize("sample_rate", [8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000])
def test_piped_mp3_matches_ffmpeg_at_every_sample_rate(sample_rate):
    for channel_count in (1, 2):
        signal = make_signal(np.random.default_rng(0), sample_rate, channel_count)
        data = encode_audio(signal, sample_rate, "mp3", "libmp3lame", is_piped=True)
        actual, expected = DecodeAudio(sample_rate, mono=False)(data), decode_with_ffmpeg(data)
        np.testing.assert_allclose(actual, expected[:, MP3_DECODER_DELAY:], atol=MAX_DECODER_ERROR)


@pytest.mark.parametrize(
    ("file_format", "subtype"), [("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", None), ("FLAC", None)]
)
def test_concatenated_streams_decode_completely(file_format, subtype):
    parts = [make_tone(seconds, file_format=file_format, subtype=subtype) for seconds in (0.5, 1.25, 0.25)]
    expected = torch.cat([DecodeAudio(16000)(part) for part in parts])
    assert len(expected) == 2 * 16000
    for tag in (b"", b"TAG" + bytes(125)):
        data = tag.join(parts) + tag
        assert torch.equal(DecodeAudio(16000)(data), expected)
        assert measure_audio(data)["duration"] == 2
    with pytest.raises(ValueError, match=r"changes from 16000 Hz .* to 8000 Hz"):
        measure_audio(parts[0] + make_tone(1, 8000, file_format, subtype=subtype))


def test_mp3s_with_and_without_a_length_decode_completely_in_any_order():
    for seed in range(4 * CASE_COUNT):
        random = np.random.default_rng(seed)
        signals = [make_signal(random, 16000, 1) for _ in range(3)]
        parts = [
            encode_audio(signal, 16000, "mp3", "libmp3lame", is_piped=random.integers(2))
            for signal in signals
        ]
        # An APE tag with a picture in it, whose bytes look like a frame header every few kilobytes.
        data = b"".join(parts) + b"APETAGEX" + random.bytes(50_000)
        min_count = sum(signal.size for signal in signals)
        max_count = sum(decode_with_ffmpeg(part).size for part in parts) + 3 * 4 * 576  # Untrimmed padding.
        assert min_count <= len(DecodeAudio(16000)(data)) <= max_count, f"{seed=}"


def test_wav_whose_sizes_are_zero_decodes_completely():
    wav, expected = make_tone(1), DecodeAudio(16000)(make_tone(1))
    assert torch.equal(DecodeAudio(16000)(wav[:4] + bytes(4) + wav[8:40] + bytes(4) + wav[44:]), expected)
    rf64 = encode_audio(expected.numpy()[None], 16000, "wav", "pcm_s16le", is_piped=True, rf64="always")
    assert torch.equal(DecodeAudio(16000)(rf64), expected)
    assert measure_audio(make_tone(0))["duration"] == 0


@pytest.mark.parametrize("file_format", ["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "MP3", "OGG"])
def test_truncated_audio_raises(file_format):
    data = make_tone(2, file_format=file_format)
    assert measure_audio(data)["duration"] == 2
    for fraction in (0.5, 0.7, 0.9):
        for decode in (measure_audio, DecodeAudio(16000)):
            with pytest.raises(ValueError, match="truncated"):
                decode(data[: int(fraction * len(data))])


def test_damaged_ogg_page_raises():
    data = make_tone(2, file_format="OGG")
    with pytest.raises(ValueError, match="fails its CRC"):
        measure_audio(data[:-100] + bytes(100))


def test_file_without_audio_raises(tmp_path):
    (tmp_path / "other.wav").write_bytes(make_tone(1))
    playlist = f"ffconcat version 1.0\nfile {tmp_path}/other.wav\n".encode()
    for data, cause in {
        make_video(2): "no audio stream",
        playlist: "not a valid audio file",
        b"ID3": "no complete",
    }.items():
        with pytest.raises(ValueError, match=cause):
            measure_audio(data)


@pytest.mark.parametrize("file_format", AUDIO_OPTIONS)
def test_audio_is_resampled_without_aliasing_and_downmixed_to_mono(file_format):
    data = make_tone(1, 48000, file_format, pitches=(440, 11000), **AUDIO_OPTIONS[file_format])
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)
    mono, stereo = DecodeAudio(16000)(data), DecodeAudio(16000, mono=False)(data)
    assert (mono.shape, stereo.shape, mono.dtype) == ((16000,), (2, 16000), torch.float32)
    assert np.abs(mono.numpy() - expected / 2)[500:-500].max() < MAX_MONO_ERROR
    assert np.abs(stereo.numpy() - [expected, 0 * expected])[:, 500:-500].max() < MAX_STEREO_ERROR


def test_audio_without_a_length_in_its_header_decodes_completely():
    data = make_tone(1, file_format="FLAC")
    assert torch.equal(DecodeAudio(16000)(data[:22] + bytes(20) + data[42:]), DecodeAudio(16000)(data))
    data = make_tone(1)
    streamed_data = data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]
    assert torch.equal(DecodeAudio(16000)(streamed_data), DecodeAudio(16000)(data))


@pytest.mark.parametrize("channel_count", [1, 2])
@pytest.mark.parametrize("sample_rate", [8000, 22050, 44100, 48000])
def test_variable_bit_rate_mp3_without_a_length_decodes_completely(sample_rate, channel_count):
    samples = np.zeros((3 * sample_rate, channel_count))
    samples[: sample_rate // 4] = np.random.default_rng(0).uniform(
        -0.5, 0.5, (sample_rate // 4, channel_count)
    )
    soundfile.write(file := io.BytesIO(), samples, sample_rate, format="MP3")
    data = file.getvalue()
    without_first_frame = data[data.index(data[:2], data.index(b"LAME")) :]
    max_estimated_seconds = 2.5  # The estimate from the first frame's bit rate must be too short.
    max_decoded_seconds = 3.3  # The 3 seconds of input, and the encoder's padding.
    assert soundfile.info(io.BytesIO(without_first_frame)).duration < max_estimated_seconds
    assert 3 <= len(DecodeAudio(sample_rate)(without_first_frame)) / sample_rate < max_decoded_seconds


def test_corrupt_or_oversized_audio_raises():
    wav, flac = make_tone(1), make_tone(1, file_format="FLAC")
    cases = {
        wav[:9000]: "truncated",
        flac[:-900]: "not a valid|truncated",
        b"<html>": "not a valid",
        flac[:21] + bytes([flac[21] | 15]) + flac[22:]: "the limit is",
        make_tone(100_000, rate=1): "the limit is",
    }
    for data, cause in cases.items():
        with pytest.raises(ValueError, match=cause):
            DecodeAudio(16000)(data)
