"""The limits that control groups impose on this process, as in a container or a SLURM job."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def count_usable_cores() -> int:
    """Return the number of cores that this process can keep busy, by its affinity and its CPU quotas."""
    core_counts = [os.process_cpu_count() or 1]
    for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        for quota, period in _read_limits(*file_names):
            core_counts.append(math.ceil(quota / period))
    return min(core_counts)


def list_memory_limits() -> list[int]:
    """Return the limit in bytes of each control group of this process that has one."""
    return [limit for name in ("memory.max", "memory.limit_in_bytes") for [limit] in _read_limits(name)]


def _read_limits(*file_names: str) -> Iterator[list[int]]:
    """Yield the numbers in `file_names`, for each group and ancestor in which they set a limit."""
    memberships = _MEMBERSHIP_FILE.read_text().splitlines() if _MEMBERSHIP_FILE.exists() else []
    for line in memberships:
        _, controllers, cgroup = line.split(":", 2)
        for group in (Path(cgroup), *Path(cgroup).parents):
            directory = Path(f"{_CGROUP_ROOT}/{controllers}/{group}")
            with suppress(OSError, ValueError):  # Another controller or version, or a limit of "max".
                numbers = [
                    int(word) for name in file_names for word in (directory / name).read_text().split()
                ]
                if numbers[0] > 0:
                    yield numbers
