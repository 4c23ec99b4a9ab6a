"""Which positions of an epoch's global stream one consumer reads, step by step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import override

import numpy as np

from shardmill.loaders.plan.arrays import Indices
from shardmill.loaders.plan.steps import Steps
from shardmill.loaders.plan.worker_assignment import RowRange

_ROWS_PER_STEP = 64


class Schedule(ABC):
    """Subclasses are frozen and picklable."""

    @property
    @abstractmethod
    def step_count(self) -> int: ...

    @property
    @abstractmethod
    def step_size(self) -> int:
        """The elements in a full step."""

    @abstractmethod
    def get_positions(self, steps: range) -> tuple[Indices, list[int]]:
        """Return the positions of `steps`, concatenated, and how many each step has.

        Args:
            steps: Consecutive step indices.
        """

    def get_valid_count(self, step: int) -> int | None:
        """Return how many of a step's elements are not padding, or None if steps are never padded.

        Args:
            step: Counted from this schedule's first step.
        """
        return None

    def get_row_slice(self, step: int) -> slice:
        """Return the rows of its bin that a step takes, if a step is one bin.

        Args:
            step: Counted from this schedule's first step.
        """
        return slice(None)


@dataclass(frozen=True)
class BatchSchedule(Schedule):
    """One rank's batches."""

    steps: Steps
    rank: int

    @property
    @override
    def step_count(self) -> int:
        return self.steps.count_steps(self.rank)

    @property
    @override
    def step_size(self) -> int:
        return self.steps.batch_size

    @override
    def get_positions(self, steps: range) -> tuple[Indices, list[int]]:
        return self.steps.get_positions(self.rank, steps)

    @override
    def get_valid_count(self, step: int) -> int | None:
        return self.steps.get_valid_count(self.rank, step)

    @override
    def get_row_slice(self, step: int) -> slice:
        return self.steps.get_row_slice(self.rank, step)


@dataclass(frozen=True)
class RowSchedule(Schedule):
    """Single rows. A step is the rows that become Python objects at one time."""

    rows: RowRange

    @property
    @override
    def step_count(self) -> int:
        return -(-self.rows.row_count // _ROWS_PER_STEP)

    @property
    @override
    def step_size(self) -> int:
        return _ROWS_PER_STEP

    @override
    def get_positions(self, steps: range) -> tuple[Indices, list[int]]:
        stop = min(steps.stop * _ROWS_PER_STEP, self.rows.row_count)
        positions = self.rows.get_positions(steps.start * _ROWS_PER_STEP, stop)
        step_sizes = [_ROWS_PER_STEP] * (len(steps) - 1)
        return positions, [*step_sizes, len(positions) - sum(step_sizes)]


@dataclass(frozen=True)
class SubstituteSchedule(Schedule):
    """One step of copies of a single element."""

    position: int
    copy_count: int
    valid_count: int | None

    @property
    @override
    def step_count(self) -> int:
        return 1

    @property
    @override
    def step_size(self) -> int:
        return self.copy_count

    @override
    def get_positions(self, steps: range) -> tuple[Indices, list[int]]:
        return np.full(self.copy_count, self.position), [self.copy_count]

    @override
    def get_valid_count(self, step: int) -> int | None:
        return self.valid_count
