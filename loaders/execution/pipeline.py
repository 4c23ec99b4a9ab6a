"""The stages that every executor runs: locate elements, load their blocks, gather them, and build batches.

Several steps are gathered at once, as a *superbatch*, so that the native calls are few and large.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.loaders.addressing.memory import has_view_types
from shardmill.loaders.collate.builder import VALID_COLUMN, BuiltSteps
from shardmill.loaders.decode.tasks import DecodePool, Failures
from shardmill.loaders.execution.pass_plan import PassPlan
from shardmill.loaders.execution.schedules import Schedule
from shardmill.loaders.shuffle_buffer.address_table import GatherPlan
from shardmill.loaders.shuffle_buffer.epoch_stream import EpochStream
from shardmill.loaders.sources.read_context import ReadContext
from shardmill.sizes import MiB

_SUPERBATCH_BYTES = 16 * MiB
_SUPERBATCH_ELEMENTS = 1 << 16
_MAX_GROWTH = 8


class SuperbatchPlan(NamedTuple):
    """The elements of some steps, which are loaded but not yet gathered."""

    gather_plan: GatherPlan
    element_offsets: list[int]
    valid_counts: list[int | None]

    @property
    def row_offsets(self) -> list[int]:
        """Where each step starts in the result of `gather`."""
        return self.gather_plan.get_output_offsets(self.element_offsets)

    def split_steps(self) -> list[SuperbatchPlan]:
        """Return a plan for each step. They share one `gather_plan`."""
        return [
            SuperbatchPlan(self.gather_plan, self.element_offsets[step : step + 2], [valid_count])
            for step, valid_count in enumerate(self.valid_counts)
        ]

    def gather(self, allow_views: bool) -> pa.RecordBatch:
        """Return the rows of all steps, with `VALID_COLUMN` if steps may be padded.

        Args:
            allow_views: Whether long values may be zero-copy views into their blocks.
        """
        offsets = self.element_offsets
        rows = self.gather_plan.gather(offsets[0], offsets[-1], allow_views)
        if self.valid_counts[0] is None:
            return rows
        is_valid = np.arange(offsets[1] - offsets[0]) < np.array(self.valid_counts)[:, None]
        return rows.append_column(VALID_COLUMN, pa.array(is_valid.ravel()))


class BatchPipeline:
    """Turns a plan into jobs. It knows nothing of the process or the threads that run them.

    Args:
        plan: The pass to read.
        context: Provides the read threads, the cache and the counters.
        decode_pool: Where files are decoded, and where batches are allocated.
        allow_views: Whether long values may stay in their blocks, which are private to this process.
    """

    def __init__(
        self, plan: PassPlan, context: ReadContext, decode_pool: DecodePool, allow_views: bool
    ) -> None:
        self._plan, self._context, self._decode_pool = plan, context, decode_pool
        self._allow_views = allow_views and not plan.builder.device_columns
        self._measure = context.counters.measure_stage

    def iter_build_jobs(self) -> Iterator[Callable[[], BuiltSteps]]:
        """Yield functions that each build one step or more from loaded blocks, in order."""
        builder = self._plan.builder
        for superbatch in self._iter_superbatches():
            if builder.decodes_files:
                yield from (partial(self._gather_and_build, step) for step in superbatch.split_steps())
            elif builder.is_stepwise:
                # Gathering a small step takes as long as padding it, so the steps are gathered together.
                yield from (partial(self._build, *step) for step in self._iter_gathered_steps(superbatch))
            else:
                yield partial(self._gather_and_build, superbatch)

    def iter_step_rows(self) -> Iterator[pa.RecordBatch]:
        """Yield the gathered rows of each step, for a worker process to build."""
        for superbatch in self._iter_superbatches():
            yield from (rows for _, rows in self._iter_gathered_steps(superbatch))

    def _iter_gathered_steps(
        self, superbatch: SuperbatchPlan
    ) -> Iterator[tuple[SuperbatchPlan, pa.RecordBatch]]:
        rows = self._gather(superbatch)
        for step, (start, stop) in zip(
            superbatch.split_steps(), pairwise(superbatch.row_offsets), strict=True
        ):
            yield step, rows[start:stop]

    def _gather(self, superbatch: SuperbatchPlan) -> pa.RecordBatch:
        with self._measure("gather"):
            return superbatch.gather(self._allow_views)

    def _gather_and_build(self, superbatch: SuperbatchPlan) -> BuiltSteps:
        return self._build(superbatch, self._gather(superbatch))

    def _build(self, superbatch: SuperbatchPlan, rows: pa.RecordBatch) -> BuiltSteps:
        builder = self._plan.builder
        failures: Failures = {}
        decoded = {}
        if builder.decodes_files:
            with self._measure("decode"):
                decoded = builder.decode(rows, self._decode_pool, failures)
        with self._measure("collate"):
            steps = builder.build(rows, superbatch.row_offsets, decoded, failures)
        if self._allow_views and has_view_types(rows.schema):
            return replace(steps, validate_views=superbatch.gather_plan.validate_mappings)
        return steps

    def _iter_superbatches(self) -> Iterator[SuperbatchPlan]:
        for schedule in self._plan.schedules:
            stream = EpochStream(self._plan.epoch, self._plan.builder.create_layout(), self._context)
            yield from self._iter_schedule(schedule, stream)

    def _iter_schedule(self, schedule: Schedule, stream: EpochStream) -> Iterator[SuperbatchPlan]:
        """The first superbatches are short, so that the first batch waits only for its own blocks.

        A superbatch's size is estimated from its own blocks before any is read, since the rows of a dataset
        may differ a thousandfold.
        """
        target_nbytes = min(_SUPERBATCH_BYTES, self._plan.epoch.interleave.buffer_size / 8)
        remaining_steps, step_count = range(schedule.step_count), 1
        while remaining_steps:
            steps = remaining_steps[:step_count]
            positions, step_sizes = schedule.get_positions(steps)
            requests = stream.locate(positions)
            stored_nbytes = sum(request.locations.nbytes for request in requests)
            nbytes = max(stored_nbytes, len(positions) * self._plan.builder.element_nbytes)
            if len(steps) == 1 or nbytes < 1.5 * target_nbytes:
                with self._measure("fetch"):
                    gather_plan = stream.load_elements(requests)
                if gather_plan.has_bins:
                    element_steps = np.repeat(steps, step_sizes).tolist()
                    gather_plan = gather_plan.expand_bins(list(map(schedule.get_row_slice, element_steps)))
                element_offsets = list(accumulate(step_sizes, initial=0))
                yield SuperbatchPlan(gather_plan, element_offsets, list(map(schedule.get_valid_count, steps)))
                remaining_steps = remaining_steps[len(steps) :]
            growth = min(_MAX_GROWTH, target_nbytes / nbytes, _SUPERBATCH_ELEMENTS / len(positions))
            step_count = max(1, int(len(steps) * growth))


def choose_concurrency(plan: PassPlan, shares_gil: bool) -> tuple[int, int]:
    """Return the threads that run build jobs, and how many jobs to run ahead of the consumer.

    Args:
        plan: The pass to read.
        shares_gil: Whether the jobs run in the training process, which limits the thread count.
    """
    if plan.builder.decodes_files:
        # These threads mostly wait for decoders, which one small batch at a time would leave idle.
        depth = 4 if plan.schedules[0].step_size >= 4 * plan.core_count else max(6, plan.core_count)
        return depth, depth
    # Each further thread takes the GIL from the training loop more often.
    thread_count = min(max(1, plan.core_count // 2), 4) if shares_gil else min(plan.core_count, 6)
    return thread_count, 6 if plan.builder.is_stepwise else thread_count + 1
