"""The files in which `prepare` stores a selection's counts. They are derived data, which no root names.

`counts/KEY/` holds one selection's files. A *result* is all that a rank needs to plan one version. A *part*
covers a segment or a region, and is reused by later versions. An *index* lists the parts of one result.
"""

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from shardmill.errors import CorruptionError, NotFoundError
from shardmill.format.block import compute_digest
from shardmill.format.dtypes import get_dtype
from shardmill.format.root import ID_PATTERN, Root
from shardmill.processes.shared_arrays import allocate_shared_array
from shardmill.storage.backends.base import BytesLike
from shardmill.storage.store import Store
from shardmill.storage.urls import is_http
from shardmill.threads import map_concurrently

COUNTS_DIRECTORY = "counts"
COUNT_FILE_PATTERN = rf"{ID_PATTERN}/(?:{ID_PATTERN}\.(?:result|part|index)|latest\.index)"
LATEST_INDEX = "latest.index"
"""A copy of the index of the newest version that was prepared."""

_CHECKSUM_BYTES = 16
_SLICE_LENGTH = 1 << 22

type Arrays = Mapping[str, NDArray[Any]]


class CountIndex(NamedTuple):
    """The content of an index file."""

    version: int
    """The version that was prepared, or 0 for Parquet files."""
    part_ids: Sequence[str]

    def serialize(self) -> bytes:
        """Return the payload of the file."""
        return serialize_arrays({"version": np.array([self.version]), "parts": encode_ids(self.part_ids)})

    @classmethod
    def parse(cls, payload: BytesLike) -> CountIndex:
        """Return the index in a file.

        Args:
            payload: A result of `serialize`.
        """
        arrays = parse_arrays(payload)
        return cls(int(arrays["version"][0]), decode_ids(arrays["parts"]))


def serialize_arrays(arrays: Arrays) -> bytes:
    """Return a compressed Arrow IPC stream. It has a list column for each array, and a row for each slice.

    Args:
        arrays: One-dimensional numeric arrays. Signed integers are stored in the narrowest signed type.
    """
    dtypes = {name: _find_narrowest_dtype(array) for name, array in arrays.items()}
    lengths = list(map(len, arrays.values()))
    fields = {name: pa.list_(pa.from_numpy_dtype(dtype)) for name, dtype in dtypes.items()}
    schema, sink = pa.schema(fields, {"lengths": json.dumps(lengths)}), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, schema, options=options) as writer:
        for start in range(0, max(lengths), _SLICE_LENGTH):
            slices = [arrays[name][start:][:_SLICE_LENGTH].astype(dtype) for name, dtype in dtypes.items()]
            columns = [pa.ListArray.from_arrays([0, len(values)], values) for values in slices]
            writer.write_batch(pa.record_batch(columns, schema))
    return bytes(sink.getvalue())


def parse_arrays(payload: BytesLike) -> Arrays:
    """Return the arrays by name. A large one reaches the reader process without a copy.

    Args:
        payload: A result of `serialize_arrays`.
    """
    reader = pa.ipc.open_stream(pa.py_buffer(payload), options=pa.ipc.IpcReadOptions(use_threads=False))
    lengths = json.loads(reader.schema.metadata[b"lengths"])
    arrays = {
        field.name: allocate_shared_array(length, get_dtype(field.type.value_type))
        for field, length in zip(reader.schema, lengths, strict=True)
    }
    start = 0
    for batch in reader:
        for name, array in arrays.items():
            values = batch[name].values
            array[start : start + len(values)] = values.to_numpy()
        start += max(len(column.values) for column in batch.columns)
    return arrays


def encode_ids(ids: Iterable[str]) -> NDArray[np.uint8]:
    """Return the bytes of some ids, for `serialize_arrays`.

    Args:
        ids: Strings without white space.
    """
    return np.frombuffer(" ".join(ids).encode(), np.uint8)


def decode_ids(array: NDArray[np.uint8]) -> list[str]:
    """Return the ids in an array.

    Args:
        array: A result of `encode_ids`.
    """
    return array.tobytes().decode().split()


def compute_layout_id(root: Root) -> str:
    """Return the stem of a version's result and index. Versions with the same segments share it.

    Args:
        root: The version's root.
    """
    return compute_digest([segment.id for segment in root.segments])


def write_count_file(store: Store, name: str, payload: BytesLike) -> None:
    """Write a file, whose checksum also covers its name, so that it is invalid under any other.

    Args:
        store: The dataset's store, or the `counts_dir`.
        name: The file's relative path.
        payload: A result of `serialize_arrays`.
    """
    store.write(name, [payload, _compute_checksum(name, payload)])


def read_count_file(store: Store, name: str) -> pa.Buffer:
    """Return the verified payload of a file.

    Args:
        store: The dataset's store, or the `counts_dir`.
        name: The file's relative path.

    Raises:
        NotFoundError: If the file does not exist.
        CorruptionError: If it does not match its checksum.
    """
    data = store.read(name)
    payload = pa.py_buffer(memoryview(data)[:-_CHECKSUM_BYTES])
    if data[-_CHECKSUM_BYTES:] != _compute_checksum(name, payload):
        raise CorruptionError(f"{store.get_url(name)} does not match its checksum.")
    return payload


def find_retained_count_files(
    store: Store, names: Collection[str], roots: Sequence[Root], last_deletion: int
) -> set[str]:
    """Return the files that garbage collection must keep.

    Args:
        store: The dataset's store.
        names: The dataset's files.
        roots: The retained versions, whose results, indexes and parts are kept.
        last_deletion: The parts of a selection's latest index are kept for its next `prepare`, unless they
            were counted before this version, and so may describe deleted rows.
    """
    layout_ids = set(map(compute_layout_id, roots))
    retained = set()
    for name in names:
        directory, file_name = posixpath.split(name)
        stem, _, suffix = file_name.partition(".")
        if not name.startswith(f"{COUNTS_DIRECTORY}/"):
            continue
        if stem in layout_ids:
            retained.add(name)
        if suffix == "index" and (stem in layout_ids or file_name == LATEST_INDEX):
            with suppress(CorruptionError, NotFoundError):
                index = CountIndex.parse(read_count_file(store, name))
                if stem in layout_ids or index.version >= last_deletion:
                    retained.update([name, *(f"{directory}/{part_id}.part" for part_id in index.part_ids)])
    return retained


def find_corrupt_count_files(store: Store) -> list[str]:
    """Return the count files that do not match their checksum. An HTTP server lists none.

    Args:
        store: The dataset's store.
    """
    if is_http(store.url):
        return []
    pattern = re.compile(f"{COUNTS_DIRECTORY}/{COUNT_FILE_PATTERN}")
    names = filter(pattern.fullmatch, store.list(COUNTS_DIRECTORY))

    def get_name_if_corrupt(name: str) -> str | None:
        try:
            read_count_file(store, name)
        except NotFoundError:
            return None
        except CorruptionError:
            return name
        return None

    return list(filter(None, map_concurrently(get_name_if_corrupt, names, thread_count=4)))


def _compute_checksum(name: str, payload: BytesLike) -> bytes:
    hasher = xxhash.xxh3_128(name.encode())
    hasher.update(payload)
    return hasher.digest()


def _find_narrowest_dtype(array: NDArray[Any]) -> np.dtype[Any]:
    if array.dtype.kind != "i":
        return array.dtype
    return np.min_scalar_type(min(int(array.min(initial=0)), -1 - int(array.max(initial=0))))
