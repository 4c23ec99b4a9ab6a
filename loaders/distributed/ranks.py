"""Which rank this process is, and what it shares its machine with."""

import os
import re
from dataclasses import dataclass

import torch.distributed as dist

from shardmill.errors import UsageError
from shardmill.processes.cgroups import count_usable_cores

_LOCAL_RANK_COUNT_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


@dataclass(frozen=True)
class Ranks:
    """A process's rank, and the number of ranks in its job.

    Raises:
        UsageError: Unless `0 <= rank < world_size`.
    """

    rank: int
    world_size: int

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise UsageError(
                f"rank is {self.rank} and world_size is {self.world_size}. Expected 0 <= rank < world_size."
            )


def get_group_ranks() -> Ranks | None:
    """Return the ranks of the default process group, if there is one."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    return Ranks(dist.get_rank(), dist.get_world_size())


def get_environment_ranks() -> Ranks:
    """Return the ranks that a launcher such as torchrun has set, or a single rank."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return Ranks(0, 1)


def count_local_ranks() -> int:
    """Return how many ranks of this job run on this machine."""
    group_ranks = get_group_ranks()
    if group_ranks and os.environ.get("MASTER_ADDR") in ("localhost", "127.0.0.1"):
        return group_ranks.world_size
    for name in _LOCAL_RANK_COUNT_VARIABLES:
        match = re.match(r"\d+", os.environ.get(name, ""))  # SLURM writes "4(x2)".
        if match:
            return int(match[0])
    return 1


def count_rank_cores() -> int:
    """Return this rank's share of the machine's cores, unless its CPU affinity is narrower than that."""
    usable_count = count_usable_cores()
    machine_count = int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) or os.cpu_count() or 1
    return max(1, min(usable_count, machine_count // count_local_ranks()))
