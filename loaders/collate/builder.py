"""Decode, pad and lay out gathered rows. This stage runs outside the training thread, and needs no torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.errors import UsageError
from shardmill.format.columns import Columns, ElementSpec
from shardmill.format.types import iter_leaves
from shardmill.loaders.batching.policy import BatchingPolicy
from shardmill.loaders.collate.columns import (
    WIDENED_TYPES,
    DecodedValues,
    NarrowIntegers,
    RaggedLists,
    RowVectors,
    estimate_row_nbytes,
    lay_out_column,
    to_numpy,
)
from shardmill.loaders.collate.pad import Pad
from shardmill.loaders.decode.array import DecodeArray
from shardmill.loaders.decode.columns import ColumnDecoders, Decode
from shardmill.loaders.decode.decoder import Decoder
from shardmill.loaders.decode.device_plan import EncodedImages, is_device_column, plan_images
from shardmill.loaders.decode.tasks import (
    DecodedColumn,
    DecodePool,
    DecodeTask,
    Failures,
    RowFailure,
    decode_column,
)
from shardmill.loaders.scan.dataset_scan import DatasetScan
from shardmill.loaders.shuffle_buffer.address_table import (
    DATASET_INDEX_COLUMN,
    SEED_COLUMN,
    TRACKED_INDEX_COLUMN,
    TableLayout,
)

VALID_COLUMN = "__valid__"
"""Marks a batch's real rows, as opposed to the copies that pad it."""
KEY_COLUMN = "__key__"

_TRACKING_COLUMNS = (DATASET_INDEX_COLUMN, TRACKED_INDEX_COLUMN, SEED_COLUMN, KEY_COLUMN)
_MIN_VECTOR_LENGTH = 64
"""In a row, a vector of this length or more is a NumPy array, and a shorter one is a list."""


@dataclass(frozen=True)
class BuiltSteps:
    """One step or more, in the batch layout of `columns.py`."""

    columns: dict[str, Any]
    step_offsets: list[int]
    tracking: dict[str, pa.Array]
    """Each row's origin and seed, if anything needs them."""
    is_valid: NDArray[np.bool_] | None
    failures: Failures
    validate_views: Callable[[], None] | None = None
    """Set if a column still refers to mapped blocks. Call it after reading that column."""


