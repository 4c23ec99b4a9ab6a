"""What is timed, in the tool's own process. The clock starts after imports, before the dataset is opened."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from time import perf_counter
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks import checks
from benchmarks.job import Job

Metrics = dict[str, Any]

RANDOM_READ_COUNT = 32
ROWS_PER_RANDOM_READ = 32
WARM_UP_STEPS = 50
TRAINING_ROUNDS = 24
LOADED_STEPS = 10
SETTLING_STEPS = 3
IDLE_STEPS = 7
PYTHON_STEP_ITERATIONS = 400_000
TORCH_STEP_CALLS = 3000


def measure_epoch(tool: ModuleType, job: Job) -> Metrics:
    """Time one shuffled pass. The loop only collects the ids, which are checked after the timed part."""
    is_packed = job.feature == "packed"
    column = "tokens" if is_packed else job.workload.id_column
    id_batches = []
    row_count = 0
    first_batch = None
    start_time = perf_counter()
    for batch in tool.iter_batches(job):
        first_batch = first_batch or batch
        values = batch[column]
        row_count += len(values)
        if not is_packed:
            id_batches.append(values if isinstance(values, list) else values.numpy().copy())
        seconds = perf_counter() - start_time
    checks.check_batch_types(job, first_batch)
    if is_packed:
        checks.check_packed(row_count, sum(map(_count_tokens, job.shards)))
        return {"seconds": seconds}
    ids = [np.asarray(values).astype(np.int64) for values in id_batches]
    checks.check_ids(job, np.concatenate(ids))
    return {"seconds": seconds, "shuffle": checks.measure_shuffle_quality(job, ids)}


def _count_tokens(parquet_path: str) -> int:
    footer = pq.read_metadata(parquet_path)
    return sum(footer.row_group(index).column(1).num_values for index in range(footer.num_row_groups))


def measure_first_batch(tool: ModuleType, job: Job) -> Metrics:
    """Time opening the dataset and reading one batch."""
    start_time = perf_counter()
    batches = iter(tool.iter_batches(job))  # The reference keeps the iterator's teardown out of the time.
    batch = next(batches)
    seconds = perf_counter() - start_time
    checks.check_batch_types(job, batch)
    return {"seconds": seconds}


def measure_random_access(tool: ModuleType, job: Job) -> Metrics:
    """Time opening the dataset and reading random rows by index."""
    row_count = job.workload.count_rows(job.scale)
    indices = np.random.default_rng(0).permutation(row_count)[: RANDOM_READ_COUNT * ROWS_PER_RANDOM_READ]
    start_time = perf_counter()
    read_rows = tool.make_indexer(job)
    rows = []
    for requested_indices in np.array_split(indices, RANDOM_READ_COUNT):
        rows.extend(read_rows(requested_indices.tolist()))
    seconds = perf_counter() - start_time
    # Parallel converters store shards in completion order, so an index corresponds to no particular id.
    distinct_count = len({int(row[job.workload.id_column]) for row in rows})
    if distinct_count != len(indices):
        raise checks.WrongResultError(f"Expected {len(indices)} distinct rows, got {distinct_count}.")
    return {"seconds": seconds}


def measure_training(tool: ModuleType, job: Job) -> Metrics:
    """Measure how much the loader slows a step, waiting included, and the share of time spent waiting.

    A machine's speed drifts, so steps with and without batches alternate. Background work after a round's
    last batch counts against the loader.
    """
    time_steps = partial(_time_steps, _run_torch_step if job.feature == "torch" else _run_python_step)
    batches = iter(tool.iter_batches(job))
    time_steps(islice(batches, WARM_UP_STEPS))
    loaded_seconds = wait_seconds = settling_seconds = idle_seconds = 0.0
    for _ in range(TRAINING_ROUNDS):
        round_seconds, round_wait_seconds = time_steps(islice(batches, LOADED_STEPS))
        loaded_seconds += round_seconds
        wait_seconds += round_wait_seconds
        settling_seconds += time_steps(range(SETTLING_STEPS))[0]
        idle_seconds += time_steps(range(IDLE_STEPS))[0]
    baseline_seconds = idle_seconds / IDLE_STEPS
    background_seconds = settling_seconds - SETTLING_STEPS * baseline_seconds
    slowdown = (loaded_seconds + background_seconds) / (LOADED_STEPS * baseline_seconds) - 1
    return {"slowdown": slowdown, "waiting": wait_seconds / loaded_seconds}


def _run_python_step() -> None:
    total = 0
    for iteration in range(PYTHON_STEP_ITERATIONS):
        total += iteration & 7


def _run_torch_step() -> None:
    """Each call releases and reacquires the GIL, as the launch of a GPU kernel does."""
    values = torch.ones(16, 16)
    for _ in range(TORCH_STEP_CALLS):
        values = torch.relu(values + 1)


def _time_steps(run_step: Callable[[], None], batches: Iterable[Any]) -> tuple[float, float]:
    """Run a step for each batch. Return the total time, and the time between steps."""
    step_seconds = 0.0
    start_time = perf_counter()
    for _ in batches:
        step_start_time = perf_counter()
        run_step()
        step_seconds += perf_counter() - step_start_time
    total_seconds = perf_counter() - start_time
    return total_seconds, total_seconds - step_seconds
