"""The one call between a reader and the chunk writer: the user's transform, and then the `RowPipeline`.

A source row is accepted or rejected as a unit: if a transform makes three rows of it and one violates a rule,
none is stored. Only the transform's effects are counted here, so that a row lost by a bug breaks the sum:

    read + added == written + rejected + dropped
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.format.columns import Columns
from shardmill.format.types import list_json_fields
from shardmill.table.rejects import Reject
from shardmill.tasks.config.row_settings import RowSettings
from shardmill.tasks.config.type_names import parse_type
from shardmill.tasks.config.user_code import load_function
from shardmill.tasks.conversion.row_pipeline import RowPipeline
from shardmill.tasks.readers.rows import ReadOptions, Rows
from shardmill.tasks.transforms.input_types import InputTypes, Row
from shardmill.tasks.transforms.user_function import (
    OutputBatchBuilder,
    call_on_batch,
    call_on_row,
    is_aligned,
)
from shardmill.tasks.validation.violations import RejectedRowError, Violation

_SPLIT_FACTOR = 16
"""The number of parts into which a failing slice is split, to find its invalid rows."""
_MAX_ROWS_AS_DICTS = 4096
_EXTRA_REJECTS = 20
"""The search for rejected rows continues this far past the limit, so that a few are all reported."""


@dataclass
class ProcessedRows:
    """The outcome of one `Rows`.

    Attributes:
        read_count: The number of source rows.
        rejects: The rejected rows, including the reader's, by position.
        batches: The accepted rows.
        dropped_count: The number of source rows for which the transform returned none.
        added_count: The number of rows that the transform returned beyond one for each source row.
        is_stopped: Whether the reject limit ended processing early. `read_count` then covers only the rows
            that were processed.
        searched_reject_count: The number of rejects when a batch transform's search last compared it with
            the limit. The outcome is the same under any limit that is not lower.
    """

    read_count: int
    rejects: list[Reject]
    batches: list[pa.RecordBatch] = field(default_factory=list)
    dropped_count: int = 0
    added_count: int = 0
    is_stopped: bool = False
    searched_reject_count: float = -math.inf


@dataclass(frozen=True)
class ProcessorState:
    """All that a `BatchProcessor` carries from one `Rows` of a shard to the next.

    Attributes:
        object_types: The items of `OutputBatchBuilder.object_types`, whose order matters.
        columns_to_infer: See `RowPipeline`.
        reject_count: The number of rejected rows that count towards the limit of a batch transform's search.
    """

    object_types: tuple[tuple[str, pa.DataType], ...]
    columns_to_infer: frozenset[str]
    reject_count: int


class BatchProcessor:
    """Transforms and validates the rows of one shard.

    Args:
        settings: The settings of the run.
        existing_columns: The columns of the dataset that the rows are appended to, if any.
        flat_tensors: Whether that dataset stores tensors as format 1 did.
        use_second_engine: Whether gigatoken may be used. Otherwise `tokenizers` encodes every text.
        max_rejected_rows: Past this count the run fails, so a batch transform is called on no more slices.

    Attributes:
        read_options: How to read the rows, so that no value changes before it reaches the transform or a
            `json` column.
        seen_names: The dotted names of the columns and fields so far, for `validate_column_names`.

    Raises:
        UsageError: If a function or tokenizer that `settings` names cannot be loaded.
    """

    def __init__(
        self,
        settings: RowSettings,
        existing_columns: Columns | None = None,
        flat_tensors: bool = False,
        use_second_engine: bool = True,
        max_rejected_rows: float = math.inf,
    ) -> None:
        transform = settings.transform
        self._max_reject_count = max_rejected_rows + _EXTRA_REJECTS
        self._reject_count = 0
        self._function = transform.load_function() if transform else None
        self._is_per_batch = transform is not None and transform.per == "batch"
        self._pipeline = RowPipeline(settings, existing_columns, flat_tensors, use_second_engine)
        json_names = _get_json_names(settings, existing_columns)
        self._batch_builder = OutputBatchBuilder(json_names)
        self.read_options = ReadOptions(
            json_names=frozenset() if transform else json_names,
            reader=load_function(settings.reader) if settings.reader else None,
            as_values=transform is not None and not self._is_per_batch,
            required_columns=_get_required_columns(settings),
        )
        self.seen_names = self._pipeline.seen_names

    def get_state(self) -> ProcessorState:
        """Return the state on which the outcome of the next rows depends."""
        object_types = tuple(self._batch_builder.object_types.items())
        return ProcessorState(object_types, frozenset(self._pipeline.columns_to_infer), self._reject_count)

    def set_state(self, state: ProcessorState) -> None:
        """Continue from the state of another processor with the same settings.

        Args:
            state: A result of its `get_state`.
        """
        self._batch_builder.object_types = dict(state.object_types)
        self._pipeline.columns_to_infer = set(state.columns_to_infer)
        self._reject_count = state.reject_count

    def is_outcome_valid(self, processed: ProcessedRows, assumed_state: ProcessorState) -> bool:
        """Return whether this processor would give the same outcome for its next rows.

        Args:
            processed: The outcome that another processor gave for them.
            assumed_state: The earlier state of this processor, from which the other one started.
        """
        if replace(assumed_state, reject_count=self._reject_count) != self.get_state():
            return False
        return processed.searched_reject_count <= self._max_reject_count - self._reject_count

    def __call__(self, rows: Rows) -> ProcessedRows:
        """Process the next rows of the shard.

        Args:
            rows: Rows that were read with `read_options`.

        Returns:
            The accepted and the rejected rows, and the counts.

        Raises:
            UsageError: If a setting cannot be applied to these rows.
            BadShardError: If the rows' parsing was deferred, and shows that the shard is invalid.
        """
        if rows.parse_deferred:
            rows = rows.parse_deferred()
        job = _BatchJob(rows, self._pipeline)
        row_indices = range(rows.batch.num_rows)
        if self._function is None:
            job.validate_rows(rows.batch, row_indices)
        elif self._is_per_batch:
            job.transform_batch(self._function, row_indices, self._max_reject_count - self._reject_count)
            self._reject_count += len(job.result.rejects)
        else:
            for start in row_indices[::_MAX_ROWS_AS_DICTS]:
                slice_indices = row_indices[start : start + _MAX_ROWS_AS_DICTS]
                job.transform_rows(self._function, self._batch_builder, slice_indices)
        job.result.rejects.sort(key=lambda reject: reject.position)
        return job.result


def _get_json_names(settings: RowSettings, existing_columns: Columns | None) -> frozenset[str]:
    """Return the dotted names of the fields that must be kept as JSON."""
    fields = [pa.field(name, parse_type(rule.type)) for name, rule in settings.columns.items() if rule.type]
    if existing_columns:
        fields.extend(existing_columns.schema)
    # A chat template renders an object's keys in their order, and a struct has one order for all rows.
    return frozenset(list_json_fields(fields)) | settings.chat_columns


def _get_required_columns(settings: RowSettings) -> frozenset[str]:
    """Return every name that the settings use, with its dotted prefixes. Empty means all columns."""
    if settings.transform or not settings.keep:
        return frozenset()
    names = [*settings.keep, *settings.columns, *settings.chat_columns]
    names += [entry.column for entry in settings.tokenize]
    return frozenset(prefix for name in names for prefix in accumulate(name.split("."), "{}.{}".format))


class _BatchJob:
    """The state of processing one `Rows`. All `row_indices` are ascending indices into its batch."""

    def __init__(self, rows: Rows, pipeline: RowPipeline) -> None:
        self.result = ProcessedRows(rows.read_count, list(rows.rejects))
        self._rows = rows
        self._pipeline = pipeline

    def transform_rows(
        self, function: Callable[[Row], Any], batch_builder: OutputBatchBuilder, row_indices: range
    ) -> None:
        input_rows = self._rows.to_dicts(row_indices.start, row_indices.stop)
        input_types = InputTypes(self._slice_batch(row_indices), input_rows, batch_builder.json_names)
        outputs: dict[int, list[Row]] = {}
        for row_index, input_row in zip(row_indices, input_rows, strict=True):
            try:
                outputs[row_index] = call_on_row(function, input_row)
            except RejectedRowError as error:
                self._reject_row(row_index, error.violation)

        def process_slice(slice_indices: Sequence[int]) -> None:
            output_rows = [row for row_index in slice_indices for row in outputs[row_index]]
            output_counts = [len(outputs[row_index]) for row_index in slice_indices]
            origins = np.repeat(slice_indices, output_counts) - row_indices.start
            batch = batch_builder.build_batch(output_rows, input_types, origins)
            self.validate_rows(batch, slice_indices, output_counts)

        self._process_or_split(process_slice, list(outputs))

    def transform_batch(
        self, function: Callable[[pa.RecordBatch], Any], row_indices: range, max_rejects: float
    ) -> None:
        def process_slice(slice_indices: Sequence[int]) -> None:
            if len(slice_indices) < len(row_indices):
                self.result.searched_reject_count = len(self.result.rejects)
                if self.result.searched_reject_count > max_rejects:
                    self.result.is_stopped = True
                    self.result.read_count -= len(slice_indices)
                    return
            input_batch = self._slice_batch(slice_indices)
            output_batch = call_on_batch(function, input_batch)
            if is_aligned(input_batch, output_batch):
                self.validate_rows(output_batch, slice_indices)
                return
            batch, violations = self._pipeline.run_steps(output_batch)
            if violations.by_row:  # The source rows of the invalid rows are unknown.
                raise RejectedRowError(*violations.by_row[min(violations.by_row)])
            self._accept_batch(batch, [output_batch.num_rows - input_batch.num_rows])

        self._process_or_split(process_slice, row_indices)

    def validate_rows(
        self, batch: pa.RecordBatch, row_indices: Sequence[int], output_counts: Sequence[int] = ()
    ) -> None:
        """Accept or reject each source row. Each has `output_counts` rows in `batch`, or by default one."""
        batch, violations = self._pipeline.run_steps(batch)
        source_violations: dict[int, Violation] = {}
        if violations.by_row:
            origins = np.repeat(row_indices, output_counts or 1)
            for output_index in sorted(violations.by_row):
                source_violations.setdefault(int(origins[output_index]), violations.by_row[output_index])
            batch = batch.filter(~np.isin(origins, list(source_violations)))
        batch = self._pipeline.narrow_json_columns(batch, bool(source_violations))
        for row_index, violation in source_violations.items():
            self._reject_row(row_index, violation)
        count_changes = [
            output_count - 1
            for row_index, output_count in zip(row_indices, output_counts, strict=False)
            if row_index not in source_violations
        ]
        self._accept_batch(batch, count_changes)

    def _process_or_split(
        self, process_slice: Callable[[Sequence[int]], None], row_indices: Sequence[int]
    ) -> None:
        """Process the rows together. If that fails, recurse on their parts to isolate each invalid row."""
        if not row_indices:
            return
        try:
            process_slice(row_indices)
        except RejectedRowError as error:
            if len(row_indices) == 1:
                self._reject_row(row_indices[0], error.violation)
                return
        else:
            return
        part_length = math.ceil(len(row_indices) / _SPLIT_FACTOR)
        for start in range(0, len(row_indices), part_length):
            self._process_or_split(process_slice, row_indices[start : start + part_length])

    def _slice_batch(self, row_indices: Sequence[int]) -> pa.RecordBatch:
        return self._rows.batch.slice(row_indices[0], len(row_indices))

    def _accept_batch(self, batch: pa.RecordBatch, count_changes: list[int]) -> None:
        if batch.num_rows:
            self.result.batches.append(batch)
        self.result.dropped_count -= sum(change for change in count_changes if change < 0)
        self.result.added_count += sum(change for change in count_changes if change > 0)

    def _reject_row(self, row_index: int, violation: Violation) -> None:
        position = int(self._rows.positions[row_index])
        raw_record = self._rows.get_raw_record(position)
        self.result.rejects.append(Reject(position, violation.reason, violation.detail, raw_record))
