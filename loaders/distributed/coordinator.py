"""How the ranks of a job agree on a version and an epoch, and check that they read one order.

They use the process group's store, where the first rank to ask decides. No rank waits for another, so one may
use a dataset alone. Ranks are matched by an explicit key: what the dataset reads, and the *clock*, which is
the number of collectives that the default group has begun. Ranks that run the same code see the same clock.
"""

import json
import os
import threading
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardmill.errors import ShardmillError, UsageError
from shardmill.loaders.distributed.ranks import get_environment_ranks, get_group_ranks

_PROCESS_ID = uuid.uuid4().hex
_LAUNCHER_TIMEOUT = timedelta(minutes=5)

_dataset_counts: Counter[str] = Counter()
"""By key, how many datasets this process has created."""


def read_clock() -> int:
    """Return the number of collectives that the default group has begun, or 0 if that is unknown."""
    if get_group_ranks():
        with suppress(RuntimeError):  # Not every backend counts.
            group: Any = dist.group.WORLD
            return int(group._get_sequence_number_for_group())
    return 0


class VersionCoordinator:
    """Agrees on the version of one dataset object.

    Datasets that are created at one clock get one version, so an extra one on a single rank changes nothing.
    If each rank creates its dataset at another clock, as when rank 0 goes first, their n-th datasets match.

    Args:
        key: Identifies what is read. It is equal on all ranks.
    """

    def __init__(self, key: str) -> None:
        _dataset_counts[key] += 1
        self._key, self._ordinal, self._clock = key, _dataset_counts[key], read_clock()

    def agree_on_version(self, local_version: int | str) -> int | str:
        """Return the version that all ranks read: that of the first rank to ask.

        Args:
            local_version: The version that this rank has opened.
        """
        with _open_store() as store:
            proposal = _set_default(store, f"{self._key}/ordinal/{self._ordinal}", local_version)
            pass_count = store.add(self._get_pass_counter(self._clock), 0)
            return _set_default(store, f"{self._key}/clock/{self._clock}/{pass_count}", proposal)

    def record_pass(self) -> None:
        """Let later datasets see newer versions, even in a job whose clock does not advance."""
        with _open_store() as store:
            store.add(self._get_pass_counter(read_clock()), 1)

    def _get_pass_counter(self, clock: int) -> str:
        return f"{self._key}/passes/{clock}/{dist.get_rank()}"


class PassOrder(NamedTuple):
    """What all ranks must have in common, or their shares of an epoch would overlap."""

    epoch: int
    seed: int | None
    """None if the pass is not shuffled."""
    versions: list[int | str]


class RankCoordinator:
    """Matches the passes of datasets that have the same `key`.

    Args:
        key: Identifies what is read. It is equal on all ranks.
    """

    def __init__(self, key: str) -> None:
        self._key = key

    def join_pass(self, local: PassOrder, is_epoch_explicit: bool) -> int:
        """Return the epoch to read. The ranks' first passes at one clock take that of the first to ask.

        Args:
            local: This rank's epoch, seed and versions.
            is_epoch_explicit: Whether the user chose the epoch, so that another rank's cannot replace it.

        Raises:
            UsageError: Another rank has a different seed or version, or `set_epoch` gave it another epoch.
        """
        is_main_thread = threading.current_thread() is threading.main_thread()
        # Another thread is not synchronised with the clock, so its passes match by their count alone.
        ordinal, peer = self._match_pass(f"start/{read_clock()}" if is_main_thread else "thread", local)
        if ordinal > 1 or not (is_main_thread and get_group_ranks()):
            peer = peer._replace(epoch=local.epoch)  # Without a clock between them, passes may be misaligned.
        elif not is_epoch_explicit:
            local = local._replace(epoch=peer.epoch)
        _validate_same_order(local, peer)
        return local.epoch

    def validate_running_pass(self, local: PassOrder) -> None:
        """Call it once a collective has begun during the pass, which shows that the ranks read together.

        Args:
            local: This rank's epoch, seed and versions.

        Raises:
            UsageError: Another rank reads a different epoch, seed or version.
        """
        if threading.current_thread() is threading.main_thread():
            _, peer = self._match_pass(f"running/{read_clock()}", local)
            _validate_same_order(local, peer)

    def _match_pass(self, event: str, local: PassOrder) -> tuple[int, PassOrder]:
        """Return how often this consumer has reported `event`, and the first report with that count."""
        rank, worker = (get_group_ranks() or get_environment_ranks()).rank, get_worker_info()
        with _open_store() as store:
            ordinal = store.add(f"{self._key}/{event}/count/{rank}/{worker and worker.id}", 1)
            return ordinal, PassOrder(*_set_default(store, f"{self._key}/{event}/{ordinal}", local))


def has_store() -> bool:
    """Return whether the ranks share a store: the process group's or, without a group, torchrun's."""
    return bool(get_group_ranks()) or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def connect_store() -> Any:
    """Return the store that the ranks share. It requires `has_store`.

    Raises:
        RuntimeError: If the store cannot be reached.
    """
    if get_group_ranks() is None:
        return _connect_to_launcher(os.getpid())
    store: Any = dist.distributed_c10d._get_default_store()
    # A forked worker must not use its parent's connection.
    return store if get_worker_info() is None else store.clone()


def _validate_same_order(local: PassOrder, peer: PassOrder) -> None:
    consequence = "on another rank, so rows would be lost and repeated."
    single_rank_advice = "For a pass on one rank alone, create a dataset with rank=0, world_size=1."
    if local.seed != peer.seed:
        raise UsageError(
            f"seed is {local.seed} here, but {peer.seed} {consequence} Pass all ranks one seed: each takes "
            f"its own share of the one order. {single_rank_advice}"
        )
    if local.versions != peer.versions:
        raise UsageError(
            f"The dataset versions are {local.versions} here, but {peer.versions} {consequence} Pass "
            "version=."
        )
    if local.epoch != peer.epoch:
        raise UsageError(
            f"The epoch is {local.epoch} here, but {peer.epoch} {consequence} Call set_epoch with the same "
            f"number on all ranks before the pass. {single_rank_advice}"
        )


def _set_default[T](store: Any, key: str, local_value: T) -> T:
    """Store `local_value` unless `key` has a value, and return the stored one."""
    stored_value: T = json.loads(store.compare_set(key, "", json.dumps(local_value)))
    return stored_value


@contextmanager
def _open_store() -> Iterator[Any]:
    ranks = get_group_ranks() or get_environment_ranks()
    try:
        store = connect_store()
        for attempt in count():
            attempt_store = dist.PrefixStore(f"shardmill/{ranks.world_size}/{attempt}", store)  # type: ignore[attr-defined]
            if _claim_attempt(attempt_store, ranks.rank):
                yield attempt_store
                return
    except RuntimeError as error:  # The store's own timeout bounds the wait.
        raise ShardmillError(f"The ranks could not agree through their process group: {error}") from error


@cache
def _connect_to_launcher(pid: int) -> Any:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.TCPStore(address, port, timeout=_LAUNCHER_TIMEOUT)  # type: ignore[attr-defined]


def _claim_attempt(store: Any, rank: int) -> bool:
    """Return whether `store` belongs to this start of the job. torchrun's store outlives a restart.

    Each machine counts only its own restarts, so the ranks' process ids are compared too.
    """
    claims = {
        f"machine/{os.environ.get('GROUP_RANK')}": os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"),
        f"rank/{rank}": _PROCESS_ID,
    }
    return all(store.compare_set(key, "", value).decode() == value for key, value in claims.items())
