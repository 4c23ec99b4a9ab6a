"""`resize`: its modes, what it preserves, and the columns that it adds."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from shardmill.errors import UsageError
from tests.support.effort import get_repeat_count
from tests.support.media import encode_image, make_exif, make_pixels, make_solid_jpeg
from tests.tasks.row_processing import get_kept_rows, get_rejected_positions, make_settings, process_rows

pytestmark = pytest.mark.integration

CASE_COUNT = get_repeat_count(4, 100)
ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
MAX_MEAN_LOSSY_ERROR = 6
"""Empirical, for quality 90 on `make_pixels`."""
LOSSLESS_MODES = {
    "PNG": ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"],
    "WEBP": ["RGB", "RGBA"],
    "GIF": ["P"],
    "BMP": ["1", "L", "P", "RGB"],
    "TIFF": ["1", "L", "P", "RGB", "RGBA", "CMYK", "I;16", "I;16B", "I", "F"],
}
LOSSLESS_ENCODINGS = [(file_format, mode) for file_format, modes in LOSSLESS_MODES.items() for mode in modes]


def resize_file(data, size, mode=None):
    result = process_rows({"image": [data]}, resize={"image": {"size": size, "mode": mode}})
    assert not result.rejects
    return Image.open(io.BytesIO(get_kept_rows(result)[0]["image"]))


def make_image(mode, seed):
    """Return an image of 3:2, which has more than 128 values in each mode that can hold them."""
    pixels = np.random.default_rng(seed).integers(256, size=(60, 90, 4), dtype=np.uint8)
    if mode.startswith("I") or mode == "F":
        dtype = {"I;16": "<u2", "I;16B": ">u2", "I": "i4", "F": "f4"}[mode]
        return Image.fromarray((pixels[..., 0] * np.int32(199)).astype(dtype))
    return Image.fromarray(pixels if mode.endswith("A") else pixels[..., :3]).convert(mode)


def test_resize_shrinks_the_shorter_side_and_never_enlarges():
    files = [
        encode_image(make_pixels(300, 200), "JPEG", exif=make_exif(6)),
        make_solid_jpeg(),
        None,
        b"<html>",
    ]
    rules = {"jpg": {"image": True, "store": "width"}}
    result = process_rows(
        {"jpg": files, "pages": [[{"bytes": files[0]}]] * 4}, resize={"jpg;pages": 40}, columns=rules
    )
    large, small, null = get_kept_rows(result)
    assert (large["width"], small["jpg"], null["jpg"], get_rejected_positions(result)) == (
        40,
        make_solid_jpeg(),
        None,
        [4],
    )
    assert large["pages"] == [{"bytes": large["jpg"]}]
    image = Image.open(io.BytesIO(large["jpg"]))
    assert (image.format, image.size, dict(image.getexif())) == ("JPEG", (60, 40), {274: 6})
    expected = Image.fromarray(make_pixels(300, 200)).resize((60, 40))
    assert np.abs(np.asarray(image, int) - expected).mean() < MAX_MEAN_LOSSY_ERROR


def test_original_upright_size_is_stored_and_survives_a_second_resize():
    photo = encode_image(make_pixels(120, 90), "JPEG", exif=make_exif(8))
    columns = {"jpg": [photo, make_solid_jpeg(), None], "pages": [[photo, make_solid_jpeg()], [], None]}
    rows = get_kept_rows(process_rows(columns, resize={"jpg;pages": 30}))
    for resized_rows in (rows, get_kept_rows(process_rows(rows, resize={"jpg": 8}))):
        sizes = [(row["jpg_original_width"], row["jpg_original_height"]) for row in resized_rows]
        assert sizes == [(90, 120), (16, 12), (None, None)]
    assert [row["pages_original_width"] for row in rows] == [[90, 16], [], None]


def test_file_that_can_be_lossless_requires_a_mode():
    pixels = make_pixels(60, 60)
    lossy_files = [encode_image(pixels, "JPEG"), encode_image(pixels, "WEBP", icc_profile=ICC_PROFILE)]
    other_files = [
        encode_image(pixels, file_format, lossless=True, icc_profile=ICC_PROFILE)
        for file_format in (*LOSSLESS_MODES, "AVIF")
    ]
    result = process_rows({"image": lossy_files + other_files}, resize={"image": 20})
    assert get_rejected_positions(result) == list(range(3, 9))
    assert all("{size: 20, mode: raw}" in reject.detail for reject in result.rejects)


@pytest.mark.parametrize("setting", [0, "large", {"mode": "raw"}, {"size": 8, "mode": "nearest"}])
def test_invalid_setting_raises(setting):
    with pytest.raises(UsageError, match=r"resize\.png"):
        make_settings(resize={"png": setting})


@pytest.mark.parametrize(
    ("file_format", "mode"), [*LOSSLESS_ENCODINGS, ("JPEG", "L"), ("JPEG", "CMYK"), ("AVIF", "RGB")]
)
def test_raw_mode_takes_the_nearest_pixel(file_format, mode):
    for seed in range(CASE_COUNT):
        data = encode_image(make_image(mode, seed), file_format, lossless=True, exact=True)
        original, resized = Image.open(io.BytesIO(data)), resize_file(data, 20, "raw")
        assert np.array_equal(resized, np.asarray(original)[1::3, 1::3])
        assert resized.getpalette() == original.getpalette()
        assert resized.format == file_format or file_format not in LOSSLESS_MODES


@pytest.mark.parametrize(("file_format", "mode"), LOSSLESS_ENCODINGS)
def test_rgb_mode_matches_pillow_without_loss(file_format, mode):
    """The colours are compared without alpha, which the decoder drops."""
    compared_mode = {"1": "L", "LA": "L", "P": "RGB", "RGBA": "RGB", "I;16": "I", "I;16B": "I"}.get(
        mode, mode
    )
    for seed in range(CASE_COUNT):
        data = encode_image(make_image(mode, seed), file_format, lossless=True, exact=True)
        expected = Image.open(io.BytesIO(data)).convert(compared_mode)
        for size in [(30, 60), (30, 20)]:  # Pillow's two passes. With 16 bits, each clips the overshoot.
            expected = expected.resize(size)
            if mode.startswith("I;16"):
                expected = Image.fromarray(np.asarray(expected).clip(0, 65535))
        assert np.array_equal(resize_file(data, 20, "rgb").convert(compared_mode), expected)


def test_rgb_mode_keeps_thin_lines():
    line_art = np.full((128, 128), 255, np.uint8)
    line_art[::16] = 0
    resized = resize_file(encode_image(Image.fromarray(line_art).convert("1"), "PNG"), 32, "rgb")
    assert np.mean(resized) == pytest.approx(line_art.mean(), rel=0.02)  # Bicubic overshoot is clipped.


@pytest.mark.parametrize("mode", ["rgb", "raw"])
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_profile_and_orientation_are_preserved(file_format, mode):
    data = encode_image(make_pixels(90, 60), file_format, icc_profile=ICC_PROFILE, exif=make_exif(6))
    resized = resize_file(data, 20, mode)
    assert resized.info["icc_profile"] == ICC_PROFILE
    resampling = Image.Resampling.NEAREST if mode == "raw" else Image.Resampling.BICUBIC
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).resize((20, 30), resampling)
    assert np.abs(np.asarray(ImageOps.exif_transpose(resized), int) - expected).mean() < MAX_MEAN_LOSSY_ERROR


def test_png_gamma_is_preserved():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", (100_000).to_bytes(4))
    assert resize_file(encode_image(make_pixels(30, 30), "PNG", pnginfo=chunks), 10, "rgb").info["gamma"] == 1


@pytest.mark.parametrize("mode", ["rgb", "raw"])
def test_transparent_white_stays_white_and_transparent(mode):
    palette_image = Image.new("P", (30, 30), 1)
    palette_image.putpalette([0, 0, 0, 255, 255, 255])
    for data in [
        encode_image(Image.new("RGBA", (30, 30), (255, 255, 255, 0)), "PNG"),
        encode_image(Image.new("RGB", (30, 30), "white"), "PNG", transparency=(255, 255, 255)),
        encode_image(palette_image, "PNG", transparency=1),
        encode_image(palette_image, "GIF", transparency=1),
    ]:
        assert resize_file(data, 10, mode).convert("RGBA").getcolors() == [(100, (255, 255, 255, 0))]
