"""Build each step and run the user's functions on it in worker processes, in order.

The processes are those of a PyTorch `DataLoader`, which returns tensors through shared memory and detects a
worker that dies. They read no blocks: each receives a step's rows.
"""

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import torch
from torch.utils.data import DataLoader, Dataset

from shardmill.loaders.collate.builder import BatchBuilder
from shardmill.loaders.collate.finisher import FinishedStep, StepFinisher, convert_steps
from shardmill.loaders.decode.tasks import DecodePool
from shardmill.loaders.execution.device import pin_batch
from shardmill.loaders.execution.executor import run_jobs
from shardmill.loaders.execution.pass_plan import PassPlan, open_context
from shardmill.loaders.execution.pipeline import BatchPipeline
from shardmill.loaders.sources.counters import Counters

SerializedRows = tuple[pa.Schema, bytes]


@dataclass(frozen=True)
class WorkerOptions:
    """The loader's `num_workers` and `multiprocessing_context` options."""

    worker_count: int
    start_method: str | None


@dataclass
class _WorkerResult:
    step: FinishedStep
    build_nanoseconds: int

    def pin_memory(self) -> _WorkerResult:
        """Called on the `DataLoader`'s pinning thread."""
        self.step = self.step._replace(output=pin_batch(self.step.output))
        return self


@dataclass(frozen=True)
class _StepDataset(Dataset[_WorkerResult]):
    builder: BatchBuilder
    finisher: StepFinisher

    def __getitem__(self, serialized: SerializedRows) -> _WorkerResult:
        schema, data = serialized
        rows = pa.ipc.read_record_batch(pa.py_buffer(data), schema)
        start_time = time.perf_counter_ns()
        steps = convert_steps(self.builder.build_step(rows))
        build_nanoseconds = time.perf_counter_ns() - start_time
        return _WorkerResult(self.finisher.finish(steps, 0, rows.num_rows), build_nanoseconds)


def finish_in_workers(
    plan: PassPlan, finisher: StepFinisher, options: WorkerOptions, counters: Counters, pin_memory: bool
) -> Generator[FinishedStep]:
    """The workers start before the first step is requested, and so before the reading threads.

    Args:
        plan: The pass to read.
        finisher: Holds the user's functions.
        options: How many workers start, and how.
        counters: Receives the statistics of the pass.
        pin_memory: Whether finished batches are copied to page-locked memory.

    Yields:
        Each finished step, in order.
    """
    build_stage = "decode" if plan.builder.decodes_files else "collate"
    with closing(_iter_serialized_rows(plan, counters)) as steps:
        data_loader = DataLoader(
            _StepDataset(plan.builder, finisher),
            batch_size=None,
            sampler=steps,
            num_workers=options.worker_count,
            collate_fn=_return_unchanged,
            pin_memory=pin_memory,
            multiprocessing_context=options.start_method,
            generator=torch.Generator(),  # Otherwise it draws from the training loop's generator.
        )
        results: Any = iter(data_loader)
        try:
            for result in results:
                # The workers run in parallel, so a stage is active for about the mean of their times.
                counters.add(build_stage, result.build_nanoseconds // options.worker_count)
                transform_nanoseconds = result.step.transform_nanoseconds // options.worker_count
                yield result.step._replace(transform_nanoseconds=transform_nanoseconds)
        finally:
            results._shutdown_workers()  # A traceback would keep them alive.
            for queue in results._index_queues:  # PyTorch closes these, but does not wait for their threads.
                if queue._thread:
                    queue._thread.join(timeout=1)


def _iter_serialized_rows(plan: PassPlan, counters: Counters) -> Generator[SerializedRows]:
    with open_context(plan.epoch.scans, plan.core_count, counters) as context:
        pipeline = BatchPipeline(plan, context, DecodePool(), allow_views=False)
        yield from run_jobs(
            (partial(_serialize_rows, rows) for rows in pipeline.iter_step_rows()), plan, context
        )


def _serialize_rows(rows: pa.RecordBatch) -> SerializedRows:
    # Pickling a slice would send its whole superbatch.
    return rows.schema, rows.serialize().to_pybytes()


def _return_unchanged(result: Any) -> Any:
    return result
