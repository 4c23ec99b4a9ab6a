"""Refuse, as a pass starts, what would distort its results or get the job killed."""

import logging
import os

from shardmill.errors import UsageError
from shardmill.loaders.checkpoint.state import EpochPosition
from shardmill.loaders.distributed.ranks import count_local_ranks
from shardmill.loaders.plan.buffer_limits import BUFFER_OVERHEAD_FACTOR
from shardmill.loaders.plan.steps import Steps
from shardmill.loaders.scan.epoch_plan import EpochPlan
from shardmill.processes.cgroups import list_memory_limits
from shardmill.sizes import MiB, format_size

_RANK_OVERHEAD_BYTES = 300_000_000

_log = logging.getLogger("shardmill")


def validate_repeats(repeated_count: int, plan: EpochPlan, position: EpochPosition) -> None:
    """Warn of rows that are repeated to keep steps equal.

    Args:
        repeated_count: The repeated rows, over all ranks.
        plan: The epoch to read.
        position: Where the pass starts. An epoch of state format 1 or 2 only warns.

    Raises:
        UsageError: If an unshuffled pass would repeat a row.
    """
    if not repeated_count:
        return
    if not plan.shuffle and not position.is_legacy:
        raise UsageError(
            f"This unshuffled pass would yield {repeated_count} rows twice, so that all ranks take equal "
            "steps, and metrics would count them twice. Set pad_last=True on a StreamingDataLoader to mark "
            "the copies, drop_last=True to leave the last rows out, or equal_steps=False on the dataset if "
            "ranks never wait for each other. Under another loader, a dataset that is given its batch_size "
            "rarely repeats rows."
        )
    _log.warning("%d rows come twice in this epoch, so that all ranks take the same steps.", repeated_count)


def validate_memory(plan: EpochPlan, steps: Steps, worker_count: int = 1) -> None:
    """Check that this machine's shuffle buffers fit in its memory.

    Args:
        plan: The epoch to read.
        steps: The ranks' steps, which determine how many lanes each reads.
        worker_count: The workers of each rank, which have separate buffers.

    Raises:
        UsageError: If they exceed `get_buffer_allowance`.
    """
    consumer_count = steps.consumer_count * worker_count
    lanes_per_consumer = steps.lane_count
    if consumer_count * steps.batch_size >= steps.lane_count:
        lanes_per_consumer = -(-steps.lane_count // consumer_count)
    buffer_count, buffer_nbytes = worker_count * lanes_per_consumer, plan.estimate_lane_nbytes()
    if BUFFER_OVERHEAD_FACTOR * buffer_count * buffer_nbytes > get_buffer_allowance():
        raise UsageError(
            f"{count_local_ranks() * buffer_count} shuffle buffers of {format_size(buffer_nbytes)} do not "
            f"fit in the {format_size(get_memory_limit())} that this job may use. Lower shuffle_buffer, "
            "lanes or num_workers. A resumed epoch keeps its lanes and buffer size: use more machines, or "
            "skip to the next with set_epoch."
        )


def get_buffer_allowance() -> float:
    """Return the bytes that remain for one rank's shuffle buffers."""
    rank_limit = get_memory_limit() / count_local_ranks()
    return max(rank_limit - _RANK_OVERHEAD_BYTES, rank_limit / 10)


def get_memory_limit() -> int:
    """Return the minimum of the machine's memory, SLURM's grant, and the limits of this process's cgroups."""
    slurm_mebibytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or (
        int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    )
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), slurm_mebibytes * MiB]
    return min(filter(None, limits + list_memory_limits()))
