"""A forked process that joins the scheduler of a `LocalDaskCluster`."""

import asyncio
import logging
import socket
from typing import Any

import dask.config
from distributed import Worker

from shardmill.tasks.executors.executor import assign_core_share


def run_worker(
    connection: socket.socket,
    worker_count: int,
    max_worker_count: int,
    dask_config: dict[str, Any],
    worker_options: dict[str, Any],
) -> None:
    """Run a single-threaded Dask worker until it is closed. The fork server calls this in the worker.

    Args:
        connection: The socket to the client, which is not written to.
        worker_count: The number of workers that the cluster started with.
        max_worker_count: The number of cores that their tasks may use together.
        dask_config: Overrides of Dask's configuration.
        worker_options: The keyword arguments of `distributed.Worker`.
    """
    logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)
    assign_core_share(worker_count, max_worker_count)
    dask.config.set(dask_config)
    asyncio.run(_serve(worker_options))


async def _serve(worker_options: dict[str, Any]) -> None:
    worker = await Worker(nthreads=1, memory_limit=0, dashboard=False, **worker_options)
    await worker.finished()
