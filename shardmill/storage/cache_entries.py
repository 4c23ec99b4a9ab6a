"""How the cache identifies an entry, and verifies one whose checksum no manifest records."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

import xxhash

from shardmill.storage.backends.base import BytesLike

CHECKSUM_BYTES = 8


class CachedVersion(Protocol):
    """One version of one dataset.

    Attributes:
        identity: The dataset's id, as 32 hexadecimal digits.
        version: The version number, or a digest of the listing for Parquet files that are read in place.
        last_deletion: Versions before this one may hold deleted rows. 0 if no row was ever deleted.
    """

    identity: str
    version: int | str
    last_deletion: int

    def list_file_ids(self) -> Collection[str]:
        """List this version's files.

        Returns:
            Their ids. This version needs none of the dataset's entries from other files.
        """


@dataclass(frozen=True)
class CacheKey:
    """Identifies a cache entry. Its string form is the stem of the entry's file name.

    Attributes:
        dataset_id: The dataset's id, as 32 hexadecimal digits.
        file_id: The id of the file that the entry derives from, as 32 hexadecimal digits.
        item_id: An unsigned 64-bit integer that distinguishes the entries of one file.
    """

    dataset_id: str
    file_id: str
    item_id: int

    def __str__(self) -> str:
        return f"{self.dataset_id}-{self.file_id}-{self.item_id:016x}"


def compute_checksum(data: BytesLike) -> bytes:
    """Compute the checksum of an entry.

    Args:
        data: The entry's payload.

    Returns:
        The `CHECKSUM_BYTES` bytes to store after it.
    """
    return xxhash.xxh3_64_intdigest(data).to_bytes(CHECKSUM_BYTES, "little")


def has_valid_checksum(entry: BytesLike) -> bool:
    """Verify an entry that was stored with a checksum.

    Args:
        entry: The content of the entry's file.

    Returns:
        Whether it ends with the checksum of its other bytes.
    """
    if len(entry) < CHECKSUM_BYTES:
        return False
    return compute_checksum(entry[:-CHECKSUM_BYTES]) == bytes(entry[-CHECKSUM_BYTES:])
