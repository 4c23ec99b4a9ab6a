"""A worker's rows in an epoch that a `StatefulDataLoader` started under state format 1.

In that format each worker is one consumer for the entire epoch, and receives `n` or `n + 1` rows. Ranks then
differ in batch count only if `n` is a multiple of the batch size. In that case one row is moved between two
workers of a rank, or is repeated if the rank has no second worker to move it to or from.
"""

import numpy as np

from shardmill.loaders.plan.steps import Steps
from shardmill.loaders.plan.worker_assignment import WorkerAssignment

_DEFAULT_BATCH_SIZE = 64


def assign_format_1_worker(
    rank_steps: Steps, rank: int, worker: int, worker_count: int, dataset_batch_size: int | None
) -> WorkerAssignment:
    """Return a worker's rows.

    Args:
        rank_steps: The steps of the complete epoch, with one consumer for each rank.
        rank: The worker's rank.
        worker: The worker's index within its rank.
        worker_count: The workers of each rank.
        dataset_batch_size: The dataset's `batch_size` option.
    """
    row_count = rank_steps.element_count
    world_size = rank_steps.consumer_count
    consumer_count = world_size * worker_count
    batch_size = dataset_batch_size or _DEFAULT_BATCH_SIZE
    steps = Steps(
        row_count,
        consumer_count,
        batch_size,
        rank_steps.lane_count,
        0,
        rank_steps.drop_last,
        equal_steps=False,
    )
    consumer = worker * world_size + rank
    last_step = range(len(steps))[-1:]
    regular_count = last_step.start * batch_size + len(steps.get_positions(consumer, last_step)[0])
    tail_positions = []
    repeated_count = 0
    rows_per_consumer, extra_rows = divmod(row_count, consumer_count)
    # Worker `uneven_worker` has an extra row on the first `longer_rank_count` ranks only.
    uneven_worker, longer_rank_count = divmod(extra_rows, world_size)
    if (
        dataset_batch_size
        and longer_rank_count
        and rows_per_consumer % batch_size == 0
        and not steps.drop_last
    ):
        if batch_size > 1 and (uneven_worker or world_size < consumer_count <= row_count):
            # The extra row is appended to another incomplete batch, or else a full batch is split in two.
            source_worker = uneven_worker or 1
            moves_row = (rank < longer_rank_count) == bool(uneven_worker)
            if moves_row and worker == source_worker:
                regular_count -= 1
            if moves_row and worker == 0:
                source_consumer = source_worker * world_size + rank
                source_positions, _ = steps.get_positions(source_consumer, range(len(steps))[-2:])
                tail_positions = source_positions[-1:].tolist()
        elif worker == uneven_worker and rank >= longer_rank_count:
            tail_positions = [(consumer - extra_rows) % row_count]
            repeated_count = 1
    return WorkerAssignment(
        steps, consumer, regular_count, np.array(tail_positions, np.int64), repeated_count
    )
