"""Raw shards as rows, for the peers whose converters leave the reading to the user.

These are the fastest readers that a user would write: msgspec, and NumPy views of Arrow's buffers.
"""

import io
import os
import tarfile
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

Row = dict[str, Any]


def read_rows(path: str) -> Iterator[Row]:
    if path.endswith(".files"):
        return _read_media_files(path)
    if path.endswith(".tar"):
        return _read_tar(path)
    if path.endswith(".parquet"):
        return _read_parquet(path)
    return _read_jsonl(path)


def _read_media_files(directory: str) -> Iterator[Row]:
    for name in sorted(os.listdir(directory)):
        with open(f"{directory}/{name}", "rb", buffering=0) as file:
            yield {"__key__": name[:-4], "cls": int(directory[-10:-6]), "jpg": file.read()}


def _read_jsonl(path: str) -> Iterator[Row]:
    with zstandard.open(path, "rb") as stream:
        yield from map(msgspec.json.decode, io.BufferedReader(stream, 1 << 20))


def _read_tar(path: str) -> Iterator[Row]:
    with tarfile.open(path) as tar:
        for key, members in groupby(tar, lambda member: member.name.partition(".")[0]):
            row: Row = {"__key__": key}
            for member in members:
                field, data = member.name.partition(".")[2], tar.extractfile(member).read()
                row[field] = int(data) if field == "cls" else data
            yield row


def _read_parquet(path: str) -> Iterator[Row]:
    for batch in pq.ParquetFile(path).iter_batches(1024):
        columns = [
            split_list_column(column) if pa.types.is_list(column.type) else column.to_pylist()
            for column in batch.columns
        ]
        names = batch.schema.names
        yield from (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))


def split_list_column(column: pa.Array) -> list[np.ndarray]:
    """Convert a list column to one array for each row. Inner lists must be of one length."""
    values = column.flatten()
    if pa.types.is_list(values.type):
        flat = values.flatten().to_numpy().reshape(len(values), -1)
    else:
        flat = values.to_numpy()
    offsets = (column.offsets.to_numpy() - column.offsets[0].as_py()).tolist()
    return [flat[start:end] for start, end in pairwise(offsets)]


def write_tar(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
