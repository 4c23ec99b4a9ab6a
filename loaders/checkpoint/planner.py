"""Create the plan of each epoch, and convert between positions and saved states."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from shardmill.loaders.batching.policy import BatchingPolicy
from shardmill.loaders.checkpoint import resume
from shardmill.loaders.checkpoint.state import EpochPosition, LoaderState, validate_match
from shardmill.loaders.distributed.membership import JobMembership
from shardmill.loaders.scan.dataset_scan import DatasetScan
from shardmill.loaders.scan.epoch_plan import EpochPlan

CountRule = Callable[[list[int]], list[int]]
"""Maps the datasets' sizes to the number of elements that each contributes to an epoch."""


@dataclass(frozen=True)
class EpochPlanner:
    """A copy with another `budget` plans the same rows, with a batch as the element."""

    membership: JobMembership
    count_rule: CountRule
    shuffle: bool
    seed: int
    lane_count: int | None
    buffer_size: int
    budget: BatchingPolicy | None = None
    resumptions: dict[BatchingPolicy | None, resume.Resumption] = field(default_factory=dict)
    """By budget. All loaders of a dataset share them, as they share its versions."""

    @property
    def scans(self) -> list[DatasetScan]:
        return self.apply_budget(self.membership.get_scans())

    @property
    def element_count(self) -> int:
        """The elements in an epoch, over all ranks."""
        return sum(self.count_rule(self._get_sizes()))

    def apply_budget(self, scans: list[DatasetScan]) -> list[DatasetScan]:
        """Return `scans` with batches as their elements, or unchanged if there is no `budget`.

        Args:
            scans: Scans without a budget.
        """
        if self.budget is None:
            return scans
        return [scan.with_budget(self.budget) for scan in scans]

    def get_epoch_start(self, epoch: int, worker_count: int = 1) -> EpochPosition:
        """Return the first position of `epoch`, if each rank reads with `worker_count` workers.

        Args:
            epoch: Counted from 0.
            worker_count: With the world size, it determines the default lane count.
        """
        sizes = self._get_sizes()
        start = self._create_start(epoch, worker_count)
        return self._get_resumption().adjust_start(start, sizes, self.count_rule(sizes))

    def fix_epoch(self, epoch: int) -> None:
        """Record that `epoch` is being read, so that a changed mixture starts there.

        Args:
            epoch: Counted from 0.
        """
        self._get_resumption().fix_epoch(epoch)

    def create_plan(self, position: EpochPosition) -> EpochPlan:
        """Return the plan of one complete epoch.

        Args:
            position: Any position in that epoch. Its offset is ignored.
        """
        sizes = self._get_sizes()
        interleave = resume.create_interleave(position, sizes, self.count_rule(sizes))
        return EpochPlan(tuple(self.scans), interleave, self.shuffle, self.seed)

    def create_state(self, position: EpochPosition) -> LoaderState:
        """Return the state that resumes at `position`, with the versions and selections that are read.

        Args:
            position: The first unread position.
        """
        datasets = list(
            map(resume.describe_scan, self.scans, self.count_rule(self._get_sizes()), strict=True)
        )
        return LoaderState(shuffle=self.shuffle, seed=self.seed, datasets=datasets, position=position)

    def restore_state(self, saved: LoaderState, strict: bool = True) -> EpochPosition:
        """Switch to the state's versions, and return the position to continue from.

        Args:
            saved: The parsed state.
            strict: Whether the datasets and their weights must be unchanged.

        Returns:
            The saved position or, if the mixture changed, the start of an epoch of the new mixture.

        Raises:
            StateError: The state is of other rows, another order or, if `strict`, another mixture.
        """
        validate_match("shuffle", saved.shuffle, self.shuffle)
        validate_match("seed", saved.seed, self.seed)
        local_scans = self.membership.local_scans
        saved_counts = [dataset.element_count for dataset in saved.datasets]
        cursors = None
        if strict:
            scans = resume.restore_same_scans(self.apply_budget(local_scans), saved)
            resume.validate_same_weights(saved, self.count_rule([scan.element_count for scan in scans]))
        else:
            scans, saved_indices = resume.restore_changed_scans(self.apply_budget(local_scans), saved)
            counts = self.count_rule([scan.element_count for scan in scans])
            if saved_indices != list(range(len(saved_counts))) or counts != saved_counts:
                cursors = resume.carry_cursors(saved, scans, saved_indices)
        self.membership.fix_versions(
            local.with_version(scan.source.version) for local, scan in zip(local_scans, scans, strict=True)
        )
        position = saved.position
        if cursors:
            epoch = position.epoch + (position.offset == sum(saved_counts))
            position = replace(self._create_start(epoch, 1), mixture_cursors=replace(cursors, epoch=epoch))
        self.resumptions[self.budget] = resume.Resumption(position)
        return position

    def _create_start(self, epoch: int, worker_count: int) -> EpochPosition:
        world_size = self.membership.get_ranks().world_size
        return EpochPosition(
            epoch, 0, self.lane_count or world_size * worker_count, self.buffer_size, is_legacy=False
        )

    def _get_sizes(self) -> list[int]:
        return [scan.element_count for scan in self.scans]

    def _get_resumption(self) -> resume.Resumption:
        return self.resumptions.get(self.budget) or resume.Resumption()
