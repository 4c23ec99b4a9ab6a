"""`DecodeImage`: crops, quality and modes."""

import io
import struct
import zlib
from contextlib import suppress

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from shardmill.errors import ShardmillError
from shardmill.loaders import DecodeImage, StreamingDataLoader, StreamingDataset
from shardmill.loaders.decode.jpeg import decode_jpeg, may_have_orientation, parse_header
from shardmill.media.images import FORMATS, measure_image
from tests.support.datasets import publish_tables
from tests.support.effort import get_repeat_count
from tests.support.media import encode_image, make_exif, make_pixels
from tests.tasks.row_processing import get_kept_rows, process_rows

pytestmark = pytest.mark.integration

ORANGE = (250, 120, 10)
CASE_COUNT = get_repeat_count(25, 250)

# Tolerances for resampling and JPEG rounding. They are empirical: the decoder and the references use
# different filter implementations.
MIN_CROP_PSNR_DB = 36
MIN_RESIZE_PSNR_DB = 38
MAX_MEAN_COLOUR_ERROR = 4
MAX_PIXEL_ERROR = 6


def compute_psnr(actual, expected):
    return 10 * np.log10(255**2 / max(1e-9, ((np.asarray(actual, float) - expected) ** 2).mean()))


def to_channels_first(image):
    return np.atleast_3d(image).transpose(2, 0, 1)


@pytest.mark.parametrize("file_format", ["PNG", "JPEG"])
@pytest.mark.parametrize("size", [(60, 45), (125, 94), (170, 230), (700, 500)])
def test_crops_match_an_antialiased_resize(file_format, size):
    """The reference is Pillow's bilinear filter, which torchvision's antialiasing reproduces."""
    data = encode_image(make_pixels(*size), file_format, quality=95)
    decoder, image = DecodeImage(56, crop="random", flip=True), Image.open(io.BytesIO(data))
    for seed in range(12):
        crop = decoder.choose_crop(*size, seed)
        box = np.clip([crop.left, crop.top, crop.right, crop.bottom], 0, size * 2).tolist()
        expected = to_channels_first(image.resize((56, 56), Image.Resampling.BILINEAR, box))
        assert (
            compute_psnr(decoder(data, seed), expected[..., ::-1] if crop.is_flipped else expected)
            > MIN_CROP_PSNR_DB
        )


def test_resize_and_size_match_the_standard_evaluation_transform():
    pixels = make_pixels(500, 375)
    resized = torch.nn.functional.interpolate(
        torch.tensor(to_channels_first(pixels))[None], (256, 341), mode="bilinear", antialias=True
    )[0]
    assert (
        compute_psnr(
            DecodeImage(224, resize=256)(encode_image(pixels, "PNG")), resized[:, 16:240, 58:282].numpy()
        )
        > MIN_RESIZE_PSNR_DB
    )
    assert DecodeImage(resize=256)(encode_image(pixels, "PNG")).shape == resized.shape


@pytest.mark.parametrize("image_size", [(500, 375), (200, 500)])
def test_random_crop_distribution_matches_torchvision(image_size):
    generator, area = np.random.default_rng(0), image_size[0] * image_size[1]
    scales = generator.uniform(0.08, 1, 40_000)
    ratios = np.exp(generator.uniform(-1, 1, 40_000) * np.log(4 / 3))
    candidate_sizes = np.sqrt(scales * area * [ratios, 1 / ratios]).T
    crops = [DecodeImage(10, crop="random", flip=True).choose_crop(*image_size, seed) for seed in range(4000)]
    crop_sizes = np.array([(10 * crop.step_x, 10 * crop.step_y) for crop in crops])
    quantiles = [
        np.quantile(sizes, [0.1, 0.5, 0.9], axis=0)
        for sizes in (crop_sizes, candidate_sizes[(candidate_sizes <= image_size).all(1)])
    ]
    tolerance = 0.03  # Sampling error of 4,000 crops: about four standard deviations of the flip rate.
    assert quantiles[0] == pytest.approx(quantiles[1], rel=tolerance)
    assert np.mean([crop.is_flipped for crop in crops]) == pytest.approx(0.5, abs=tolerance)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 2**64 - 1), st.sampled_from([None, 9]))
def test_crop_is_inside_an_image_of_any_shape(width, height, seed, resize):
    decoder = DecodeImage((8, 6), crop="random", flip=True, resize=resize)
    crop = decoder.choose_crop(width, height, seed)
    rounding_error = 1e-6  # Crop coordinates are floats.
    assert min(crop.left, crop.top, width - crop.right, height - crop.bottom) > -rounding_error
    for file_format in ("JPEG", "PNG"):
        tensor = decoder(encode_image(Image.new("L", (width, height), 77), file_format), seed)
        assert (tensor.shape, tensor.unique().tolist()) == ((3, 8, 6), [77])


