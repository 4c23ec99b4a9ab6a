"""Packing without splitting documents, by the best-fit decreasing algorithm."""

from bisect import bisect_left, insort
from dataclasses import dataclass
from typing import override

import numpy as np
import pyarrow as pa

from shardmill.errors import UsageError
from shardmill.format.columns import Columns
from shardmill.format.dtypes import cast_values, view_numbers
from shardmill.format.values import view_offsets
from shardmill.format.vocabulary import IGNORED_LABEL, is_label_column
from shardmill.loaders.addressing.memory import get_address
from shardmill.loaders.batching.binning import BinningPolicy, Bins
from shardmill.loaders.batching.pack import PackingPolicy
from shardmill.loaders.plan.arrays import Indices
from shardmill.loaders.sources.row_lengths import Lengths
from shardmill.offsets import compute_prefix_sums

_BIN_INDEX_BITS = 32


@dataclass(frozen=True)
class BestFitPacking(PackingPolicy, BinningPolicy):
    """The policy of `Pack(split=False)`. Each element is a bin of documents, padded to `seq_len`."""

    @property
    @override
    def length_column(self) -> str:
        return self.pack.columns[0]

    @property
    @override
    def capacity(self) -> float:
        return self.pack.seq_len

    @property
    @override
    def summary(self) -> str:
        return f"whole documents in {self.pack.seq_len} tokens"

    @property
    @override
    def cache_key(self) -> str:
        return f"Bins(pack={self.pack!r})"  # Existing cache entries use this text.

    @property
    def _mask_column(self) -> str | None:
        """The padding mask to add. Without labels, nothing else distinguishes padding from token 0."""
        mask_column = f"{self.length_column}_mask"
        if any(is_label_column(name) or name == mask_column for name in self.pack.columns):
            return None
        return mask_column

    @override
    def assign_bins(self, lengths: Lengths) -> Bins:
        seq_len = self.pack.seq_len
        rows = (-lengths).argsort(kind="stable")[: np.count_nonzero(lengths)]
        bin_indices = np.array(_assign_best_fit(lengths[rows].clip(max=seq_len).tolist(), seq_len), int)
        return Bins(rows[bin_indices.argsort(kind="stable")], compute_prefix_sums(np.bincount(bin_indices)))

    @override
    def validate_oversized_rows(self, row_count: int, max_length: float, url: str) -> None:
        if not self.pack.truncate:
            raise UsageError(
                f"{url} has {row_count:,} documents of over {self.pack.seq_len:,} tokens, up to "
                f"{int(max_length):,}. Increase seq_len, or set truncate=True to truncate them."
            )

    @override
    def get_buffered_columns(self, stored: Columns) -> Columns:
        return Columns(stored.schema, dict.fromkeys(stored.schema.names))

    @override
    def get_output_columns(self, stored: Columns) -> Columns:
        columns = super().get_output_columns(stored)
        mask_column, seq_len = self._mask_column, self.pack.seq_len
        if not mask_column:
            return columns
        schema = columns.schema.append(pa.field(mask_column, pa.list_(pa.bool_(), seq_len)))
        return Columns(schema, columns.element_specs | {mask_column: [seq_len]})

    @override
    def build_output(
        self, arrays: dict[str, pa.Array], stored: Columns, bin_offsets: Indices
    ) -> dict[str, pa.Array]:
        seq_len = self.pack.seq_len
        lengths = np.diff(view_offsets(arrays[self.length_column])).clip(max=seq_len).astype(np.int64)
        token_counts = np.add.reduceat(lengths, bin_offsets[:-1])
        # A span of zeros is inserted after each bin's documents, as padding.
        padding = np.zeros(seq_len, np.int64)
        span_lengths = np.insert(lengths, bin_offsets[1:], seq_len - token_counts)
        span_addresses = {}
        for name, lists in arrays.items():
            byte_offsets = view_offsets(lists)[:-1].astype(np.int64) * lists.values.type.byte_width
            addresses = get_address(lists.values.buffers()[1], owner=lists) + byte_offsets
            span_addresses[name] = np.insert(addresses, bin_offsets[1:], get_address(padding))
        output = self._concatenate_spans(span_addresses, span_lengths, stored)
        is_token = (np.arange(seq_len) < token_counts[:, None]).ravel()
        for name in filter(is_label_column, arrays):
            labels = view_numbers(output[name])
            labels[~is_token] = cast_values(IGNORED_LABEL, labels.dtype)
        if self._mask_column:
            output[self._mask_column] = pa.array(is_token)
        return self._split_into_sequences(output)


def _assign_best_fit(descending_lengths: list[int], capacity: int) -> list[int]:
    """Return the bin index of each length."""
    # A sorted list of the bins that can take more: free space in the high bits, bin index in the low bits.
    open_bins: list[int] = []
    bin_indices = []
    bin_count = 0
    for length in descending_lengths:
        position = bisect_left(open_bins, length << _BIN_INDEX_BITS)
        if position < len(open_bins):
            entry = open_bins.pop(position)
        else:
            entry = capacity << _BIN_INDEX_BITS | bin_count
            bin_count += 1
        bin_indices.append(entry & ((1 << _BIN_INDEX_BITS) - 1))
        entry -= length << _BIN_INDEX_BITS
        if entry >> _BIN_INDEX_BITS >= descending_lengths[-1]:
            insort(open_bins, entry)
    return bin_indices
