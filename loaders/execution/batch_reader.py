"""Cut epochs into one rank's batches, and read them."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from shardmill.loaders.checkpoint.planner import EpochPlanner
from shardmill.loaders.checkpoint.state import EpochPosition
from shardmill.loaders.collate.finisher import Transform
from shardmill.loaders.distributed.ranks import count_rank_cores
from shardmill.loaders.execution.bin_sizes import count_bin_rows
from shardmill.loaders.execution.components import DatasetComponents
from shardmill.loaders.execution.device import can_decode_on, create_transfer
from shardmill.loaders.execution.executor_choice import should_use_subprocesses
from shardmill.loaders.execution.pass_plan import PassPlan
from shardmill.loaders.execution.runner import PassRunner
from shardmill.loaders.execution.schedules import BatchSchedule
from shardmill.loaders.execution.subprocess_executor import preload_modules
from shardmill.loaders.execution.user_workers import WorkerOptions
from shardmill.loaders.execution.validation import validate_memory, validate_repeats
from shardmill.loaders.plan.hashing import derive_seed
from shardmill.loaders.plan.last_steps import PaddedSteps, SplitSteps
from shardmill.loaders.plan.steps import Steps
from shardmill.loaders.sources.counters import Counters


@dataclass(frozen=True)
class BatchReader:
    """The options of a `StreamingDataLoader`, which cannot change once it is created."""

    components: DatasetComponents
    planner: EpochPlanner
    batch_size: int | None
    """None under a budget, where a batch is one element."""
    drop_last: bool
    pad_last: bool
    collate_fn: Transform | None
    batch_transform: Transform | None
    workers: WorkerOptions | None
    pin_memory: bool
    device: torch.device | None

    def prestart(self) -> None:
        """Start the fork server's imports if a pass will need them, so that they overlap the model's set-up.

        It also validates the options against the budget. It agrees on nothing with other ranks.
        """
        scans = self.planner.apply_budget(self.components.membership.local_scans)
        builder = self.components.create_builder(scans)
        if should_use_subprocesses(scans, [1] * len(scans), builder, count_rank_cores()):
            preload_modules(scans, builder)

    def create_steps(self, start: EpochPosition) -> Steps:
        """Return all ranks' steps from `start` to the end of its epoch.

        Args:
            start: The first unread position.
        """
        world_size = self.components.membership.get_ranks().world_size
        shape = (self.planner.element_count, world_size, self.batch_size or 1, start.lane_count, start.offset)
        if self.pad_last:
            return PaddedSteps(*shape)
        steps = Steps(*shape, self.drop_last, self.components.options.equal_steps)
        if steps.repeated_count and self.planner.scans[0].policy.has_bins:
            # The batch size counts bins here, and with repeats it is 1, or there is a single step.
            count_rows = partial(count_bin_rows, self.planner.create_plan(start))
            return SplitSteps(*shape[:2], 1, *shape[3:], count_bin_rows=count_rows)
        return steps

    def iter_batches(self, start: EpochPosition, steps: Steps, counters: Counters) -> Generator[Any]:
        """Yield this rank's batch of each of `steps`, which `create_steps(start)` returned.

        Args:
            start: The first unread position.
            steps: The steps of all ranks.
            counters: Receives the statistics of the pass.
        """
        epoch_plan, rank = self.planner.create_plan(start), self.components.membership.get_ranks().rank
        validate_repeats(steps.repeated_count, epoch_plan, start)
        validate_memory(epoch_plan, steps)
        counters.add("repeated", steps.repeated_count)
        fills_batches = bool(self.batch_size and (self.drop_last or self.pad_last))
        builder, finisher = self.components.create_stages(
            epoch_plan.scans,
            collate_fn=self.collate_fn,
            batch_transform=self.batch_transform,
            fills_batches=fills_batches,
        )
        transfer = create_transfer(self.device, self.pin_memory)
        builder = replace(builder, transfers_arrays=transfer is not None)
        on_device = replace(builder, decodes_on_device=True)
        if on_device.device_columns and not finisher.runs_user_code and can_decode_on(self.device):
            builder = on_device
        plan = PassPlan(epoch_plan, [BatchSchedule(steps, rank)], builder, count_rank_cores())
        runner = PassRunner(plan, finisher, counters, self.components.options.max_skipped)
        with closing(runner.iter_steps(transfer, self.workers)) as finished_steps:
            for step, (batch, row_count, skip_causes, _, is_empty) in enumerate(finished_steps):
                if skip_causes:
                    runner.record_skips(skip_causes.values())
                if is_empty:
                    seed = derive_seed(rank, steps.get_position_after(step))
                    batch = runner.build_substitute(
                        seed, row_count if fills_batches else 1, 0 if self.pad_last else None
                    )
                if transfer:
                    with counters.measure_stage("transfer"):
                        batch = transfer.deliver(batch)
                yield batch
