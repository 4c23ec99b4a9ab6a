"""Slice one step from built columns, drop its failed rows, and run the user's functions on it.

This stage runs on the training thread, or in a worker process.
"""

import time
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardmill.errors import ShardmillError, UsageError
from shardmill.format.display import escape_control_characters, format_cell
from shardmill.loaders.collate.builder import KEY_COLUMN, VALID_COLUMN, BuiltSteps
from shardmill.loaders.collate.rows import RowCollator
from shardmill.loaders.collate.seeding import preserve_random_state, seed_generators
from shardmill.loaders.collate.tensors import convert_column, iter_row_items, slice_column, take_rows
from shardmill.loaders.decode.tasks import RowFailure
from shardmill.loaders.plan.hashing import derive_seed
from shardmill.loaders.scan.dataset_scan import DatasetScan
from shardmill.loaders.shuffle_buffer.address_table import (
    DATASET_INDEX_COLUMN,
    SEED_COLUMN,
    TRACKED_INDEX_COLUMN,
)

Transform = Callable[[Any], Any]


class RowError(ShardmillError):
    """A row could not be decoded or transformed."""


class FinishedStep(NamedTuple):
    """One step, ready for the user, and what its failed rows require of the caller."""

    output: Any
    """The batch or list of rows, without the skipped ones."""
    row_count: int
    """With the skipped rows."""
    skip_causes: Mapping[int, str]
    """By index in the step."""
    transform_nanoseconds: int = 0
    is_empty: bool = False
    """Whether every row was skipped, so that there is no batch."""


def convert_steps(steps: BuiltSteps) -> BuiltSteps:
    """Return `steps` with tensors in place of arrays, as `StepFinisher.finish` needs them.

    Args:
        steps: A result of `BatchBuilder.build`.
    """
    return replace(steps, columns=convert_column(steps.columns))


