"""Decode one column of a step in parallel tasks, into one array where the shapes allow."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.format.dtypes import is_tensor, to_array
from shardmill.format.values import to_values
from shardmill.loaders.decode.columns import Decode
from shardmill.loaders.decode.decoder import Decoder, decode_value
from shardmill.loaders.plan.arrays import Allocate, allocate_private

_MAX_TASK_ROWS = 16


class RowFailure(NamedTuple):
    """Why a row could not be decoded or transformed. A pickled copy has no `error`."""

    description: str
    """What failed, with the exception's type and message."""
    error: Exception | None = None

    @classmethod
    def from_error(cls, action: str, error: Exception) -> RowFailure:
        """Return the failure for an exception.

        Args:
            action: What failed, such as `"transform"`. It begins the description.
            error: The exception that was caught.
        """
        return cls(f"{action} failed with {type(error).__name__}: {error}", error)

    def __reduce__(self) -> tuple[type[RowFailure], tuple[str]]:
        return RowFailure, (self.description,)  # A library's exception may not pickle.


Failures = dict[int, RowFailure]
"""By row index."""


class DecodeTask(NamedTuple):
    """Values of one column to decode, with a seed for each."""

    column_name: str
    decoder: Decode
    values: pa.Array
    seeds: Sequence[int]


def run_task(task: DecodeTask) -> list[Any]:
    """Return each value decoded, or a `RowFailure` for it.

    Args:
        task: Runs on the calling thread. `ImportError` and `MemoryError` propagate.
    """
    results = []
    for value, seed in zip(to_values(task.values), task.seeds, strict=True):
        try:
            if isinstance(task.decoder, Decoder):
                results.append(decode_value(task.decoder, value, seed))
            else:
                results.append(None if value is None else task.decoder(value))
        except ImportError, MemoryError:
            raise
        except Exception as error:
            results.append(RowFailure.from_error(f'decoding "{task.column_name}"', error))
    return results


@dataclass(frozen=True)
class DecodePool:
    """Where decoding runs. By default, on the calling thread."""

    worker_count: int = 1
    map_calls: Callable[[Callable[[int], None], Iterable[int]], Iterable[None]] = map
    run_task: Callable[[DecodeTask], list[Any]] = run_task
    allocate: Allocate = allocate_private


class DecodedColumn:
    """The decoded values of one step. If `decoder` stacks, each is copied into one array as it arrives.

    Args:
        row_count: The rows in the step.
        decoder: Determines whether the values are stacked.
        pool: Allocates the stacked array.
    """

    def __init__(self, row_count: int, decoder: Decode, pool: DecodePool) -> None:
        self.values: list[Any] = [None] * row_count
        self._stacks = isinstance(decoder, Decoder) and decoder.stacks
        self._allocate = pool.allocate
        self._lock = threading.Lock()
        self._stack: NDArray[Any] | None = None
        self._stacked_rows: set[int] = set()

    def set_value(self, row_index: int, value: Any) -> None:
        """Store one row's result. Several threads may call it, for different rows.

        Args:
            row_index: The row's index in the step.
            value: The decoder's result. The first array sets the shape and dtype of the stack.
        """
        self.values[row_index] = value
        if not (self._stacks and (isinstance(value, np.ndarray) or is_tensor(value))):
            return
        array = to_array(value)
        with self._lock:
            if self._stack is None:
                memory = self._allocate(len(self.values) * array.nbytes)
                self._stack = np.ndarray((len(self.values), *array.shape), array.dtype, memory)
        if (array.shape, array.dtype) == (self._stack.shape[1:], self._stack.dtype):
            self._stack[row_index] = array
            self._stacked_rows.add(row_index)
            self.values[row_index] = self._stack[row_index, ...]

    def get_stack(self, failed_rows: Iterable[int]) -> NDArray[Any] | None:
        """Return one array, unless a row that did not fail is null or differs in shape from the others.

        Args:
            failed_rows: The indices of rows whose part of the array may be uninitialised.
        """
        is_complete = len(self._stacked_rows.union(failed_rows)) == len(self.values)
        return self._stack if is_complete else None


def decode_column(task: DecodeTask, pool: DecodePool, failures: Failures) -> DecodedColumn:
    """Split `task` among the pool's workers. Rows that fail are added to `failures`.

    Args:
        task: One column of a step, with its decoder and its rows' seeds.
        pool: Runs the decoding tasks, and allocates their output.
        failures: Receives each row that fails, by its index.

    Returns:
        The decoded values, with None for the rows that failed.
    """
    row_count = len(task.values)
    column = DecodedColumn(row_count, task.decoder, pool)
    task_rows = max(1, min(_MAX_TASK_ROWS, row_count // (2 * pool.worker_count)))

    def decode_rows(start: int) -> None:
        rows = slice(start, start + task_rows)
        results = pool.run_task(task._replace(values=task.values[rows], seeds=task.seeds[rows]))
        for row_index, result in enumerate(results, start):
            if isinstance(result, RowFailure):
                failures.setdefault(row_index, result)
            else:
                column.set_value(row_index, result)

    list(pool.map_calls(decode_rows, range(0, row_count, task_rows)))
    return column
