"""Which position a loader's state records, and where its next pass starts.

A state records the position after the last batch that the loader yielded. A peek does not move it out of an
epoch that another pass has left unfinished.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from shardmill.loaders.checkpoint.epochs import AgreeOnEpoch, EpochPass, EpochTracker
from shardmill.loaders.checkpoint.state import EpochPosition


@dataclass(eq=False)
class LoaderPass:
    """One pass of a loader: its epoch, its first position, and the batches that it has yielded."""

    epoch_pass: EpochPass
    start: EpochPosition
    batch_count: int = 0


class PositionTracker:
    """Follows the passes of one loader.

    Args:
        epochs: The loader's own epoch tracker.
        get_epoch_start: Returns the position at which an epoch starts.
    """

    def __init__(self, epochs: EpochTracker, get_epoch_start: Callable[[int], EpochPosition]) -> None:
        self.load_count = 0
        self._epochs, self._get_epoch_start = epochs, get_epoch_start
        self._generation = epochs.generation
        self._loaded: EpochPosition | None = None
        """Where the epoch of a loaded state continues."""
        self._recorded: EpochPosition | None = None
        self._unfinished: EpochPosition | None = None
        """The position of the pass that counted last, unless that pass reached its end."""
        self._running_pass: LoaderPass | None = None
        """That pass, until it is closed."""
        self._open_passes: dict[LoaderPass, EpochPosition] = {}
        """The position of each open pass, including those that are still peeks."""

    @property
    def epoch(self) -> int:
        """The epoch of the running pass, or else of the next one."""
        self._reset_if_epoch_was_set()
        if self._unfinished and self._running_pass:
            return self._unfinished.epoch
        return self._epochs.next_epoch

    def get_state_position(self) -> EpochPosition:
        """Return the position that `state_dict` saves: the recorded one, or else the next pass's start."""
        self._reset_if_epoch_was_set()
        return self._recorded or self._get_next_start()

    def get_next_batch_position(self) -> EpochPosition:
        """Return where the next batch starts: in the open pass, or else in a new one."""
        self._reset_if_epoch_was_set()
        return next(reversed(self._open_passes.values()), None) or self._get_next_start()

    def load_position(self, position: EpochPosition, element_count: int) -> None:
        """Make the next pass continue from `position`.

        Args:
            position: If it is the end of its epoch, the next pass reads the following one.
            element_count: The elements in that epoch, over all ranks.
        """
        is_finished = 0 < position.offset == element_count
        self._epochs.set_epoch(position.epoch + is_finished)
        self._reset_if_epoch_was_set()
        self._loaded = self._recorded = position if position.offset else None
        self.load_count += 1

    @contextmanager
    def open_pass(self, agree_on_epoch: AgreeOnEpoch) -> Iterator[LoaderPass]:
        """Begin a pass, which stays open until the context exits.

        Args:
            agree_on_epoch: Reconciles this rank's next epoch with those of the other ranks.

        Yields:
            The pass, to give to `record_batch`.
        """
        self._reset_if_epoch_was_set()
        epoch_pass = self._epochs.begin_pass(agree_on_epoch)
        loader_pass = LoaderPass(epoch_pass, self._get_next_start())
        try:
            yield loader_pass
        finally:
            self._open_passes.pop(loader_pass, None)
            if self._running_pass is loader_pass:
                self._running_pass = None
            self._recorded = self._unfinished or self._recorded

    def record_batch(self, loader_pass: LoaderPass, end_offset: int, is_last: bool) -> None:
        """Record that `loader_pass` is about to yield the batch that ends at `end_offset`.

        Args:
            loader_pass: The result of `open_pass`.
            end_offset: A position in the epoch's global stream.
            is_last: Whether the batch ends the epoch.
        """
        self._reset_if_epoch_was_set()
        loader_pass.batch_count += 1
        position = self._open_passes[loader_pass] = replace(loader_pass.start, offset=end_offset)
        if loader_pass.batch_count == 1 and not is_last:
            if not self._running_pass:
                self._recorded = position
            return
        self._epochs.count_pass(loader_pass.epoch_pass)
        self._recorded = position
        if is_last:
            self._unfinished = self._running_pass = self._loaded = None
        else:
            self._unfinished, self._running_pass = position, loader_pass

    def _get_next_start(self) -> EpochPosition:
        epoch = self._epochs.next_epoch
        if self._loaded and self._loaded.epoch == epoch:
            return self._loaded
        return self._get_epoch_start(epoch)

    def _reset_if_epoch_was_set(self) -> None:
        if self._generation != self._epochs.generation:
            self._generation = self._epochs.generation
            self._recorded = self._unfinished = self._running_pass = None
            self._open_passes.clear()