@dataclass(frozen=True)
class StepFinisher:
    """Turns a range of built rows into a batch, or into a list of rows."""

    scans: Sequence[DatasetScan]
    collator: RowCollator
    transforms: Sequence[Sequence[Transform]]
    """For each dataset, the functions to apply to its rows, in order."""
    skips_failures: bool
    outputs_rows: bool = False
    """Whether a step is a list of rows, and not a batch."""
    collate_fn: Transform | None = None
    batch_transform: Transform | None = None
    fills_batches: bool = False
    """Whether copies of a batch's other rows replace the skipped ones."""

    @property
    def runs_user_code(self) -> bool:
        return any(self.transforms) or bool(self.collate_fn or self.batch_transform)

    @property
    def needs_rows(self) -> bool:
        return self.outputs_rows or any(self.transforms) or bool(self.collate_fn)

    def finish(self, steps: BuiltSteps, start: int, stop: int) -> FinishedStep:
        """Return one step, without its failed rows and after the user's functions.

        Args:
            steps: A result of `convert_steps`.
            start: The first row.
            stop: One past the last row.

        Raises:
            RowError: If a row fails and is not skipped, or if `batch_transform` fails.
        """
        output = slice_column(steps.columns, start, stop)
        if steps.validate_views:
            steps.validate_views()
        causes = {
            row - start: self._describe_skip(steps.failures[row], steps, row)
            for row in sorted(steps.failures)
            if start <= row < stop
        }
        if self.needs_rows:
            output = self._split_rows(output)
        start_time = time.perf_counter_ns()
        if any(self.transforms):
            with preserve_random_state():
                self._transform_rows(output, steps, start, causes)
        is_valid = None if steps.is_valid is None else steps.is_valid[start:stop]
        if causes:
            kept_rows = [row for row in range(stop - start) if row not in causes]
            causes = {row: causes[row] for row in sorted(causes) if is_valid is None or is_valid[row]}
            if not kept_rows and not self.outputs_rows:
                return FinishedStep(None, stop - start, causes, is_empty=True)
            rows = list(islice(cycle(kept_rows), stop - start)) if self.fills_batches else kept_rows
            output = take_rows(output, rows)
            if is_valid is not None:
                is_valid = is_valid[rows] & (np.arange(len(rows)) < len(kept_rows))
        if not self.runs_user_code:
            return FinishedStep(_add_valid_mask(output, is_valid), stop - start, causes)
        if not self.outputs_rows:
            output = self._build_user_batch(output, is_valid, steps, start)
        return FinishedStep(output, stop - start, causes, time.perf_counter_ns() - start_time)

    def _split_rows(self, batch: dict[str, Any]) -> list[Any]:
        if self.outputs_rows and not any(self.transforms):
            return list(map(self.collator.row_type, iter_row_items(batch)))
        return list(map(dict, iter_row_items(batch)))

    def _transform_rows(self, rows: list[Any], steps: BuiltSteps, start: int, causes: dict[int, str]) -> None:
        seeds = steps.tracking[SEED_COLUMN].slice(start, len(rows)).to_pylist()
        dataset_indices = steps.tracking[DATASET_INDEX_COLUMN].slice(start, len(rows)).to_pylist()
        for index, (seed, dataset_index) in enumerate(zip(seeds, dataset_indices, strict=True)):
            if index in causes:
                continue
            seed_generators(seed)
            row = self.collator.mark_stored_values(rows[index])
            for transform in self.transforms[dataset_index]:
                try:
                    row = transform(row)
                except ImportError, MemoryError:
                    raise
                except Exception as error:
                    failure = RowFailure.from_error("transform", error)
                    causes[index] = self._describe_skip(failure, steps, start + index)
                    break
                if row is None:
                    raise UsageError("transform returned None. Return the row, and use filter= to drop rows.")
            rows[index] = self.collator.row_type(row) if self.outputs_rows and type(row) is dict else row

    def _build_user_batch(
        self, output: Any, is_valid: NDArray[np.bool_] | None, steps: BuiltSteps, start: int
    ) -> Any:
        seed = steps.tracking[SEED_COLUMN][start].as_py()
        if self.collate_fn:
            with preserve_random_state():
                seed_generators(derive_seed("collate", seed))
                output = self.collate_fn(output)
        elif self.needs_rows:
            output = self.collator.collate(output)
        if self.batch_transform:
            with preserve_random_state():
                seed_generators(derive_seed("batch", seed))
                try:
                    output = self.batch_transform(_add_valid_mask(output, is_valid))
                except Exception as error:
                    failure = RowFailure.from_error("batch_transform, on the batch that starts here,", error)
                    raise RowError(self._describe_failure(failure, steps, start)) from error
        return _add_valid_mask(output, is_valid)

    def _describe_skip(self, failure: RowFailure, steps: BuiltSteps, row: int) -> str:
        """Return why a row is skipped. Raises `RowError` unless failed rows are skipped."""
        cause = self._describe_failure(failure, steps, row)
        if not self.skips_failures:
            message = f'{cause.rstrip(".")}. To continue without such rows, set on_error="skip".'
            raise RowError(message) from failure.error
        return cause

    def _describe_failure(self, failure: RowFailure, steps: BuiltSteps, row: int) -> str:
        tracking = steps.tracking
        scan = self.scans[tracking[DATASET_INDEX_COLUMN][row].as_py()]
        origin = scan.describe_element(tracking[TRACKED_INDEX_COLUMN][row].as_py())
        if KEY_COLUMN in tracking:
            origin += f", key {format_cell(tracking[KEY_COLUMN], row, 200)}"
        return escape_control_characters(f"{origin}: {failure.description}")


def _add_valid_mask(batch: Any, is_valid: NDArray[np.bool_] | None) -> Any:
    if is_valid is not None:
        if not isinstance(batch, MutableMapping):
            raise UsageError(
                f'pad_last adds "{VALID_COLUMN}" to each batch, so your functions must return a dict.'
            )
        batch.setdefault(VALID_COLUMN, torch.from_numpy(is_valid))
    return batch
