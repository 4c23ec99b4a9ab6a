"""`Pack`, and the base of its two policies, which copy spans of documents into fixed-length sequences."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import override

import numpy as np
import pyarrow as pa

from shardmill.errors import UsageError
from shardmill.format.columns import Columns
from shardmill.format.dtypes import cast_values, get_arrow_type, get_dtype
from shardmill.format.types import format_type, is_list, is_number
from shardmill.format.values import wrap_number_buffer
from shardmill.format.vocabulary import IGNORED_LABEL, is_label_column
from shardmill.loaders.addressing.memory import gather_bytes, get_address
from shardmill.loaders.batching.policy import BatchingPolicy, ElementBlock
from shardmill.loaders.plan.arrays import Indices
from shardmill.loaders.sources.row_lengths import get_row_lengths
from shardmill.offsets import compute_prefix_sums

POSITION_IDS = "position_ids"


@dataclass(frozen=True)
class Pack:
    """Packs documents into sequences of `seq_len` tokens, and adds `position_ids`.

    In a `labels` column, padding and each document's first label are -100.

    Args:
        column: A column of token lists, or several whose lists have equal lengths in each row.
        seq_len: The number of tokens in each sequence.
        split: Whether a document may span several sequences. If false, sequences are padded.
        truncate: With `split=False`, truncate documents longer than `seq_len` instead of raising an error.

    Raises:
        UsageError: If `seq_len` is not a positive integer, `column` is empty or includes `"position_ids"`, or
            both `split` and `truncate` are set.
    """

    column: str | Sequence[str]
    seq_len: int
    _: KW_ONLY
    split: bool = True
    truncate: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.column, str):
            object.__setattr__(self, "column", tuple(dict.fromkeys(self.column)))
        if not isinstance(self.seq_len, int) or self.seq_len < 1:
            raise UsageError(f"Expected an integer seq_len >= 1, got seq_len={self.seq_len!r}.")
        if not self.columns or POSITION_IDS in self.columns:
            raise UsageError(
                f'Pack requires at least one column, and adds "{POSITION_IDS}" itself. '
                f"Got column={self.column!r}."
            )
        if self.split and self.truncate:
            raise UsageError(
                "truncate=True requires split=False. With split=True, long documents span several sequences."
            )

    @property
    def columns(self) -> list[str]:
        """The packed columns, without duplicates. The first provides each document's length."""
        return [self.column] if isinstance(self.column, str) else list(self.column)


