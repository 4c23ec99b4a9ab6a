"""Partition conversion jobs into groups, each of which is one task of the executor."""

from collections.abc import Sequence

from shardmill.discover.formats import detect_codec
from shardmill.sizes import MiB
from shardmill.tasks.conversion.jobs import ConversionJob

GROUP_BYTES = 256 * MiB
MAX_GROUP_JOB_COUNT = 128

_MIN_JOB_COST = MiB // 4
_COMPRESSION_RATIO = 3
"""The assumed ratio of a compressed shard's decompressed size to its stored size."""

JobGroup = tuple[ConversionJob, ...]


def estimate_cost(job: ConversionJob) -> int:
    """Return the bytes that a job processes, or as many as would take equally long.

    Args:
        job: If its size is unknown, it costs a complete group.
    """
    if job.size is None:
        return GROUP_BYTES
    ratio = _COMPRESSION_RATIO if detect_codec(job.shard.url) else 1
    return max(job.size * ratio, _MIN_JOB_COST)


def group_jobs(jobs: Sequence[ConversionJob], parallelism: int) -> list[JobGroup]:
    """Partition jobs into groups, so that a task can read one job while it writes another.

    Args:
        jobs: The jobs, in any order.
        parallelism: The number of tasks that run concurrently.

    Returns:
        The groups. The largest jobs come first and the groups shrink, so that the workers finish together.
    """
    groups: list[list[ConversionJob]] = []
    remaining_cost = sum(map(estimate_cost, jobs))
    group_capacity = 0
    for job in sorted(jobs, key=estimate_cost, reverse=True):
        cost = estimate_cost(job)
        if cost > group_capacity or len(groups[-1]) == MAX_GROUP_JOB_COUNT:
            groups.append([])
            group_capacity = min(GROUP_BYTES, remaining_cost // (2 * parallelism))
        groups[-1].append(job)
        remaining_cost -= cost
        group_capacity -= cost
    return list(map(tuple, groups))


def split_group(group: JobGroup) -> list[JobGroup]:
    """Return one group for each job, to isolate the job that crashes a worker.

    Args:
        group: The group whose worker crashed.
    """
    return [(job,) for job in group]
