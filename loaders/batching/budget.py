"""Dynamic batching: each batch has rows of similar length, as many as fit after padding to the longest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np
import pyarrow as pa

from shardmill.errors import UsageError
from shardmill.format.columns import Columns
from shardmill.format.types import format_type, is_complex, is_list, is_number
from shardmill.loaders.batching.binning import BinningPolicy, Bins
from shardmill.loaders.sources.row_lengths import Lengths

_MAX_BATCH_ROWS = 1 << 16
_BUCKET_RESOLUTION = 32
"""Lengths within about 5% of each other share a bucket, so each epoch forms different batches from them."""


@dataclass(frozen=True)
class Budget(BinningPolicy):
    """Limits each batch so that its row count times its maximum length is at most `size`.

    Args:
        column: A list column, whose lengths are used, or a numeric column, such as a duration in seconds.
        size: The maximum padded size of a batch, in the unit of `column`.

    Raises:
        UsageError: If `size` is not a finite, positive number.
    """

    column: str
    size: int | float

    def __post_init__(self) -> None:
        if not isinstance(self.size, int | float) or not 0 < self.size < math.inf:
            raise UsageError(f"Expected a finite Budget size above 0, got size={self.size!r}.")

    @property
    @override
    def user_option(self) -> Budget:
        return self

    @property
    @override
    def length_column(self) -> str:
        return self.column

    @property
    @override
    def capacity(self) -> float:
        return self.size

    @property
    @override
    def summary(self) -> str:
        return f'batches of {self.size:.12g} in "{self.column}"'

    @override
    def resolve_columns(self, requested: Sequence[str] | None, stored: Columns, url: str) -> list[str]:
        stored.validate_names([self.column], url)
        data_type = stored.schema.field(self.column).type
        if (
            not (is_list(data_type) or is_number(data_type))
            or data_type == pa.bool_()
            or is_complex(data_type)
        ):
            raise UsageError(
                f'"{self.column}" is {format_type(data_type)}, but a budget needs lists or numbers. '
                "For audio or video, use a duration column, which the rule {audio: true, store: duration} "
                "writes."
            )
        return super().resolve_columns(requested, stored, url)

    @override
    def validate_padding(self, column: str, length: int | None) -> None:
        if column == self.column and length:
            raise UsageError(f'A budget pads "{column}" to each batch\'s longest row. Give Pad no length.')

    @override
    def assign_bins(self, lengths: Lengths) -> Bins:
        max_batch_sizes = (self.size // np.maximum(lengths, self.size / _MAX_BATCH_ROWS)).astype(np.int64)
        mantissas, exponents = np.frexp(lengths)
        buckets = exponents * _BUCKET_RESOLUTION + mantissas * _BUCKET_RESOLUTION // 1
        rows = np.lexsort((-buckets, max_batch_sizes))
        offsets = [0]
        while offsets[-1] < len(rows):
            batch_size = int(max_batch_sizes[rows[offsets[-1]]])
            offsets.append(min(offsets[-1] + batch_size, len(rows)))
        return Bins(rows, np.array(offsets))

    @override
    def validate_oversized_rows(self, row_count: int, max_length: float, url: str) -> None:
        raise UsageError(
            f'{url} has {row_count:,} rows whose "{self.column}" alone is over the budget of {self.size:,}, '
            f"up to {max_length:,.12g}. Increase the budget's size, or exclude those rows with filter=."
        )
