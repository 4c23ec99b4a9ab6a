"""`StreamingDataLoader`: batches for one rank, and a state that resumes on any number of ranks."""

import dataclasses
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import Any

import torch
from msgspec.structs import replace

from shardmill.errors import UsageError
from shardmill.loaders.batching.budget import Budget
from shardmill.loaders.checkpoint.epochs import EpochTracker
from shardmill.loaders.checkpoint.positions import PositionTracker
from shardmill.loaders.checkpoint.state import EpochPosition, LoaderState
from shardmill.loaders.dataset import StreamingDatasetBase
from shardmill.loaders.distributed.ranks import Ranks, count_rank_cores
from shardmill.loaders.execution.batch_reader import BatchReader
from shardmill.loaders.execution.device import parse_device
from shardmill.loaders.execution.pass_plan import open_context
from shardmill.loaders.execution.user_workers import WorkerOptions
from shardmill.loaders.options import parse_integer
from shardmill.loaders.shuffle_buffer.trace import RowOrigin, trace_step
from shardmill.loaders.sources.counters import STAGES, Counters

_CONSTRUCTOR_OPTIONS = frozenset(
    [
        "batch_size",
        "batch_transform",
        "budget",
        "collate_fn",
        "dataset",
        "device",
        "drop_last",
        "multiprocessing_context",
        "num_workers",
        "pad_last",
        "pin_memory",
    ]
)