@pytest.mark.parametrize(
    "options",
    [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}, {"comment": b"\xff\xc0" * 9}],
)
def test_partial_jpeg_decode_matches_a_full_decode_down_to_the_crop_bottom(options):
    data = encode_image(make_pixels(120, 200), "JPEG", **options)
    full_image, heights = np.asarray(Image.open(io.BytesIO(data))), set()
    for seed in range(20):
        crop = DecodeImage(200, crop="random").choose_crop(120, 200, seed)
        partial_image, required_height = (
            decode_jpeg(data, parse_header(data), crop, False),
            int(crop.bottom) + 3,
        )
        assert np.array_equal(partial_image[:required_height], full_image[:required_height])
        heights.add(len(partial_image))
    max_partial_height = 150  # At least one decode must stop well before row 200.
    assert min(heights) < max_partial_height


def test_image_and_mask_share_a_crop_that_varies_with_row_and_epoch(tmp_path):
    labels = np.random.default_rng(0).integers(1, 9, (6, 8), np.uint8).repeat(40, 0).repeat(40, 1)
    mask = Image.fromarray(labels[::2, ::2]).convert("P")
    mask.putpalette(range(255, 0, -1))
    url = publish_tables(
        tmp_path,
        {"jpg": [encode_image(labels * 30, "JPEG", quality=95)] * 8, "png": [encode_image(mask, "PNG")] * 8},
    )
    crop_options = {"size": 64, "crop": "random", "flip": True}
    decode = {"jpg": DecodeImage(**crop_options, mode="gray"), "png": DecodeImage(**crop_options, mode="raw")}
    loader = StreamingDataLoader(StreamingDataset(url, decode=decode), 8)
    [first_epoch], [second_epoch] = list(loader), list(loader)
    assert set(first_epoch["png"].unique().tolist()) <= set(range(1, 9))
    min_agreement = 0.9  # Pixels on label boundaries differ, because only the image is interpolated.
    assert ((first_epoch["jpg"] / 30).round() == first_epoch["png"]).float().mean() > min_agreement
    assert len(torch.cat([first_epoch["png"], second_epoch["png"]]).unique(dim=0)) == 16


