"""Training and validation splits that depend only on each row's key."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from shardmill.errors import UsageError
from shardmill.loaders.plan.hashing import hash_integers


@dataclass(frozen=True)
class Split:
    """The rows whose key hashes into `[start, stop)`, with hashes scaled to `[0, 1)`.

    Rows with equal keys are in the same split, in every version and every dataset.

    Args:
        column: The key column, of integers, strings or bytes.
        start: The inclusive lower bound of the hash.
        stop: The exclusive upper bound of the hash.

    Raises:
        UsageError: Unless `0 <= start < stop <= 1`.
    """

    column: str
    start: float
    stop: float

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.stop <= 1:
            raise UsageError(
                f"Expected 0 <= start < stop <= 1, got Split(start={self.start}, stop={self.stop})."
            )

    @classmethod
    def by(cls, column: str, *fractions: float) -> tuple[Split, ...]:
        """Create disjoint splits.

        Args:
            column: The key column, of integers, strings or bytes.
            *fractions: The expected fraction of the rows in each split.

        Returns:
            One split for each fraction.

        Raises:
            UsageError: If a fraction is not positive, or their sum exceeds 1.

        Example:
            `train, validation = Split.by("url", 0.99, 0.01)`
        """
        bounds = [round(bound, 12) for bound in accumulate(fractions, initial=0.0)]
        return tuple(cls(column, start, stop) for start, stop in pairwise(bounds))

    def validate_key_type(self, data_type: pa.DataType) -> None:
        """Check that the key column can be hashed.

        Args:
            data_type: The stored type of `column`.

        Raises:
            UsageError: Unless it holds integers, strings or bytes.
        """
        if not (pa.types.is_integer(data_type) or data_type in (pa.string(), pa.binary())):
            raise UsageError(
                f'"{self.column}" is {data_type}, but a split needs a key of integers, text or bytes.'
            )

    def compute_mask(self, batch: pa.RecordBatch) -> NDArray[np.bool_]:
        """Return which rows are in the split. A null key is hashed as 0, or as an empty string.

        Args:
            batch: Rows that have the key column.
        """
        keys = batch[self.column]
        if pa.types.is_integer(keys.type):
            hashes = hash_integers(keys.fill_null(0).to_numpy())
        else:
            key_bytes = keys.cast(pa.binary()).fill_null(b"").to_pylist()
            hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, key_bytes), np.uint64, len(key_bytes))
        scaled_hashes = (hashes >> np.uint64(11)) / 2.0**53
        return (self.start <= scaled_hashes) & (scaled_hashes < self.stop)
