"""Worker processes and threads: determinism and shutdown."""

import gc
import multiprocessing
import os
import signal
import threading
from functools import partial
from itertools import islice

import pytest
import torch

from shardmill.loaders import StreamingDataLoader
from tests.loaders.execution.descriptors import count_descriptors
from tests.loaders.numbered_rows import add_row_noise, open_shuffled
from tests.support.loading import collect_ids, flatten

pytestmark = pytest.mark.integration


def add_batch_noise(batch):
    return batch | {"shift": torch.rand(())}


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_run_transforms_with_the_same_order_and_random_values(numbered_url, start_method):
    make_loader = partial(StreamingDataLoader, batch_size=50, batch_transform=add_batch_noise)
    in_process_batches = list(make_loader(open_shuffled(numbered_url, transform=add_row_noise)))
    worker_batches = list(
        make_loader(
            open_shuffled(numbered_url, transform=add_row_noise),
            num_workers=2,
            multiprocessing_context=start_method,
        )
    )
    for column in ("id", "noise", "shift"):
        assert collect_ids(in_process_batches, column) == collect_ids(worker_batches, column)
    assert len(set(flatten(collect_ids(worker_batches, "pid"))) - {os.getpid()}) == 2


def exit_by_break(loader):
    for _ in loader:
        break


def exit_by_exception(loader):
    for batch in loader:
        batch.clear()  # The traceback would keep it, and each tensor from a worker has a descriptor.
        raise KeyError


def exit_by_interrupt(loader):
    for batch in loader:
        batch.clear()
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("exit_loop", [exit_by_break, exit_by_exception, exit_by_interrupt])
def test_early_loop_exit_leaks_no_thread_process_or_descriptor(numbered_url, exit_loop, worker_count):
    def get_open_resources():
        return set(threading.enumerate()), multiprocessing.active_children()

    loader = StreamingDataLoader(
        open_shuffled(numbered_url, transform=add_row_noise), 2, num_workers=worker_count
    )
    list(islice(loader, 2))  # multiprocessing keeps a heap file and a tracker from its first use on.
    gc.collect()
    initial_resources, initial_descriptors = get_open_resources(), count_descriptors()
    try:
        exit_loop(loader)
    except KeyError, KeyboardInterrupt:
        assert get_open_resources() == initial_resources
        assert count_descriptors() <= initial_descriptors
    assert get_open_resources() == initial_resources
    assert count_descriptors() <= initial_descriptors
