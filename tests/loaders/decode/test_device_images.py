"""JPEGs that are decoded on a device. The arithmetic is plain torch, so the CPU can test it too."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms.v2 import functional

from shardmill.errors import ShardmillError
from shardmill.loaders import DecodeImage, StreamingDataLoader, StreamingDataset
from shardmill.loaders.decode import device_images, device_plan
from shardmill.loaders.execution import batch_reader
from shardmill.loaders.execution.device import Transfer
from tests.support.datasets import publish_tables
from tests.support.media import encode_image, make_exif, make_pixels

pytestmark = pytest.mark.integration

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIZES = [(500, 375), (333, 500), (64, 48), (17, 301), (1203, 901), (224, 224), (9, 8)]


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
    ]
)
def device(request, monkeypatch):
    """Yields the device, after which the test must have decoded at least one image there."""
    if request.param == "cpu":
        monkeypatch.setattr(batch_reader, "can_decode_on", lambda device: device is not None)
        monkeypatch.setattr(batch_reader, "create_transfer", lambda device, _: device and Transfer(device))
    decoded_counts, decode_jpeg = [], device_images.decode_jpeg

    def count_and_decode(files, **options):
        decoded_counts.append(len(files))
        return decode_jpeg(files, **options)

    monkeypatch.setattr(device_images, "decode_jpeg", count_and_decode)
    yield request.param
    assert sum(decoded_counts)


def encode_photos(sizes=SIZES, **options):
    return [
        encode_image(make_pixels(*size, seed), "JPEG", quality=95, **options)
        for seed, size in enumerate(sizes)
    ]


def read_images(url, decoder, device=None, **options):
    dataset = StreamingDataset(url, decode={"jpg": decoder}, **options)
    [batch] = StreamingDataLoader(dataset, len(dataset), device=device)
    assert batch["jpg"].device.type == (device or "cpu")
    return batch["jpg"].cpu()


def decode_whole(data, device):
    """The device's own pixels, so that a comparison isolates the resize."""
    return device_images.decode_jpeg([torch.tensor(bytearray(data), dtype=torch.uint8)], device=device)[
        0
    ].cpu()


def compute_psnr(actual, expected):
    return 10 * np.log10(255**2 / max(1e-9, ((actual.double() - expected.double()) ** 2).mean().item()))


def test_resize_and_center_crop_match_torchvision(tmp_path, device):
    """Both round to 8 bits, so they differ by at most 1."""
    files = encode_photos()
    decoder = DecodeImage((56, 40), resize=64)
    for data, actual in zip(
        files, read_images(publish_tables(tmp_path, {"jpg": files}), decoder, device), strict=True
    ):
        resized = functional.resize(decode_whole(data, device).float(), [64], antialias=True)
        expected = functional.center_crop(resized, [56, 40])
        assert (actual - expected).abs().max() <= 1


def test_random_crops_and_flips_match_pillow(tmp_path, device):
    """torchvision crops at whole pixels, so Pillow, whose filter it copies, is the reference here."""
    files, crops = encode_photos() * 3, []

    class RecordCrop(DecodeImage):
        def decode(self, data, seed):
            crop = self.choose_crop(*Image.open(io.BytesIO(data)).size, seed)
            crops.append((seed, crop))
            return np.array([len(crops) - 1, seed % 2**62])

    url, options = publish_tables(tmp_path, {"jpg": files}), {"size": 96, "crop": "random", "flip": True}
    seeds = read_images(url, RecordCrop(**options))[:, 1].tolist()
    crops_by_seed = {seed % 2**62: crop for seed, crop in crops}
    assert {crop.is_flipped for crop in crops_by_seed.values()} == {False, True}
    for data, seed, actual in zip(
        files, seeds, read_images(url, DecodeImage(**options), device), strict=True
    ):
        crop, image = crops_by_seed[seed], functional.to_pil_image(decode_whole(data, device))
        box = np.clip([crop.left, crop.top, crop.right, crop.bottom], 0, image.size * 2).tolist()
        expected = functional.pil_to_tensor(image.resize((96, 96), Image.Resampling.BILINEAR, box)).int()
        assert (actual - (expected.flip(2) if crop.is_flipped else expected)).abs().max() <= 1