@dataclass(frozen=True)
class PackingPolicy(BatchingPolicy):
    """The base of policies whose output is packed sequences."""

    pack: Pack
    outputs_rows = False

    @property
    @override
    def user_option(self) -> Pack:
        return self.pack

    @property
    @override
    def required_columns(self) -> Sequence[str]:
        return self.pack.columns

    @property
    @override
    def named_columns(self) -> Sequence[str]:
        return self.pack.columns

    @override
    def resolve_columns(self, requested: Sequence[str] | None, stored: Columns, url: str) -> list[str]:
        names = self.pack.columns
        stored.validate_names(names, url)
        for name in names:
            data_type = stored.schema.field(name).type
            if not is_list(data_type) or not _is_token_type(data_type.value_type):
                raise UsageError(
                    f'"{name}" is {format_type(data_type)}, but packing needs lists of numbers. '
                    "To create them from text, set `tokenize` when you ingest."
                )
        if set(requested or names) != set(names):
            raise UsageError(
                f"A packed sequence contains only the packed columns {names}, but columns={requested}."
            )
        return names

    @override
    def get_output_columns(self, stored: Columns) -> Columns:
        seq_len = self.pack.seq_len
        item_types = {field.name: _get_output_type(field.type.value_type) for field in stored.schema}
        item_types[POSITION_IDS] = pa.int64()
        schema = pa.schema({name: pa.list_(item_type, seq_len) for name, item_type in item_types.items()})
        return Columns(schema, {name: [seq_len] for name in item_types})

    @override
    def get_narrow_types(self, stored: Columns) -> dict[str, pa.DataType]:
        narrow_types = {POSITION_IDS: get_arrow_type(np.min_scalar_type(self.pack.seq_len))}
        for field in stored.schema:
            if pa.types.is_integer(field.type.value_type) and not _holds_unsigned_labels(field):
                narrow_types[field.name] = field.type.value_type
        return narrow_types

    def validate_block(self, block: ElementBlock) -> None:
        """Check that the selected rows of a block can be packed.

        Args:
            block: A block, with the order of its selected rows.

        Raises:
            UsageError: If a row has a null token, or packed columns of unequal lengths.
        """
        batch, row_order = block.batch, block.row_order
        first_column, *other_columns = self.pack.columns
        for name in other_columns:
            expected_lengths = get_row_lengths(batch, first_column)[row_order]
            lengths = get_row_lengths(batch, name)[row_order]
            mismatches = np.flatnonzero(lengths != expected_lengths)
            if len(mismatches):
                index = mismatches[0]
                row_index = block.first_row + block.get_stored_rows(row_order)[index]
                raise UsageError(
                    f"Row {row_index:,} has {expected_lengths[index]:,} items in "
                    f'"{first_column}", but {lengths[index]:,} in "{name}". Columns that are packed together '
                    "must be aligned."
                )
        for name in set(self.pack.columns).intersection(batch.schema.names):
            lists = batch[name]
            may_have_nulls = is_list(lists.type) and lists.values.null_count
            if may_have_nulls and lists.take(row_order).flatten().null_count:
                raise UsageError(f'"{name}" contains a null token, so it cannot be packed.')

    def _concatenate_spans(
        self, addresses: dict[str, Indices], lengths: Indices, stored: Columns
    ) -> dict[str, pa.Array]:
        """Return each column's spans, concatenated, and position ids that restart at every span."""
        arrays = {}
        for field in stored.schema:
            dtype = get_dtype(field.type.value_type)
            tokens = np.frombuffer(gather_bytes(addresses[field.name], dtype.itemsize * lengths), dtype)
            if dtype == np.uint64 and tokens.max(initial=0) > np.iinfo(np.int64).max:
                raise UsageError(
                    f'Pack gives int64, which cannot hold the value {tokens.max()} in "{field.name}".'
                )
            if _holds_unsigned_labels(field):
                tokens = tokens.astype(np.int64)
            if is_label_column(field.name):
                # Each label is predicted from the previous token, which here is in another document.
                tokens[compute_prefix_sums(lengths[lengths > 0])[:-1]] = cast_values(
                    IGNORED_LABEL, tokens.dtype
                )
            arrays[field.name] = tokens
        positions = np.arange(self.pack.seq_len, dtype=np.min_scalar_type(self.pack.seq_len))
        position_ids = gather_bytes(
            np.full(len(lengths), get_address(positions)), positions.itemsize * lengths
        )
        arrays[POSITION_IDS] = np.frombuffer(position_ids, positions.dtype)
        return {
            name: wrap_number_buffer(pa.py_buffer(array), get_arrow_type(array.dtype))
            for name, array in arrays.items()
        }

    def _split_into_sequences(self, arrays: dict[str, pa.Array]) -> dict[str, pa.Array]:
        seq_len = self.pack.seq_len
        return {name: pa.FixedSizeListArray.from_arrays(values, seq_len) for name, values in arrays.items()}


def _holds_unsigned_labels(field: pa.Field) -> bool:
    """Such a column cannot hold `IGNORED_LABEL` until it is widened."""
    return is_label_column(field.name) and pa.types.is_unsigned_integer(field.type.value_type)


def _is_token_type(data_type: pa.DataType) -> bool:
    return is_number(data_type) and data_type != pa.bool_()


def _get_output_type(item_type: pa.DataType) -> pa.DataType:
    return pa.int64() if pa.types.is_integer(item_type) else item_type