class StreamingDataLoader:
    """Yields each rank the same number of batches, and every row once an epoch.

    It reads and decodes in subprocesses where that is faster, and otherwise on threads. It is no `DataLoader`
    on purpose: trainers rebuild those and shard them a second time. Its options are read-only.

    Args:
        dataset: A `StreamingDataset` or a `Mixture`.
        batch_size: The rows for each rank in a step. The last batches of an epoch are smaller.
        budget: In place of `batch_size`: as many rows of similar length as fit.
        num_workers: Processes for `transform`, `collate_fn` and `batch_transform`. The order stays the same.
        drop_last: Yield only full batches.
        pad_last: Yield only full batches, by padding the last with copies. `"__valid__"` marks the real rows.
        collate_fn: Builds a batch from a list of rows, in place of the dict of columns.
        batch_transform: Applied to each finished batch.
        device: Where tensors arrive, such as `"cuda"`. They are copied ahead of the step, and a CUDA device
            decodes JPEGs itself. The functions above still get tensors on the CPU.
        pin_memory: Yield tensors in page-locked memory. `device` makes it unnecessary.
        multiprocessing_context: How the `num_workers` processes start: `"fork"`, `"forkserver"` or `"spawn"`.

    Raises:
        UsageError: An option is invalid, or conflicts with another.

    Example:
        >>> dataset = StreamingDataset(url, shuffle=True, decode={"jpg": DecodeImage(224, crop="random")})
        >>> for batch in StreamingDataLoader(dataset, 256, device="cuda"):
        ...     loss = cross_entropy(model(batch["jpg"] / 255), batch["cls"])
    """

    def __init__(
        self,
        dataset: StreamingDatasetBase,
        batch_size: int | None = None,
        *,
        budget: Budget | None = None,
        num_workers: int = 0,
        drop_last: bool = False,
        pad_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        multiprocessing_context: str | None = None,
    ) -> None:
        if not isinstance(dataset, StreamingDatasetBase):
            raise UsageError(f"dataset is a {type(dataset).__name__}. Pass a StreamingDataset or a Mixture.")
        components, options = dataset.components, dataset.components.options
        if budget is not None and not isinstance(budget, Budget):
            raise UsageError(f'budget is {budget!r}. Pass one such as Budget("input_ids", 16384).')
        if budget and (batch_size or options.batch_size or pad_last):
            raise UsageError("A budget sets the size of each batch, so leave out batch_size and pad_last.")
        if pad_last and (drop_last or options.drop_last):
            raise UsageError("Set either pad_last, which fills the last batches, or drop_last.")
        if batch_size is None:
            batch_size = options.batch_size or 1
        self.dataset = dataset
        self.batch_size = None if budget else parse_integer("batch_size", batch_size, 1)
        self.num_workers = parse_integer("num_workers", num_workers, 0)
        self.drop_last, self.pad_last = drop_last or options.drop_last, pad_last
        self.device, self.pin_memory = None if device is None else parse_device(device), pin_memory
        self._membership = components.membership
        self._planner = dataclasses.replace(components.planner, budget=budget)
        self._counters = Counters()
        self._epochs = EpochTracker(components.epochs)
        self._positions = PositionTracker(self._epochs, self._planner.get_epoch_start)
        self._resume_position: EpochPosition | None = None
        """Where the last loaded state continued, which determines the steps of its epoch."""
        self._reader = BatchReader(
            components,
            self._planner,
            self.batch_size,
            self.drop_last,
            pad_last,
            collate_fn,
            batch_transform,
            WorkerOptions(self.num_workers, multiprocessing_context) if self.num_workers else None,
            pin_memory,
            self.device,
        )
        self._reader.prestart()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _CONSTRUCTOR_OPTIONS and hasattr(self, "_reader"):
            raise AttributeError(
                f"{name} is read-only. Create a new StreamingDataLoader, and load this one's state_dict() "
                "into it."
            )
        super().__setattr__(name, value)

    def __len__(self) -> int:
        """Return the number of this rank's steps in a complete epoch."""
        rank = self._membership.get_ranks().rank
        return self._reader.create_steps(EpochPosition(0, 0, 1, 0)).count_steps(rank)

    def __iter__(self) -> Generator[Any]:
        """Each pass is the next epoch, however it ends. Only a peek at its first batch changes nothing."""
        while (yield from self._iter_pass()):
            pass

    def _iter_pass(self) -> Generator[Any, None, bool]:
        """Read until the epoch ends or a position is loaded. Return whether that one is in this epoch."""
        positions, request_time = self._positions, time.perf_counter_ns()
        with positions.open_pass(self._membership.agree_on_epoch) as loader_pass:
            start, load_count = loader_pass.start, positions.load_count
            steps = self._reader.create_steps(start)
            last_step = steps.count_steps(self._membership.get_ranks().rank) - 1
            if last_step < 0:
                positions.record_batch(loader_pass, steps.element_count, is_last=True)
                return False
            batches = self._reader.iter_batches(start, steps, self._counters)
            with closing(self._membership.monitor_pass(batches, start.epoch)) as batches:
                for step, batch in enumerate(batches):
                    end_offset = steps.element_count if step == last_step else steps.get_position_after(step)
                    positions.record_batch(loader_pass, end_offset, step == last_step)
                    if step in (1, last_step):
                        self._planner.fix_epoch(start.epoch)
                    self._counters.add("waited", time.perf_counter_ns() - request_time)
                    yield batch
                    if positions.load_count != load_count:
                        return positions.epoch == start.epoch
                    request_time = time.perf_counter_ns()
        return False

    @property
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next one."""
        return self._positions.epoch

    @property
    def sampler(self) -> StreamingDataLoader:
        """Lightning, and loops written for a `DistributedSampler`, call `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. The epoch of a loaded state still continues where it stopped.

        Args:
            epoch: Counted from 0.

        Raises:
            UsageError: `epoch` is not an integer of at least 0.
        """
        self._epochs.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that the loader yielded. It is the same on every rank."""
        return self._planner.create_state(self._positions.get_state_position()).to_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Continue from a saved position, with any world size, batch size and number of workers.

        Args:
            state: A result of `state_dict`, from this release or an earlier one.
            strict: If False, the weights and the datasets may have changed. A complete epoch of the new
                mixture then starts, in which each dataset continues with its unread rows.

        Raises:
            StateError: The state is of another dataset, seed, selection or batching policy.
        """
        position = self._planner.restore_state(LoaderState.parse(state), strict)
        self._resume_position = position if position.offset else None
        self._positions.load_position(position, self._planner.element_count)

    def skip(self, steps: int) -> None:
        """Advance without reading, also from within a loop. Call it on every rank.

        Args:
            steps: The number of steps to pass over, which may span several epochs.

        Raises:
            UsageError: `steps` is not an integer of at least 0.
        """
        step_count = parse_integer("steps", steps, 0)
        position = self._positions.get_next_batch_position()
        self._planner.fix_epoch(position.epoch)
        if not step_count or not self._count_global_steps():
            return
        remaining_steps = self._reader.create_steps(position)
        while step_count > len(remaining_steps):
            step_count -= len(remaining_steps)
            position = self._planner.get_epoch_start(position.epoch + 1)
            remaining_steps = self._reader.create_steps(position)
        position = replace(position, offset=remaining_steps.get_position_after(step_count - 1))
        self._positions.load_position(position, remaining_steps.element_count)

    def trace(self, step: int, *, epoch: int | None = None, rank: int | None = None) -> list[RowOrigin]:
        """Find where the rows of a step come from.

        Args:
            step: Counted from 0 in each epoch.
            epoch: By default, the one that `state_dict` records.
            rank: By default, every rank.

        Returns:
            The origin of each row, in the order of the batches.

        Raises:
            UsageError: `step`, `epoch` or `rank` is out of range.
        """
        world_size, step_count = self._membership.get_ranks().world_size, self._count_global_steps()
        if epoch is None:
            epoch = self._positions.get_state_position().epoch
        if parse_integer("step", step, 0) >= step_count:
            raise UsageError(
                f"step is {step}, but an epoch has {step_count} steps. Name a later one with epoch=."
            )
        start = self._resume_position
        if start is None or start.epoch != epoch:
            start = self._planner.get_epoch_start(parse_integer("epoch", epoch, 0))
        if step < step_count - len(self._reader.create_steps(start)):
            start = replace(start, offset=0)
        steps, plan = self._reader.create_steps(start), self._planner.create_plan(start)
        ranks = range(world_size) if rank is None else [Ranks(rank, world_size).rank]
        with open_context(plan.scans, count_rank_cores()) as context:
            return [
                origin
                for traced_rank in ranks
                for origin in trace_step(plan, steps, step - step_count + len(steps), traced_rank, context)
            ]

    def stats(self) -> dict[str, Any]:
        """Return this rank's totals since the loader was created. docs/performance.md explains each."""
        counts = self._counters.get_counts()
        return {
            "bytes_fetched": counts["fetched"],
            "bytes_from_cache": counts["cached"],
            "hit_rate": counts["cached"] / max(1, counts["cached"] + counts["fetched"]),
            "seconds_waited": counts["waited"] / 1e9,
            "seconds_by_stage": {stage: counts[stage] / 1e9 for stage in STAGES},
            "rows_repeated": counts["repeated"],
            "rows_skipped": counts["skipped"],
            "tokens_left_over": sum(scan.index.remainder for scan in self._planner.scans),
        }

    def _count_global_steps(self) -> int:
        return len(self._reader.create_steps(EpochPosition(0, 0, 1, 0)))
