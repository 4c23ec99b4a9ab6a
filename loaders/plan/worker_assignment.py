"""One worker's rows under a plain `DataLoader`, which builds batches itself from each worker's rows.

While every worker of every rank can have a full batch, each worker is one consumer of the global stream. The
rest of the epoch is partitioned into steps for the ranks, which a rank's workers take round-robin. So a rank
has the batches of a `StreamingDataLoader`, and only a worker's last batch can be incomplete.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from shardmill.loaders.plan.arrays import Indices
from shardmill.loaders.plan.steps import Steps


class RowRange(NamedTuple):
    """Consecutive rows of a worker that come from the same lanes."""

    row_count: int
    get_positions: Callable[[int, int], Indices]
    """Returns the global stream positions of the rows from a start index to a stop index."""


@dataclass(frozen=True)
class WorkerAssignment:
    """The positions that one worker reads: `regular_count` from `steps`, then `tail_positions`."""

    steps: Steps
    consumer: int
    regular_count: int
    tail_positions: Indices
    repeated_count: int

    @classmethod
    def from_steps(cls, rank_steps: Steps, rank: int, worker: int, worker_count: int) -> WorkerAssignment:
        """Return a worker's part of `rank_steps`.

        Args:
            rank_steps: The steps of the complete epoch, with one consumer for each rank.
            rank: The worker's rank.
            worker: The worker's index within its rank.
            worker_count: The workers of each rank.
        """
        world_size = rank_steps.consumer_count
        round_size = world_size * worker_count * rank_steps.batch_size
        round_count, remainder = divmod(rank_steps.element_count, round_size)
        if round_count and worker_count > 1 and 0 < remainder < world_size:
            round_count -= 1  # The last step takes rows from the previous step.
        tail_steps = replace(rank_steps, start=round_count * round_size)
        tail_batches = [
            tail_steps.get_positions(rank, range(step, step + 1))[0]
            for step in range(worker, len(tail_steps), worker_count)
        ]
        consumer = worker * world_size + rank
        tail = np.concatenate([np.empty(0, np.int64), *tail_batches])
        tail = tail[((tail - consumer) % rank_steps.lane_count).argsort(kind="stable")]
        worker_steps = replace(rank_steps, consumer_count=world_size * worker_count, drop_last=True)
        regular_count = round_count * rank_steps.batch_size
        return cls(worker_steps, consumer, regular_count, tail, tail_steps.repeated_count)

    def __len__(self) -> int:
        return self.regular_count + len(self.tail_positions)

    def iter_row_ranges(self, start: int) -> Iterator[RowRange]:
        """Yield the rows from `start` on, split where the lane changes, so one lane is buffered at a time.

        Args:
            start: The number of rows that the worker has already consumed.
        """
        stops = [len(self)]
        if self.steps.lane_count == self.steps.consumer_count:
            lanes = np.append(self.consumer, self.tail_positions % self.steps.lane_count)
            stops = (self.regular_count + np.flatnonzero(np.diff(lanes))).tolist() + stops
        for stop in stops:
            if start < stop:
                yield RowRange(stop - start, partial(self._get_positions, start))
                start = stop

    def _get_positions(self, offset: int, start: int, stop: int) -> Indices:
        start, stop = offset + start, offset + stop
        batch_size = self.steps.batch_size
        regular_stop = min(stop, self.regular_count)
        steps = range(start // batch_size, -(-regular_stop // batch_size))
        regular = self.steps.get_positions(self.consumer, steps)[0][start % batch_size :]
        tail = self.tail_positions[max(0, start - self.regular_count) : max(0, stop - self.regular_count)]
        return np.append(regular[: max(0, regular_stop - start)], tail)
