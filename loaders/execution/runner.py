"""Run a pass to its finished steps, and count and replace the rows that `on_error="skip"` leaves out."""

import atexit
import logging
import time
import weakref
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from shardmill.loaders.collate.builder import BuiltSteps
from shardmill.loaders.collate.finisher import FinishedStep, RowError, StepFinisher, convert_steps
from shardmill.loaders.execution.device import Transfer
from shardmill.loaders.execution.executor import InProcessExecutor
from shardmill.loaders.execution.executor_choice import create_executor
from shardmill.loaders.execution.pass_plan import PassPlan
from shardmill.loaders.execution.schedules import SubstituteSchedule
from shardmill.loaders.execution.user_workers import WorkerOptions, finish_in_workers
from shardmill.loaders.plan.hashing import derive_seed
from shardmill.loaders.sources.counters import Counters

_MIN_SKIP_LIMIT = 100
_MAX_SKIPPED_FRACTION = 0.01
_SUBSTITUTE_ATTEMPTS = 32

_log = logging.getLogger("shardmill")
_open_passes: weakref.WeakSet[Generator[FinishedStep]] = weakref.WeakSet()


@atexit.register
def _close_open_passes() -> None:
    """Release threads and processes now, since the interpreter clears modules before it closes generators."""
    for steps in list(_open_passes):
        with suppress(ValueError):  # A daemon thread is running it.
            steps.close()


@dataclass
class PassRunner:
    """Runs one `PassPlan`, and enforces `max_skipped` over it."""

    plan: PassPlan
    finisher: StepFinisher
    counters: Counters
    max_skipped: int | None
    _read_count: int = 0
    _skipped_count: int = 0

    def iter_steps(
        self, transfer: Transfer | None = None, workers: WorkerOptions | None = None
    ) -> Generator[FinishedStep]:
        """Yield each step. The caller passes its causes to `record_skips`, and its batch to `transfer`.

        Args:
            transfer: Moves steps to a device or to page-locked memory in advance, where it can.
            workers: The processes for the user's functions. By default, those run on the calling thread.
        """
        if workers and self.finisher.runs_user_code:
            pin_memory = bool(transfer and transfer.pins_memory)
            steps = finish_in_workers(self.plan, self.finisher, workers, self.counters, pin_memory)
        else:
            steps = self._finish_steps(transfer)
        _open_passes.add(steps)
        with closing(steps):
            for step in steps:
                self._read_count += step.row_count
                if step.transform_nanoseconds:
                    self.counters.add("transform", step.transform_nanoseconds)
                yield step

    def record_skips(self, causes: Iterable[str]) -> None:
        """Log and count skipped rows.

        Args:
            causes: One description for each row.

        Raises:
            RowError: If the pass exceeds `max_skipped`, or the default limit.
        """
        limit = self.max_skipped
        if limit is None:
            limit = max(_MIN_SKIP_LIMIT, int(_MAX_SKIPPED_FRACTION * self._read_count))
        for cause in causes:
            self._skipped_count += 1
            if self._skipped_count > limit:
                raise RowError(
                    f"{cause.rstrip('.')}. That makes {self._skipped_count:,} failed rows of "
                    f"{self._read_count:,} in this pass, and the limit is {limit:,}. Fix the cause, or raise "
                    "max_skipped."
                )
            self.counters.add("skipped", 1)
            _log.warning("Skipped %s", cause)

    def build_substitute(self, seed: int, copy_count: int = 1, valid_count: int | None = None) -> Any:
        """Return a step of one valid element. It depends only on the order and `seed`, as a resume needs.

        Args:
            seed: Chooses the element.
            copy_count: How many copies of it the step has.
            valid_count: How many of them `VALID_COLUMN` marks as real, or None for no such column.

        Raises:
            RowError: If every element that it tries fails too.
        """
        element_count = sum(self.plan.epoch.interleave.element_counts)
        builder = replace(self.plan.builder, decodes_on_device=False)
        causes: list[str] = []
        for attempt in range(_SUBSTITUTE_ATTEMPTS):
            position = derive_seed("stand-in", seed, attempt) % element_count
            schedule = SubstituteSchedule(position, copy_count, valid_count)
            plan = replace(self.plan, schedules=[schedule], builder=builder)
            [built] = InProcessExecutor(plan, self.counters).iter_steps()
            step = self.finisher.finish(convert_steps(built), *built.step_offsets)
            if len(step.skip_causes) < step.row_count and not step.is_empty:
                self.counters.add("repeated", step.row_count)
                return step.output
            causes += step.skip_causes.values()
        raise RowError(
            f"{_SUBSTITUTE_ATTEMPTS} rows from all over the dataset failed too. {' '.join(causes[:1])}"
        )

    def _finish_steps(self, transfer: Transfer | None) -> Generator[FinishedStep]:
        executor = create_executor(self.plan, self.counters)
        if transfer and not self.finisher.runs_user_code:  # The user's functions get tensors on the CPU.
            built_steps = transfer.prefetch_steps(executor, self.counters)
        else:
            built_steps = executor.iter_steps()
        with closing(built_steps):
            for built in built_steps:
                yield from self._slice_steps(convert_steps(built))

    def _slice_steps(self, built: BuiltSteps) -> Generator[FinishedStep]:
        for start, stop in pairwise(built.step_offsets):
            start_time = time.perf_counter_ns()
            step = self.finisher.finish(built, start, stop)
            self.counters.add("collate", time.perf_counter_ns() - start_time - step.transform_nanoseconds)
            yield step
