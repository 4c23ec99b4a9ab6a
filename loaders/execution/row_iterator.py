"""Iterate over a dataset row by row: alone, or as one worker of a plain or stateful `DataLoader`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from torch.utils.data import get_worker_info

from shardmill.errors import UsageError
from shardmill.loaders.checkpoint.epochs import EpochPass
from shardmill.loaders.checkpoint.state import EpochPosition, LoaderState, validate_match
from shardmill.loaders.collate.finisher import FinishedStep
from shardmill.loaders.distributed.ranks import count_rank_cores
from shardmill.loaders.execution.components import DatasetComponents
from shardmill.loaders.execution.pass_plan import PassPlan
from shardmill.loaders.execution.runner import PassRunner
from shardmill.loaders.execution.schedules import RowSchedule
from shardmill.loaders.execution.validation import validate_memory, validate_repeats
from shardmill.loaders.plan.format_1 import assign_format_1_worker
from shardmill.loaders.plan.hashing import derive_seed
from shardmill.loaders.plan.steps import Steps
from shardmill.loaders.plan.worker_assignment import WorkerAssignment
from shardmill.loaders.sources.counters import Counters

_PREFETCH_FACTOR = 2
"""The batches that a `DataLoader` requests from each worker before it yields one, by default."""


class RowIterator:
    """One pass. Its state is this worker's own, as torchdata's `StatefulDataLoader` expects.

    Args:
        components: Those of the dataset or mixture to read.
    """

    def __init__(self, components: DatasetComponents) -> None:
        self._components = components
        options, worker = components.options, get_worker_info()
        self._worker, self._worker_count = (worker.id, worker.num_workers) if worker else (0, 1)
        self._peeked_batch_count = _PREFETCH_FACTOR + (worker.id == 0) if worker else 1
        self._epoch_pass = components.epochs.begin_pass(components.membership.agree_on_epoch)
        self._start: EpochPosition | None = None
        self._is_format_1 = False
        # With a batch size of 1, all ranks get equal numbers of rows, which suits any other size.
        self._batching = [options.batch_size or 1, options.drop_last]
        self._rows: Iterator[Any] | None = None
        self._yielded_count = self._counting_threshold = 0

    def __iter__(self) -> RowIterator:
        return self

    def __next__(self) -> Any:
        if self._rows is None:
            self._rows = self._start_reading()
        row = next(self._rows)
        self._advance()
        return row

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch's start, and the number of rows that this worker has consumed since."""
        return self._components.planner.create_state(self._get_start()).to_dict() | {
            "given": self._yielded_count,
            "shape": self._get_shape(),
            "batching": self._batching,
            "format_1": self._is_format_1,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue after the rows that this worker had consumed.

        Args:
            state: The same worker's result of `state_dict`.

        Raises:
            StateError: If the datasets, order, world size, worker count or batch size differ.
        """
        saved, epochs = LoaderState.parse(state), self._components.epochs
        self._components.planner.restore_state(saved)
        # Only StreamingDataLoader resumes on another shape.
        validate_match("world size, worker count and batch size", state.get("shape"), self._get_shape())
        self._start, self._rows, self._yielded_count = saved.position, None, state["given"]
        self._is_format_1 = state.get("format_1", saved.format == 1)
        self._batching = state.get("batching") or self._batching
        if self._worker == 0:
            epochs.set_epoch(saved.position.epoch + bool(self._yielded_count))
        self._epoch_pass = EpochPass(saved.position.epoch, epochs.generation)

    def _advance(self) -> None:
        self._yielded_count += 1
        if self._yielded_count == self._counting_threshold:
            self._components.epochs.count_pass(self._epoch_pass)

    def _get_shape(self) -> list[int | None]:
        world_size = self._components.membership.get_ranks().world_size
        return [world_size, self._worker_count, self._components.options.batch_size]

    def _get_start(self) -> EpochPosition:
        return self._start or self._components.planner.get_epoch_start(
            self._epoch_pass.epoch, self._worker_count
        )

    def _start_reading(self) -> Iterator[Any]:
        components, options = self._components, self._components.options
        self._validate_options()
        start = self._start = self._get_start()
        epoch_plan, ranks = components.planner.create_plan(start), components.membership.get_ranks()
        batch_size, drop_last = self._batching
        steps = Steps(
            components.planner.element_count,
            ranks.world_size,
            batch_size,
            start.lane_count,
            drop_last=bool(drop_last),
            equal_steps=options.equal_steps,
        )
        if self._is_format_1:
            steps = replace(steps, drop_last=options.drop_last)
            assignment = assign_format_1_worker(
                steps, ranks.rank, self._worker, self._worker_count, options.batch_size
            )
        else:
            assignment = WorkerAssignment.from_steps(steps, ranks.rank, self._worker, self._worker_count)
        validate_memory(epoch_plan, steps, self._worker_count)
        if self._worker == 0:
            validate_repeats(assignment.repeated_count, epoch_plan, start)
        peeked_row_count = self._peeked_batch_count * batch_size
        self._counting_threshold = max(self._yielded_count + 1, min(peeked_row_count + 1, len(assignment)))
        if self._worker == 0 and not len(assignment):
            components.epochs.count_pass(self._epoch_pass)
        schedules = list(map(RowSchedule, assignment.iter_row_ranges(self._yielded_count)))
        if not schedules:
            return iter(())
        builder, finisher = components.create_stages(epoch_plan.scans, outputs_rows=True)
        core_count = max(1, count_rank_cores() // self._worker_count)
        plan = PassPlan(epoch_plan, schedules, builder, core_count)
        runner = PassRunner(plan, finisher, Counters(), options.max_skipped)
        finished_steps = components.membership.monitor_pass(runner.iter_steps(), start.epoch)
        return chain.from_iterable(map(partial(self._get_rows, runner), finished_steps))

    def _validate_options(self) -> None:
        options = self._components.options
        for pad in options.pads:
            if pad.length is None:
                raise UsageError(
                    f"Pad(column={pad.column!r}) has length=None, which requires batches. Give Pad a "
                    "length, or iterate with StreamingDataLoader."
                )
        if options.drop_last and not options.batch_size and self._batching[0] == 1:
            raise UsageError("drop_last is set, but there are no batches. Give the dataset a batch_size too.")
        self._components.membership.validate_not_resharded()

    def _get_rows(self, runner: PassRunner, step: FinishedStep) -> Iterable[Any]:
        rows: Iterable[Any] = self._iter_around_failures(runner, step) if step.skip_causes else step.output
        return rows

    def _iter_around_failures(self, runner: PassRunner, step: FinishedStep) -> Iterator[Any]:
        """A skipped row still advances the position. Where ranks must stay equal, another row replaces it."""
        valid_rows, ranks = iter(step.output), self._components.membership.get_ranks()
        for row_index in range(step.row_count):
            if row_index not in step.skip_causes:
                yield next(valid_rows)
                continue
            runner.record_skips([step.skip_causes[row_index]])
            if ranks.world_size > 1 and self._components.options.equal_steps:
                yield from runner.build_substitute(derive_seed(ranks.rank, self._worker, self._yielded_count))
            else:
                self._advance()
