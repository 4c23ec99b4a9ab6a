"""Readers for two more formats: `reader: readers:common_voice`, `reader: readers:mds`."""

import bz2
import csv
import gzip
import io
import json
from itertools import pairwise

import numpy as np
import zstandard


def common_voice(file):
    """Yield the rows of a TSV such as train.tsv, with their recordings from clips/."""
    with open(file, encoding="utf-8-sig", newline="") as lines:
        for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE):
            clip = file.beside(f"clips/{row['path']}")
            yield {"path": row["path"], "sentence": row["sentence"], "mp3": clip}


MDS_DECOMPRESSORS = {"mds": bytes, "bz2": bz2.decompress, "gz": gzip.decompress, "zstd": zstandard.decompress}
"""By the last suffix of a shard's name."""
MDS_DTYPES = {
    **{bits: f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{bits + 1: f"int{bits}" for bits in (8, 16, 32, 64)},
    **{bits + 2: f"float{bits}" for bits in (16, 32, 64)},
}
"""By the code that precedes an array whose encoding has no dtype."""
MDS_DECODERS = {
    "bytes": bytes,
    "int": lambda data: int.from_bytes(data, "little", signed=True),
    "jpeg": bytes,
    "json": json.loads,
    "png": bytes,
    "str": bytes.decode,
    "str_float": float,
    "str_int": int,
}
"""Add the other encodings that your shards use."""


def mds(file):
    """Yield the rows of an MDS shard, which holds a row count, row offsets, a JSON header and the rows."""
    decompress = MDS_DECOMPRESSORS[file.url.rpartition(".")[2]]
    data = decompress(file.read())
    row_count = int.from_bytes(data[:4], "little")
    offsets = np.frombuffer(data, "<u4", count=row_count + 1, offset=4).tolist()
    header = json.loads(data[4 + 4 * len(offsets) : offsets[0]])
    columns = list(
        zip(header["column_names"], header["column_encodings"], header["column_sizes"], strict=True)
    )
    if offsets[-1] != len(data):
        raise ValueError(f"the shard has {len(data)} bytes, but its last offset is {offsets[-1]}")
    for start, stop in pairwise(offsets):
        row = io.BytesIO(data[start:stop])
        # A row starts with the sizes of its variable-size values.
        sizes = [size or int.from_bytes(row.read(4), "little") for *_, size in columns]
        yield {
            name: decode_mds_value(encoding, row.read(size))
            for (name, encoding, _), size in zip(columns, sizes, strict=True)
        }


def decode_mds_value(encoding, data):
    """Decode one value of a column whose encoding is, for example, "str" or "ndarray:int32:2,3"."""
    name, *parameters = encoding.split(":")
    if name == "ndarray":
        return decode_mds_array(io.BytesIO(data), *parameters)
    if name in MDS_DTYPES.values():
        return np.frombuffer(data, name)[0]
    return MDS_DECODERS[name](data)


def decode_mds_array(stream, dtype="", shape=""):
    """Decode an array. A dtype or shape that its encoding omits precedes the values."""
    dtype = dtype or MDS_DTYPES[stream.read(1)[0]]
    if shape:
        dimensions = [int(length) for length in shape.split(",")]
    else:
        dimension_count, width_exponent = divmod(stream.read(1)[0], 4)
        width = 2**width_exponent
        dimensions = np.frombuffer(stream.read(dimension_count * width), f"<u{width}").tolist()
    return np.frombuffer(stream.read(), dtype).reshape(dimensions)
