"""Seeded tensors of every storable dtype and shape, and user functions that give them to ingestion."""

import json
import math
import zlib

import numpy as np
import torch

DTYPES = {
    name: getattr(torch, name)
    for name in (
        "bool",
        "uint8",
        "int16",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "complex64",
        "complex128",
    )
}
SHAPES = {"scalar": (), "short": (3,), "matrix": (2, 3), "long": (64,), "ragged": None}
COLUMNS = [f"{dtype_name}_{shape_name}" for dtype_name in DTYPES for shape_name in SHAPES]
FIXED_COLUMNS = [name for name in COLUMNS if not name.endswith("ragged")]
RAGGED_COLUMNS = [name for name in COLUMNS if name.endswith("ragged")]


def create_tensor(column, row_id):
    """Return random bits. Each NaN is the default one, since a Python float cannot hold a signalling NaN."""
    dtype_name, shape_name = column.split("_")
    dtype, shape = DTYPES[dtype_name], SHAPES[shape_name]
    if shape is None:
        shape = (1 + row_id % 4,)
    generator = np.random.default_rng([zlib.crc32(column.encode()), row_id])
    byte_count = math.prod(shape) * dtype.itemsize
    data = generator.integers(2 if dtype == torch.bool else 256, size=byte_count, dtype=np.uint8)
    tensor = torch.from_numpy(data).view(dtype).reshape(shape)
    if dtype.is_floating_point or dtype.is_complex:
        tensor[tensor.isnan()] = math.nan
    return tensor


def get_bits(tensor):
    """Return a value that is equal only for tensors with the same dtype, shape and bytes."""
    return tensor.dtype, tuple(tensor.shape), tensor.flatten().contiguous().view(torch.uint8).tolist()


def add_tensors(row):
    return row | {column: create_tensor(column, row["id"]) for column in COLUMNS}


def add_arrays(row):
    tensors = {column: create_tensor(column, row["id"]) for column in COLUMNS}
    return row | {name: tensor if "bfloat16" in name else tensor.numpy() for name, tensor in tensors.items()}


def add_batch_tensors(batch):
    row_ids = batch["id"].to_pylist()
    columns = {column: [create_tensor(column, row_id) for row_id in row_ids] for column in COLUMNS}
    return {"id": batch["id"], **columns, **{name: torch.stack(columns[name]) for name in FIXED_COLUMNS}}


def read_tensors(file):
    return (add_tensors(json.loads(line)) for line in file)


def return_input(row_or_batch):
    return row_or_batch