@dataclass(frozen=True)
class BatchBuilder:
    """Raises `UsageError` on construction if an option does not apply to the columns."""

    policy: BatchingPolicy
    stored_columns: Columns
    decoders: ColumnDecoders
    pads: Sequence[Pad]
    dataset_column: str | None
    builds_rows: bool = False
    """Whether the columns will be split into rows, for the user or for their function."""
    needs_seeds: bool = False
    """Whether a later stage runs the user's code."""
    decodes_on_device: bool = False
    transfers_arrays: bool = False
    """Whether the arrays will be copied to a device or to page-locked memory, in their final dtype."""

    @classmethod
    def create(
        cls,
        scans: Sequence[DatasetScan],
        decode: Mapping[str, Decode],
        pads: Sequence[Pad],
        dataset_column: str | None,
    ) -> BatchBuilder:
        """Return a builder for the merged columns of `scans`.

        Args:
            scans: This job's datasets, in the order of the mixture.
            decode: The decoder of each column name or pattern.
            pads: The `pad` option.
            dataset_column: The name of a new column that holds each row's dataset index, if any.

        Raises:
            UsageError: If an option does not apply to the columns, or `dataset_column` is one of them.
        """
        policy, url = scans[0].policy, scans[0].source.url
        stored_columns = Columns.merge([scan.columns for scan in scans])
        columns = policy.get_output_columns(stored_columns)
        decoders = ColumnDecoders.resolve(decode, columns, url)
        columns.validate_names({pad.column for pad in pads}.difference(decoders.alternatives), url)
        for pad in pads:
            pad.validate(columns.schema, decoders)
            policy.validate_padding(pad.column, pad.length)
        if dataset_column in columns.schema.names:
            raise UsageError(f'dataset_column is "{dataset_column}", which is a column already. Rename it.')
        return cls(policy, stored_columns, decoders, pads, dataset_column)

    @cached_property
    def output_columns(self) -> Columns:
        """The columns before decoding and padding."""
        return self.policy.get_output_columns(self.stored_columns)

    @cached_property
    def element_nbytes(self) -> int:
        """The minimum size of an element in batch layout, even if its block lacks these columns."""
        specs = self.output_columns.element_specs
        nbytes = estimate_row_nbytes(self.output_columns.schema, specs)
        for name, item_type in self._narrow_types.items():
            spec = specs[name]
            if self._defers_widening and isinstance(spec, list):
                nbytes -= math.prod(spec) * (pa.int64().byte_width - item_type.byte_width)
        return nbytes

    @property
    def decodes_files(self) -> bool:
        return bool(self.decoders.file_decoders)

    @property
    def is_stepwise(self) -> bool:
        """Whether to build one step at a time: decoding inflates rows, and padding depends on the batch."""
        return bool(self.pads) or self.decodes_files

    @cached_property
    def device_columns(self) -> set[str]:
        """The columns whose JPEGs are left encoded, for the device."""
        if not self.decodes_on_device:
            return set()
        alternatives = {name for names in self.decoders.alternatives.values() for name in names}
        return {
            name
            for name, decoder in self.decoders.file_decoders.items()
            if name not in alternatives and is_device_column(decoder, self.decoders.schema.field(name).type)
        }

    @property
    def list_columns(self) -> frozenset[str]:
        """The decoded columns whose shape may vary, so that a batch holds a list of their values."""
        decoders = self.decoders
        names = {
            name
            for name in (*decoders.alternatives, *decoders.file_decoders)
            if not decoders.is_stacked(name)
        }
        for name, decoder in decoders.list_decoders.items():
            if decoder.shape is None and not self.output_columns.element_specs[name]:
                names.add(name)
        return frozenset(names.difference(pad.column for pad in self.pads))

    def create_layout(self) -> TableLayout:
        """Return the layout of the address table, which gathers the columns that this builder needs."""
        has_decoders = self.decodes_files or bool(self.decoders.list_decoders)
        is_tracked = has_decoders or self.needs_seeds or bool(self.dataset_column)
        return TableLayout(
            self.policy, replace(self.stored_columns, element_specs=self._element_specs), is_tracked
        )

    def decode(self, rows: pa.RecordBatch, pool: DecodePool, failures: Failures) -> dict[str, Any]:
        """Return a `DecodedColumn` or `EncodedImages` for each decoded column.

        Args:
            rows: The gathered rows of one step.
            pool: Runs the decoding tasks, and allocates their output.
            failures: Receives each row that fails, by its index.
        """
        decoded: dict[str, Any] = {}
        for name in filter(self.decoders.file_decoders.__contains__, rows.schema.names):
            task = DecodeTask(
                name, self.decoders.file_decoders[name], rows[name], rows[SEED_COLUMN].to_pylist()
            )
            images = plan_images(task, pool, failures) if name in self.device_columns else None
            decoded[name] = images or decode_column(task, pool, failures)
        for pattern, names in self.decoders.alternatives.items():
            decoded[pattern] = self._merge_alternatives(pattern, [decoded[name] for name in names], pool)
        return decoded

    def build(
        self, rows: pa.RecordBatch, step_offsets: list[int], decoded: Mapping[str, Any], failures: Failures
    ) -> BuiltSteps:
        """Lay out `rows`, with the result of `decode` in place of the decoded columns.

        Args:
            rows: The gathered rows of one step or more.
            step_offsets: The first row of each step, followed by the row count.
            decoded: By column name. Empty if no file is decoded.
            failures: The rows that failed to decode. Lists of the wrong shape are added.

        Returns:
            The padded columns in batch layout, with the tracking columns set apart.
        """
        arrays = dict(zip(rows.schema.names, rows.columns, strict=True))
        decoded = {**decoded, **self._validate_list_shapes(arrays, failures)}
        pads = {pad.column: pad for pad in self.pads}
        columns: dict[str, Any] = {}
        for name, element_spec in (self._element_specs | dict.fromkeys(self.decoders.alternatives)).items():
            if name in pads and self.decoders.is_decoded(name):
                values = [
                    None if row in failures else value for row, value in enumerate(decoded[name].values)
                ]
                columns |= pads[name].pad_decoded(values, self.decoders.get_pad_axis(name) or 0)
            elif name in pads:
                columns |= pads[name].pad_lists(arrays[name])
            elif name in decoded:
                columns[name] = self._lay_out_decoded(name, decoded[name], failures)
            else:
                columns[name] = self._lay_out_stored(name, arrays[name], element_spec)
        if self.dataset_column:
            dataset_indices = arrays[DATASET_INDEX_COLUMN]
            columns[self.dataset_column] = (
                dataset_indices if self.builds_rows else to_numpy(dataset_indices).copy()
            )
        tracking = {
            name: arrays[name] for name in _TRACKING_COLUMNS if name in arrays and SEED_COLUMN in arrays
        }
        is_valid = to_numpy(arrays[VALID_COLUMN]) if VALID_COLUMN in arrays else None
        return BuiltSteps(columns, step_offsets, tracking, is_valid, failures)

    def build_step(self, rows: pa.RecordBatch) -> BuiltSteps:
        """Decode and lay out one step on the calling thread.

        Args:
            rows: The gathered rows of one step.

        Returns:
            A single step, with the rows that failed in its `failures`.
        """
        failures: Failures = {}
        return self.build(rows, [0, rows.num_rows], self.decode(rows, DecodePool(), failures), failures)

    @cached_property
    def _element_specs(self) -> dict[str, ElementSpec]:
        """The spec in which each column is gathered. In rows, only long vectors are not plain values."""
        specs = self.output_columns.element_specs
        specs = specs | dict.fromkeys(pad.column for pad in self.pads if pad.column in specs)
        if not (self.builds_rows and self.policy.outputs_rows):
            return specs
        return {
            name: spec if name in self.decoders.list_decoders or _is_long_vector(spec) else None
            for name, spec in specs.items()
        }

    def _lay_out_stored(self, name: str, array: pa.Array, element_spec: ElementSpec) -> Any:
        if name in self.decoders.list_decoders:
            return (
                lay_out_column(name, array, element_spec)
                if element_spec
                else RaggedLists.from_arrow(name, array)
            )
        if element_spec and self.builds_rows and self.policy.outputs_rows:
            return RowVectors(lay_out_column(name, array, element_spec))
        if isinstance(element_spec, list) and name in self._narrow_types:
            integers = NarrowIntegers.from_arrow(name, array, element_spec)
            return integers if self._defers_widening else integers.widen_rows()
        return lay_out_column(name, array, element_spec)

    @cached_property
    def _narrow_types(self) -> dict[str, pa.DataType]:
        """The item type in which each int64 tensor column is gathered, if that is another."""
        narrow_types = self.policy.get_narrow_types(self.stored_columns)
        for field in self.output_columns.schema:
            if (
                isinstance(self._element_specs[field.name], list)
                and field.name not in self.decoders.list_decoders
            ):
                [(_, item_type)] = iter_leaves(field.type)
                if item_type in WIDENED_TYPES:
                    narrow_types[field.name] = item_type
        return narrow_types

    @property
    def _defers_widening(self) -> bool:
        return not (self.builds_rows or self.transfers_arrays)

    def _lay_out_decoded(self, name: str, column: DecodedColumn | EncodedImages, failures: Failures) -> Any:
        if isinstance(column, EncodedImages):
            return column
        stack = column.get_stack(failures)
        if stack is not None:
            return stack
        if name in self.decoders.list_decoders or isinstance(self.decoders.get_decoder(name), Decoder):
            return DecodedValues(column.values)
        return column.values

    def _merge_alternatives(
        self, pattern: str, columns: list[DecodedColumn], pool: DecodePool
    ) -> DecodedColumn:
        if len(columns) == 1:
            return columns[0]
        merged = DecodedColumn(len(columns[0].values), self.decoders.get_decoder(pattern), pool)
        for row_index, values in enumerate(zip(*(column.values for column in columns), strict=True)):
            merged.set_value(row_index, next((value for value in values if value is not None), None))
        return merged

    def _validate_list_shapes(
        self, arrays: Mapping[str, pa.Array], failures: Failures
    ) -> dict[str, DecodedColumn]:
        """Stack the lists whose `DecodeArray` has a shape that the dataset does not guarantee."""
        return {
            name: _stack_lists(name, arrays[name], decoder, failures)
            for name, decoder in self.decoders.list_decoders.items()
            if decoder.shape is not None and self._element_specs[name] != list(decoder.shape)
        }


def _stack_lists(name: str, lists: pa.Array, decoder: DecodeArray, failures: Failures) -> DecodedColumn:
    column = DecodedColumn(len(lists), decoder, DecodePool())
    items, lengths, is_valid = RaggedLists.from_arrow(name, lists)
    for row_index, array in enumerate(np.split(items, np.cumsum(lengths)[:-1])):
        try:
            if is_valid[row_index]:
                decoder.validate_shape(array.shape)
                column.set_value(row_index, array)
        except ValueError as error:
            failures.setdefault(row_index, RowFailure.from_error(f'decoding "{name}"', error))
    return column


def _is_long_vector(element_spec: ElementSpec) -> bool:
    return isinstance(element_spec, list) and math.prod(element_spec) >= _MIN_VECTOR_LENGTH
