"""One dataset object's view of its job: its rank, and the versions and the order that all ranks read."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import Any

from shardmill.errors import UsageError
from shardmill.loaders.distributed.accelerate import is_resharded_by_accelerate
from shardmill.loaders.distributed.coordinator import (
    PassOrder,
    RankCoordinator,
    VersionCoordinator,
    has_store,
    read_clock,
)
from shardmill.loaders.distributed.ranks import Ranks, get_environment_ranks, get_group_ranks
from shardmill.loaders.plan.hashing import derive_seed
from shardmill.loaders.scan.dataset_scan import DatasetScan


class JobMembership:
    """Looks up the process group at each use, since a trainer may start that after it creates the dataset.

    Args:
        scans: The datasets, at the versions that this rank has found.
        explicit_ranks: The user's `rank` and `world_size`.
        seed: The shuffle's seed, or None without shuffling.
    """

    def __init__(self, scans: Sequence[DatasetScan], explicit_ranks: Ranks | None, seed: int | None) -> None:
        self.local_scans = list(scans)
        """The scans, whose versions may not have been agreed yet."""
        self._explicit_ranks, self._seed = explicit_ranks, seed
        self._are_versions_fixed = False
        self._parent_ranks: Ranks | None = None
        self._is_parent_resharded = False
        world_size = explicit_ranks.world_size if explicit_ranks else None
        version_keys = [f"{scan.source.identity}/{scan.options.version}/{world_size}" for scan in scans]
        self._version_coordinators = [VersionCoordinator(f"{derive_seed(key):x}") for key in version_keys]
        selections = [f"{scan.options.selection}/{scan.policy.user_option}" for scan in scans]
        self._coordinator = RankCoordinator(f"{derive_seed(*version_keys, *selections, seed is None):x}")

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so it inherits what the group knows.
        self.get_scans()
        return vars(self) | {
            "_parent_ranks": get_group_ranks(),
            "_is_parent_resharded": is_resharded_by_accelerate(),
        }

    def get_scans(self) -> list[DatasetScan]:
        """Return the scans at the versions that all ranks read."""
        group_ranks = None if self._are_versions_fixed else get_group_ranks()
        if group_ranks and group_ranks.world_size > 1:
            self.fix_versions(
                map(_agree_on_version, self.local_scans, self._version_coordinators, strict=True)
            )
        return self.local_scans

    def fix_versions(self, scans: Iterable[DatasetScan]) -> None:
        """Replace the scans, and stop agreeing on their versions.

        Args:
            scans: One for each dataset, at the version that all ranks read.
        """
        self.local_scans, self._are_versions_fixed = list(scans), True

    def get_ranks(self) -> Ranks:
        """Return the explicit ranks, or else the process group's, the parent's or the environment's.

        Raises:
            UsageError: If several ranks have no way to agree on a version.
        """
        ranks = self._explicit_ranks or get_group_ranks() or self._parent_ranks or get_environment_ranks()
        scans = self.get_scans()
        if ranks.world_size == 1 or self._are_versions_fixed or get_group_ranks():
            return ranks
        for scan in scans:
            if scan.options.version is None and isinstance(scan.source.version, int):
                raise UsageError(
                    f"{ranks.world_size} ranks without a process group could each find another version of "
                    f"{scan.source.url}. Call torch.distributed.init_process_group() first, or pass "
                    f'version={scan.source.version} (the newest), a tag, or "latest" if nothing is ingesting.'
                )
        return ranks

    def agree_on_epoch(self, local_epoch: int, is_explicit: bool) -> int:
        """Return the epoch that all ranks read in the pass that starts.

        Args:
            local_epoch: This rank's next epoch.
            is_explicit: Whether the user chose it.

        Raises:
            UsageError: The ranks would read different orders, or a seed cannot be checked.
        """
        world_size = self.get_ranks().world_size
        if world_size == 1:
            return local_epoch
        if get_group_ranks():
            for coordinator in self._version_coordinators:
                coordinator.record_pass()
        elif self._explicit_ranks or self._parent_ranks:
            return local_epoch
        if has_store():
            return self._coordinator.join_pass(self._get_order(local_epoch), is_explicit)
        if self._seed:
            raise UsageError(
                f"seed is {self._seed}, and {world_size} ranks without a process group cannot check that "
                "they all have it. With different seeds, rows would be lost and repeated. Call "
                "torch.distributed.init_process_group() first, or pass rank= and world_size= with one seed."
            )
        return local_epoch

    def monitor_pass[T](self, items: Generator[T], epoch: int) -> Generator[T]:
        """Return `items`. Ranks that meet in a collective during their passes must read the same order.

        Args:
            items: The steps of the pass. The order is checked once, when a collective has begun between two.
            epoch: The epoch that this rank reads.
        """
        if self.get_ranks().world_size > 1 and get_group_ranks():
            return self._iter_until_collective(items, epoch)
        return items

    def validate_not_resharded(self) -> None:
        """Check that Accelerate does not shard this rank's rows again.

        Raises:
            UsageError: If it does, and there are several ranks.
        """
        if self.get_ranks().world_size > 1 and (self._is_parent_resharded or is_resharded_by_accelerate()):
            raise UsageError(
                "Accelerate would shard this rank's rows a second time, and drop most of them. Use a "
                "StreamingDataLoader, which it leaves unchanged: see the trainers in docs/distributed.md."
            )

    def _iter_until_collective[T](self, items: Generator[T], epoch: int) -> Generator[T]:
        start_clock = read_clock()
        with closing(items):
            for item in items:
                has_met = get_group_ranks() and read_clock() != start_clock
                if has_met:
                    self._coordinator.validate_running_pass(self._get_order(epoch))
                yield item
                if has_met:
                    yield from items

    def _get_order(self, epoch: int) -> PassOrder:
        return PassOrder(epoch, self._seed, [scan.source.version for scan in self.get_scans()])


def _agree_on_version(scan: DatasetScan, coordinator: VersionCoordinator) -> DatasetScan:
    if isinstance(scan.options.version, int):
        return scan
    return scan.with_version(coordinator.agree_on_version(scan.source.version))