@pytest.mark.parametrize("mode", ["rgb", "gray"])
def test_a_batch_of_every_file_type_is_close_to_the_cpu_decoder(tmp_path, device, monkeypatch, mode):
    """The CPU's filter is within 36 dB of the exact one. A wrong crop or rotation is below 20 dB."""
    monkeypatch.setattr(device_plan, "_CHUNK_PIXELS", 100_000)
    pixels, rotation = make_pixels(160, 120), Image.Exif()
    rotation[274] = 6
    files = [
        *encode_photos(subsampling=0),
        encode_image(pixels, "JPEG", subsampling=1),
        encode_image(pixels, "JPEG", progressive=True),
        encode_image(pixels, "JPEG", exif=rotation),
        encode_image(pixels, "JPEG", keep_rgb=True),
        encode_image(pixels, "JPEG", restart_marker_rows=1),
        encode_image(pixels[..., 0], "JPEG"),
        encode_image(Image.fromarray(pixels).convert("CMYK"), "JPEG"),
        encode_image(pixels, "PNG"),
        encode_image(make_pixels(4200, 30), "JPEG"),
    ]
    url = publish_tables(tmp_path, {"jpg": [{"bytes": data, "path": None} for data in files]})
    for exif in (False, True):
        decoder = DecodeImage(64, crop="random", flip=True, mode=mode, exif=exif)
        for actual, expected in zip(
            read_images(url, decoder, device), read_images(url, decoder), strict=True
        ):
            assert compute_psnr(actual, expected) > 30


def test_every_exif_orientation_is_applied_by_default(tmp_path, device):
    files = [
        encode_image(make_pixels(48, 48), "JPEG", exif=make_exif(orientation)) for orientation in range(1, 9)
    ]
    images = read_images(publish_tables(tmp_path, {"jpg": files}), DecodeImage(48), device)
    for data, actual in zip(files, images, strict=True):
        expected = functional.pil_to_tensor(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert compute_psnr(actual, expected) > 30  # A wrong orientation is below 20 dB.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_normalization_matches_torchvision_on_both_paths(tmp_path, device, dtype):
    url = publish_tables(tmp_path, {"jpg": [*encode_photos(), encode_image(make_pixels(40, 30), "PNG")]})
    for target in (None, device):
        scaled = functional.to_dtype(read_images(url, DecodeImage(32), target), scale=True)
        actual = read_images(url, DecodeImage(32, mean=MEAN, std=STD, dtype=dtype), target)
        torch.testing.assert_close(actual, functional.normalize(scaled, MEAN, STD).to(dtype))
        torch.testing.assert_close(read_images(url, DecodeImage(32, dtype=dtype), target), scaled.to(dtype))


@pytest.mark.parametrize("damage", ["truncated", "text", "tables"])
def test_a_damaged_file_is_named_or_skipped(tmp_path, device, damage):
    files = encode_photos(SIZES[:3])
    table_offset = files[1].index(b"\xff\xdb")
    files[1] = {
        "truncated": files[1][:-900],
        "text": b"<html>",
        "tables": files[1][:table_offset] + files[1][table_offset:].replace(b"\xff\xdb", b"\xff\xfe", 2),
    }[damage]
    url = publish_tables(tmp_path, {"jpg": files})
    with pytest.raises(ShardmillError, match=r'index 1 \(row 2 from .*decoding "jpg" failed'):
        read_images(url, DecodeImage(32), device)
    actual, expected = (
        read_images(url, DecodeImage(32), target, on_error="skip") for target in (device, None)
    )
    assert len(actual) == 2
    assert compute_psnr(actual, expected) > 30


def test_a_null_gives_a_list_and_both_executors_give_the_same_pixels(tmp_path, device, request):
    url = publish_tables(tmp_path, {"jpg": [*encode_photos(), None]})

    def read_batches():
        dataset = StreamingDataset(url, decode={"jpg": DecodeImage(32, crop="random")})
        return [batch["jpg"] for batch in StreamingDataLoader(dataset, 5, device=device)]

    stacked, listed = read_batches()
    assert stacked.shape == (5, 3, 32, 32)
    assert [image if image is None else image.device.type for image in listed] == [device, device, None]
    request.getfixturevalue("use_subprocesses")
    torch.testing.assert_close(read_batches(), [stacked, listed], rtol=0, atol=0)


def test_one_large_crop_does_not_inflate_the_canvas_of_small_ones():
    sizes = np.array([(2048, 2048)] + [(224, 224)] * 1000, float)
    groups = list(device_plan._group_by_size(sizes))
    assert sorted(np.concatenate(groups)) == list(range(1001))
    canvas_pixels = [len(group) * sizes[group].max(0).prod() for group in groups]
    assert sum(canvas_pixels) == sizes.prod(1).sum()
    assert max(canvas_pixels) <= device_plan._MAX_CANVAS_PIXELS
