"""Hash files: the 128-bit hashes of some values, sorted, so that any range of them can be read separately.

The leading bits of a hash select its *bucket*. The header consists of 64-bit words: the number of those bits,
the entry offset of each bucket and of the end, and each bucket's checksum. The entries follow.
"""

import uuid
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.errors import NotFoundError
from shardmill.format.block import compute_checksum
from shardmill.format.manifest import create_corruption_error
from shardmill.storage.store import Store

HASH_ENTRY_DTYPE = np.dtype([("high", "<u8"), ("low", "<u8"), ("row", "<u4")])
HashEntries = NDArray[np.void]
ALL_HASHES = range(2**64)

_MAX_BUCKET_BITS = 12
_ENTRIES_PER_BUCKET = 1024


def get_hash_file_name(file_id: str) -> str:
    """Return a hash file's name, relative to the dataset.

    Args:
        file_id: The result of `write_hashes`.
    """
    return f"hashes/{file_id}.bin"


def split_hash_range(hash_range: range, part_count: int) -> list[range]:
    """Divide a range of hashes evenly.

    Args:
        hash_range: Values of `high`.
        part_count: At least 1.

    Returns:
        Consecutive ranges that cover `hash_range`.
    """
    width = hash_range.stop - hash_range.start
    bounds = [hash_range.start + width * index // part_count for index in range(part_count + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)]


def write_hashes(store: Store, entries: HashEntries) -> str:
    """Write a new hash file.

    Args:
        store: The dataset's store.
        entries: Sorted by `high`.

    Returns:
        The file's id.
    """
    bucket_bits = min((len(entries) // _ENTRIES_PER_BUCKET).bit_length(), _MAX_BUCKET_BITS)
    lower_bounds = np.array([bucket << (64 - bucket_bits) for bucket in range(2**bucket_bits)], np.uint64)
    bucket_offsets = [*entries["high"].searchsorted(lower_bounds).tolist(), len(entries)]
    data = pa.py_buffer(entries.view(np.uint8))
    header = np.array([bucket_bits, *bucket_offsets, *_compute_checksums(data, bucket_offsets)], "<u8")
    file_id = uuid.uuid4().hex
    store.write(get_hash_file_name(file_id), [header.tobytes(), data])
    return file_id


def read_hashes(store: Store, file_id: str, hash_range: range = ALL_HASHES) -> HashEntries:
    """Read and verify entries of a hash file.

    Args:
        store: The dataset's store.
        file_id: The file's id.
        hash_range: The values of `high` to select.

    Returns:
        The entries, sorted by `high`.

    Raises:
        CorruptionError: If the file is missing, or the part that is read is corrupt.
    """
    name = get_hash_file_name(file_id)
    try:
        entries = _read_buckets(store, name, hash_range)
    except NotFoundError:
        raise create_corruption_error(store, name, "is missing") from None
    if hash_range == ALL_HASHES:
        return entries
    return entries[(entries["high"] >= hash_range[0]) & (entries["high"] <= hash_range[-1])]


def _read_buckets(store: Store, name: str, hash_range: range) -> HashEntries:
    """Return all entries of the buckets that overlap `hash_range`."""
    prefix = store.read_range(name, 0, _get_header_nbytes(_MAX_BUCKET_BITS))
    words = np.frombuffer(prefix, "<u8", len(prefix) // 8)
    if not len(words):
        raise create_corruption_error(store, name)
    bucket_bits = int(words[0])
    if bucket_bits > _MAX_BUCKET_BITS or len(prefix) < _get_header_nbytes(bucket_bits):
        raise create_corruption_error(store, name)

    first_bucket = hash_range[0] >> (64 - bucket_bits)
    last_bucket = hash_range[-1] >> (64 - bucket_bits)
    bucket_offsets = words[1:][first_bucket : last_bucket + 2].tolist()
    expected_checksums = words[2 + 2**bucket_bits :][first_bucket : last_bucket + 1].tolist()
    if bucket_offsets != sorted(bucket_offsets) or bucket_offsets[-1] >= 2**32:
        raise create_corruption_error(store, name)

    start = _get_header_nbytes(bucket_bits) + bucket_offsets[0] * HASH_ENTRY_DTYPE.itemsize
    nbytes = (bucket_offsets[-1] - bucket_offsets[0]) * HASH_ENTRY_DTYPE.itemsize
    if nbytes == 0 or start + nbytes <= len(prefix):
        data = prefix[start : start + nbytes]
    else:
        data = store.read_range(name, start, nbytes, True)
    if len(data) != nbytes or _compute_checksums(data, bucket_offsets) != expected_checksums:
        raise create_corruption_error(store, name)
    return np.frombuffer(data, HASH_ENTRY_DTYPE)


def _get_header_nbytes(bucket_bits: int) -> int:
    return 8 * (2 + (2 << bucket_bits))


def _compute_checksums(data: pa.Buffer, bucket_offsets: list[int]) -> list[int]:
    """Return each bucket's checksum. `data` begins at the first of the buckets."""
    byte_offsets = [(offset - bucket_offsets[0]) * HASH_ENTRY_DTYPE.itemsize for offset in bucket_offsets]
    return [compute_checksum(data[start:stop]) for start, stop in pairwise(byte_offsets)]
