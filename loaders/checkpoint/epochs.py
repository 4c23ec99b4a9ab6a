"""Which epoch a pass reads. One model serves `StreamingDataLoader` and iteration over a dataset.

1. A tracker has a *next epoch*, and a pass reads that. `set_epoch` and `load_state_dict` choose it.
2. A pass *counts* once it yields a second batch, or its last. The next epoch is then the following one,
   however the pass ends. A pass that never counts is a *peek*, and the next pass yields the same batches.
3. A dataset has a tracker, and each of its loaders has a child of that. A child starts at the epoch that the
   other loaders have reached, and follows `set_epoch` on the dataset.
"""

import multiprocessing
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from shardmill.errors import UsageError
from shardmill.loaders.plan.hashing import derive_seed

AgreeOnEpoch = Callable[[int, bool], int]
"""Maps this rank's next epoch, and whether the user has set it, to the epoch that all ranks read."""

_NEXT_EPOCH, _IS_EXPLICIT, _GENERATION, _PASS_RECORDS = range(4)
_PASS_RECORD_COUNT = 61


class EpochPass(NamedTuple):
    """The epoch that a pass reads, and the tracker's `generation` when it began."""

    epoch: int
    generation: int


class EpochTracker:
    """Its counters lie in memory that it shares with its copies in `DataLoader` workers.

    Args:
        parent: For a loader's tracker, that of its dataset.
    """

    def __init__(self, parent: EpochTracker | None = None) -> None:
        self._counters: Any = RawArray("q", _PASS_RECORDS + 2 * _PASS_RECORD_COUNT)
        self._parent = parent
        self._pass_count = 0
        self._loader_epoch = 0
        """Where a new child starts. Reading a few rows, perhaps on one rank, must not change it."""
        self._broadcast = (0, 0)
        """How often `set_epoch` was called on the dataset, and its last epoch."""
        if parent:
            self._counters[_NEXT_EPOCH], self._broadcast = parent._loader_epoch, parent._broadcast

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen():
            return vars(self)
        return vars(self) | {"_counters": list(self._counters)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(self._counters, list):
            self._counters = RawArray("q", self._counters)

    @property
    def next_epoch(self) -> int:
        self._follow_parent()
        return int(self._counters[_NEXT_EPOCH])

    @property
    def generation(self) -> int:
        """It changes whenever the epoch is set."""
        self._follow_parent()
        return int(self._counters[_GENERATION])

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch.

        Args:
            epoch: Counted from 0.

        Raises:
            UsageError: If `epoch` is not an integer of at least 0.
        """
        if epoch != int(epoch) or epoch < 0:
            raise UsageError(f"The epoch is {epoch!r}, but must be an integer of at least 0.")
        self._follow_parent()
        self._move_to(int(epoch), is_explicit=True)
        self._counters[_GENERATION] += 1

    def broadcast_epoch(self, epoch: int) -> None:
        """Choose the next epoch of this tracker and all its children.

        Args:
            epoch: Counted from 0.

        Raises:
            UsageError: If `epoch` is not an integer of at least 0.
        """
        self.set_epoch(epoch)
        self._loader_epoch = int(epoch)
        self._broadcast = (self._broadcast[0] + 1, int(epoch))

    def begin_pass(self, agree_on_epoch: AgreeOnEpoch) -> EpochPass:
        """Begin a pass over the next epoch.

        Args:
            agree_on_epoch: Reconciles this rank's next epoch with those of the other ranks.

        Returns:
            The pass, to give to `count_pass` once it counts.
        """
        counters, epoch = self._counters, self.next_epoch
        worker = get_worker_info()
        if worker is None:
            counters[_NEXT_EPOCH] = agree_on_epoch(epoch, bool(counters[_IS_EXPLICIT]))
            return EpochPass(counters[_NEXT_EPOCH], self.generation)
        # One worker may count the pass before another begins it, so the first records the pass's epoch.
        self._pass_count += 1
        first_process = multiprocessing.current_process()._identity[-1] - worker.id
        pass_id = derive_seed(first_process, worker.seed - worker.id, self._pass_count) >> 1
        record = _PASS_RECORDS + 2 * (pass_id % _PASS_RECORD_COUNT)
        if counters[record] != pass_id:
            counters[record + 1] = epoch
            counters[record] = pass_id
        return EpochPass(agree_on_epoch(counters[record + 1], bool(counters[_IS_EXPLICIT])), self.generation)

    def count_pass(self, epoch_pass: EpochPass) -> None:
        """Apply rule 2, unless another epoch has been chosen since the pass began.

        Args:
            epoch_pass: The result of `begin_pass`.
        """
        if get_worker_info():  # A persistent worker may read on after `set_epoch`, even for its own epoch.
            is_current = self.generation == epoch_pass.generation
        else:
            is_current = self.next_epoch == epoch_pass.epoch
        if is_current:
            self._move_to(epoch_pass.epoch + 1, is_explicit=False)

    def _move_to(self, epoch: int, is_explicit: bool) -> None:
        self._counters[_NEXT_EPOCH], self._counters[_IS_EXPLICIT] = epoch, is_explicit
        if self._parent:
            self._parent._loader_epoch = epoch
            self._parent._move_to(epoch, is_explicit)
            self._parent._counters[_GENERATION] += 1

    def _follow_parent(self) -> None:
        if self._parent and self._broadcast != self._parent._broadcast:
            self._broadcast = self._parent._broadcast
            self._counters[_NEXT_EPOCH], self._counters[_IS_EXPLICIT] = self._broadcast[1], True
            self._counters[_GENERATION] += 1