def test_raw_mode_preserves_every_value():
    pixels = np.random.default_rng(0).integers(2**16, size=(5, 7, 3), dtype=np.uint16)
    cases = [
        (pixels[..., 0], encode_image(pixels[..., 0], "PNG")),
        (pixels[..., 0] / np.float32(8), encode_image(pixels[..., 0] / np.float32(8), "TIFF")),
        (pixels[..., 0] % 2, encode_image(pixels[..., 0] % 2 == 1, "PNG")),
        (pixels, cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()),
    ]
    for values, data in cases:
        assert DecodeImage(mode="raw")(data).tolist() == to_channels_first(values).tolist()


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, file_format):
    data = encode_image(make_pixels(20, 12), file_format, exif=make_exif(orientation))
    expected = to_channels_first(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert np.array_equal(DecodeImage()(data), expected)
    assert np.array_equal(DecodeImage(mode="raw")(data), expected)
    assert file_format == "TIFF" or DecodeImage(exif=False)(data).shape == (3, 12, 20)


@pytest.mark.parametrize("file_format", FORMATS)
def test_pixels_and_measured_size_match_pillow(file_format):
    for seed in range(CASE_COUNT):
        random = np.random.default_rng(seed)
        modes = ["L", "RGB", "CMYK"] if file_format == "JPEG" else ["1", "L", "P", "RGB", "RGBA"]
        image = Image.fromarray(make_pixels(*random.integers(1, 50, 2), seed)).convert(random.choice(modes))
        orientation = int(random.integers(10))  # 0 and 9 are invalid.
        metadata = [
            {},
            {"exif": make_exif(orientation, "<")},
            {"exif": make_exif(orientation, ">")},
            {"xmp": f'<rdf:Description tiff:Orientation="{orientation}"/>'.encode()},
        ][random.integers(4)]
        data = encode_image(image, file_format, progressive=bool(random.integers(2)), **metadata)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA").convert("RGB")
        assert np.array_equal(DecodeImage()(data), to_channels_first(expected)), f"{seed=}"
        assert measure_image(data) == {"width": expected.width, "height": expected.height}, f"{seed=}"


@pytest.mark.parametrize("byte_order", "<>")
def test_only_a_jpeg_with_an_orientation_leaves_the_fast_path(byte_order):
    without_orientation = make_exif(1, byte_order)
    del without_orientation[274]
    exifs = [b"", without_orientation, make_exif(1, byte_order), make_exif(3, byte_order)]
    files = [encode_image(make_pixels(8, 8), "JPEG", exif=exif, xmp=b"<x/>") for exif in exifs]
    assert [may_have_orientation(data, parse_header(data)) for data in files] == [False, False, False, True]


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP"])
def test_image_with_corrupt_exif_decodes(file_format):
    valid_exif = make_exif(6).tobytes()
    for seed in range(4 * CASE_COUNT):
        random, exif = np.random.default_rng(seed), bytearray(valid_exif)
        for index in random.integers(6, len(exif), 2):
            exif[index] = random.integers(12)
        data = encode_image(
            make_pixels(6, 4), file_format, exif=bytes(exif[: random.integers(7, 2 * len(exif))])
        )
        facts = measure_image(data)
        assert DecodeImage()(data).shape == (3, facts["height"], facts["width"]), f"{seed=}"


@pytest.mark.parametrize(("dtype", "maximum"), [("int32", 255), ("float32", 1)])
def test_tiff_without_a_brightness_range_requires_raw_mode(dtype, maximum):
    pixels = np.linspace(0, maximum, 12).reshape(3, 4).astype(dtype)
    data = encode_image(pixels, "TIFF")
    for mode in ("rgb", "gray"):
        with pytest.raises(ValueError, match='mode="raw"'):
            DecodeImage(mode=mode)(data)
    assert np.array_equal(DecodeImage(mode="raw")(data)[0], pixels)


@pytest.mark.parametrize("pillow_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_image_over_the_pixel_limit_raises(monkeypatch, pillow_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    data = encode_image(Image.new("L", (4, 4)), "PNG")
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + data[24:29]
    with pytest.raises(ValueError, match="limit of 178,000,000 pixels"):
        DecodeImage(8)(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(ValueError, match="limit of 178,000,000 pixels"):
        DecodeImage(resize=256)(encode_image(Image.new("L", (1, 60_000)), "PNG"))


@pytest.mark.parametrize(
    "options",
    [
        {"crop": "random"},
        {"crop": "middle"},
        {"size": 0},
        {"size": 9, "resize": 8},
        {"mode": "L"},
        {"scale": (1, 2)},
    ],
)
def test_invalid_option_raises_in_the_constructor(options):
    with pytest.raises(ShardmillError, match=list(options)[-1]):
        DecodeImage(**options)


@pytest.mark.parametrize(
    ("mode", "file_format", "colour"),
    [
        ("RGB", "JPEG", ORANGE),
        ("CMYK", "JPEG", ORANGE),
        ("L", "JPEG", (146,) * 3),
        ("RGBA", "PNG", ORANGE),
        ("LA", "PNG", (146,) * 3),
        ("RGB", "WEBP", ORANGE),
    ],
)
@pytest.mark.parametrize(("size", "shape"), [(None, (3, 60, 80)), (16, (3, 16, 16)), ((90, 20), (3, 90, 20))])
def test_any_image_mode_decodes_to_rgb(mode, file_format, colour, size, shape):
    tensor = DecodeImage(size)(encode_image(Image.new("RGB", (80, 60), ORANGE).convert(mode), file_format))
    assert (tensor.dtype, tensor.shape) == (torch.uint8, shape)
    assert tensor.float().mean((1, 2)).tolist() == pytest.approx(colour, abs=MAX_MEAN_COLOUR_ERROR)


def test_16_bit_grayscale_keeps_its_brightness():
    image = Image.fromarray(np.full((4, 4), 0x4000, np.uint16))
    assert DecodeImage()(encode_image(image, "PNG")).unique().tolist() == [0x40]


def test_center_crop_matches_a_full_decode():
    gradient = np.linspace(0, 255, 1024).astype(np.uint8)
    image = Image.fromarray(
        np.stack(np.broadcast_arrays(gradient[None, :], gradient[::2, None], np.uint8(9)), -1)
    )
    expected = np.asarray(image.crop((256, 0, 768, 512)).resize((100, 100))).transpose(2, 0, 1)
    assert (
        np.abs(DecodeImage(100)(encode_image(image, "JPEG")).numpy() - expected.astype(int)).max()
        <= MAX_PIXEL_ERROR
    )


@pytest.mark.parametrize("file_format", FORMATS)
def test_every_image_that_passes_validation_decodes(file_format):
    files = []
    for mode in ("1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK", "YCbCr", "LAB", "I;16", "I", "F"):
        with suppress(OSError, ValueError, DeprecationWarning):  # Not every format has every mode.
            files.append(encode_image(Image.new(mode, (9, 7)), file_format))
    valid_rows = get_kept_rows(
        process_rows({"image": [*files, files[0][:30]]}, columns={"image": {"image": True}})
    )
    assert len(valid_rows) >= 2
    for row in valid_rows:
        mode = "raw" if Image.open(io.BytesIO(row["image"])).mode in ("I", "F") else "rgb"
        channel_count = 1 if mode == "raw" else 3
        assert DecodeImage(4, mode=mode)(row["image"]).shape == (channel_count, 4, 4)
        assert DecodeImage(mode=mode)(row["image"]).shape == (channel_count, 7, 9)
