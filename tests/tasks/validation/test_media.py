"""The rules for images, audio and video, and what they store."""

import io

import numpy as np
import pytest
from PIL import Image

from shardmill.errors import UsageError
from tests.support.media import encode_image, make_exif, make_pixels, make_solid_jpeg, make_tone, make_video
from tests.tasks.row_processing import get_kept_rows, get_rejected_positions, make_settings, process_rows


def test_audio_measurements_are_stored_and_visible_to_other_rules():
    flac = make_tone(1.5, 8000, "FLAC")
    rules = {"duration": {"max": 2}} | {
        name: {"audio": True, "store": ["duration", "sample_rate"]} for name in ("wav", "flac")
    }
    result = process_rows(
        {
            "wav": [make_tone(0.5), None, None, make_tone(3), None],
            "flac": [None, flac, flac[:-500], None, None],
        },
        columns=rules,
    )
    assert [(row["duration"], row["sample_rate"]) for row in get_kept_rows(result)] == [
        (0.5, 16000),
        (1.5, 8000),
        (None, None),
    ]
    assert [reject.reason for reject in result.rejects] == [
        '"flac" is no audio',
        '"duration" is out of range',
    ]


def test_video_is_decoded_and_measured():
    rule = {"video": True, "store": {"duration": "seconds", "frames": "n", "width": "width"}}
    result = process_rows(
        {"mp4": [make_video(20), make_video(20)[:2000], make_solid_jpeg(), make_video(5, rotation=90)]},
        columns={"mp4": rule},
    )
    assert [(row["seconds"], row["n"], row["width"]) for row in get_kept_rows(result)] == [
        (2, 20, 64),
        (0.5, 5, 48),
    ]
    assert get_rejected_positions(result) == [2, 3]


def test_store_requires_a_known_measurement_and_a_new_column():
    with pytest.raises(UsageError, match='would replace the column "width"'):
        process_rows(
            {"jpg": [make_solid_jpeg()], "width": [1]}, columns={"jpg": {"image": True, "store": "width"}}
        )
    with pytest.raises(UsageError, match="Choose from: width, height"):
        make_settings(columns={"jpg": {"image": True, "store": "duration"}})


def check_images(files):
    return process_rows({"image": files}, columns={"image": {"image": True, "store": ["width", "height"]}})


def test_stored_size_is_that_of_the_upright_image():
    files = [encode_image(make_pixels(30, 20), "JPEG", exif=make_exif(orientation)) for orientation in (3, 6)]
    assert [(row["width"], row["height"]) for row in get_kept_rows(check_images(files))] == [
        (30, 20),
        (20, 30),
    ]


def add_harmless_defects(data):
    """Return variants of a sequential JPEG that libjpeg warns of, or that have extra bytes."""
    scan_offset = data.index(b"\xff\xda")
    scan_end = scan_offset + 2 + int.from_bytes(data[scan_offset + 2 : scan_offset + 4])
    return [
        data.replace(b"JFIF\0\1", b"JFIF\0\7"),
        data[:scan_offset] + b"junk" + data[scan_offset:],
        data[: scan_end - 3] + bytes(3) + data[scan_end:],
        data[:-2] + bytes(100) + data[-2:],
        data + b"trailer",
    ]


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize(
    "options", [{}, {"optimize": True}, {"progressive": True}, {"restart_marker_rows": 1}, {"quality": 100}]
)
def test_jpeg_with_zeroed_scan_data_is_rejected(mode, options):
    data = encode_image(Image.fromarray(make_pixels(160, 120)).convert(mode), "JPEG", **options)
    cut_offsets = np.random.default_rng(0).integers(len(data) // 4, len(data) * 9 // 10, 5)
    damaged_files = [data[:offset].ljust(len(data) - 2, b"\0") + data[-2:] for offset in cut_offsets]
    assert get_rejected_positions(check_images([data, *damaged_files])) == [2, 3, 4, 5, 6]


def test_harmless_jpeg_defects_pass_and_do_not_hide_damage():
    data = encode_image(make_pixels(160, 120), "JPEG")
    assert not get_rejected_positions(check_images(add_harmless_defects(data)))
    damaged = data[: len(data) // 2].ljust(len(data) - 2, b"\0") + data[-2:]
    result = check_images(add_harmless_defects(damaged))
    assert ["Corrupt JPEG data" in reject.detail for reject in result.rejects] == [True] * 5


def test_jpeg_whose_valid_scan_data_ends_in_zeros_passes():
    pixels = make_pixels(160, 480)
    pixels[16:] = 0
    data = encode_image(pixels[..., 0], "JPEG", optimize=True, quality=5)
    assert bytes(100) in data[data.index(b"\xff\xda") :]
    assert not get_rejected_positions(check_images([data]))


def test_png_with_a_wrong_crc_is_rejected():
    data = encode_image(make_pixels(40, 30), "PNG")
    crc_offset = data.index(b"IEND") - 8
    assert get_rejected_positions(
        check_images([data, data[:crc_offset] + bytes(4) + data[crc_offset + 4 :]])
    ) == [2]


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
def test_truncated_or_invalid_image_is_rejected(file_format):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)).save(file, file_format)
    images = [file.getvalue(), file.getvalue()[:-300], b"<html>", b"", None]
    assert get_rejected_positions(process_rows({"x": images}, columns={"x": {"image": True}})) == [2, 3, 4]
    wrapped = [{"bytes": image, "path": "a"} for image in images[:2]]
    assert get_rejected_positions(process_rows({"x": wrapped}, columns={"x": {"image": True}})) == [2]
