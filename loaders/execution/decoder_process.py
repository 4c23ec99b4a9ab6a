"""A subprocess that decodes files for the reader process."""

import os
import socket

from shardmill.loaders.decode.tasks import run_task
from shardmill.loaders.execution.channel import Channel

_NICENESS = 5
"""Decoders keep every core busy, and must not delay the thread that launches the GPU's kernels."""


def run_worker(connection: socket.socket) -> None:
    """Receive each `DecodeTask` and send its results, until the connection closes.

    Args:
        connection: Its peer is the reader process.
    """
    os.nice(_NICENESS)
    channel = Channel(connection)
    while True:
        task = channel.receive()
        try:
            channel.send(run_task(task))
        except (ImportError, MemoryError) as error:
            channel.send(error)
