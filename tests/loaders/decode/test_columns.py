"""The `decode` option: column patterns, nulls, arrays, custom decoders and errors."""

import io

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from shardmill.errors import ShardmillError
from shardmill.loaders import DecodeArray, DecodeImage, Decoder, Pad, StreamingDataLoader, StreamingDataset
from tests.support.datasets import publish_tables
from tests.support.media import encode_image, make_solid_jpeg


def encode_npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("worker_count", [0, 2])
def test_decoded_column_with_a_fixed_shape_is_one_tensor(tmp_path, worker_count):
    images = [encode_image(Image.new("L", (20 + n, 20), n), "PNG") for n in range(20)]
    arrays = [encode_npy(np.full((2, 3), n, ">f4")) for n in range(20)]
    url = publish_tables(
        tmp_path, {"n": range(20), "png": images, "hf": [{"bytes": data} for data in images], "npy": arrays}
    )
    decode = {"png": DecodeImage(8), "hf": DecodeImage(), "npy": DecodeArray((2, 3))}
    dataset = StreamingDataset(url, decode=decode, shuffle=True)
    [batch] = StreamingDataLoader(dataset, 20, num_workers=worker_count, batch_transform=dict)
    assert batch["png"][:, 2, 7, 7].tolist() == batch["npy"][:, 1, 2].tolist() == batch["n"].tolist()
    assert [image.shape[2] - 20 for image in batch["hf"]] == batch["n"].tolist()
    assert dataset[3]["png"].shape == (3, 8, 8)


def test_plain_dataloader_stacks_the_same_decoded_columns_as_the_streaming_loader(tmp_path):
    # The first batch has equal shapes and no null, and the second has neither.
    images = [encode_image(Image.new("L", (width, 20)), "PNG") for width in (20, 20, 20, 30)]
    table = {
        "sized": images,
        "unsized": images,
        "function": images,
        "nullable": [*images[:3], None],
        "ragged": [[1], [2], [3], [4, 5]],
    }
    decode = {"unsized": DecodeImage(), "function": len, "ragged": DecodeArray()}
    decode |= dict.fromkeys(["sized", "nullable"], DecodeImage(8))
    dataset = StreamingDataset(publish_tables(tmp_path, table), decode=decode)
    batches = list(DataLoader(dataset, 2))
    tensor_columns = [[name for name in batch if torch.is_tensor(batch[name])] for batch in batches]
    assert tensor_columns == [["sized", "nullable"], ["sized"]]
    torch.testing.assert_close(batches, list(StreamingDataLoader(dataset, 2)))


def test_list_columns_decode_to_tensors_under_a_plain_dataloader(tmp_path):
    url = publish_tables(
        tmp_path, {"x": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32())), "y": [[1], [2, 3]]}
    )
    [batch] = DataLoader(StreamingDataset(url, columns=["x"], decode={"x": DecodeArray()}), 2)
    assert (batch["x"].tolist(), batch["x"].dtype) == ([[1, 2], [3, 4]], torch.float32)
    assert [row["y"].tolist() for row in StreamingDataset(url, decode={"y": DecodeArray()})] == [[1], [2, 3]]


@pytest.mark.parametrize(
    ("decoder", "valid_data", "invalid_data", "cause"),
    [
        (DecodeImage(4), encode_image(Image.new("L", (4, 4)), "PNG"), b"<html>", "not a JPEG, PNG, WebP"),
        (DecodeImage(4), make_solid_jpeg(), make_solid_jpeg()[:-9], "[Tt]runcated"),
        (DecodeArray(), encode_npy(np.ones(2)), encode_npy(np.array([{}])), "allow_pickle"),
    ],
)
def test_decode_error_names_the_row_and_its_source(tmp_path, decoder, valid_data, invalid_data, cause):
    url = publish_tables(tmp_path, {"data": [valid_data] * 3}, {"data": [valid_data, invalid_data]})
    with pytest.raises(
        ShardmillError, match=rf"index 4 \(row 2 from source-1-1\): decoding \"data\".*{cause}"
    ):
        list(StreamingDataLoader(StreamingDataset(url, decode={"data": decoder}, shuffle=True), 2))


@pytest.mark.parametrize("lists", [[[1, 2, 3], [4, 5, 6]], [[1, 2], [4, 5, 6]]])
def test_array_shape_is_validated_for_list_columns(tmp_path, lists):
    dataset = StreamingDataset(publish_tables(tmp_path, {"x": lists}), decode={"x": DecodeArray(shape=(2,))})
    with pytest.raises(ShardmillError, match=r"its shape is \(3,\), and not \(2,\)"):
        list(StreamingDataLoader(dataset, 2))


def test_decoders_match_patterns_and_handle_lists_and_nulls(tmp_path):
    columns = {
        "0.jpg": [make_solid_jpeg(10), make_solid_jpeg(20)],
        "1.jpg": [None, make_solid_jpeg(30)],
        "pages": [[make_solid_jpeg(40), None, make_solid_jpeg(50)], []],
    }
    dataset = StreamingDataset(
        publish_tables(tmp_path, columns), decode={"*.jpg;pages": DecodeImage(4), "1.jpg": len}
    )
    assert [row["1.jpg"] for row in dataset] == [None, len(make_solid_jpeg(30))]
    dataset = StreamingDataset(tmp_path, decode={"*.jpg": DecodeImage(4), "pages": DecodeImage(4)})
    [batch] = StreamingDataLoader(dataset, 2)
    assert batch["0.jpg"][:, 0, 0, 0].tolist() == [10, 20]
    assert [image if image is None else image.max() for image in batch["1.jpg"]] == [None, 30]
    assert [image if image is None else image.max() for image in batch["pages"][0]] == [40, None, 50]
    assert batch["pages"][1] == []
    with pytest.raises(ShardmillError, match=r'no column "\*\.png"'):
        StreamingDataset(tmp_path, decode={"*.png": DecodeImage()})


def test_alternative_columns_decode_to_one_tensor(tmp_path):
    png = encode_image(Image.new("L", (9, 9), 20), "PNG")
    url = publish_tables(
        tmp_path, {"jpg": [make_solid_jpeg(10), None, make_solid_jpeg(30)], "png": [None, png, png]}
    )
    [batch] = StreamingDataLoader(StreamingDataset(url, decode={"jpg;png;webp": DecodeImage(4)}), 3)
    assert batch["jpg;png;webp"][:, 0, 0, 0].tolist() == [10, 20, 30]
    assert [image is None for image in batch["png"]] == [True, False, False]


class DigitDecoder(Decoder):
    def decode(self, data, seed):
        return np.array([*map(int, data.decode()), seed % 1000])


def test_custom_decoder_gets_a_seed_per_row_and_epoch_and_can_be_padded(tmp_path):
    url = publish_tables(tmp_path, {"digits": [b"12", None, b"345"]})

    def read_two_epochs(seed):
        dataset = StreamingDataset(
            url, decode={"digits": DigitDecoder()}, pad=Pad("digits", value=-1), seed=seed
        )
        loader = StreamingDataLoader(dataset, 3)
        return [batch["digits"].tolist() for _ in range(2) for batch in loader]

    first_epoch, second_epoch = read_two_epochs(0)
    assert [row[:2] + row[3:] for row in first_epoch[:2]] == [[1, 2, -1], [-1, -1, -1]]
    assert read_two_epochs(0) == [first_epoch, second_epoch] != read_two_epochs(1)
    assert first_epoch != second_epoch
