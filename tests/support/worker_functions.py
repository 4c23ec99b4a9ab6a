"""Functions for worker processes to import, which kill or slow them."""

import os
import signal
import sys
import time

from tests.support.servers import wait_until


def sum_or_crash(numbers):
    if min(numbers) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    return sum(numbers)


def wait_for_second_worker(name, directory):
    """Wait for a second caller, and return this process's id."""
    (directory / name).touch()
    wait_until(lambda: len(os.listdir(directory)) == 2, "a second worker", timeout=30)
    return os.getpid()


def is_imported(module):
    return module in sys.modules


def crash_on_negative_id(row):
    sum_or_crash([row["id"]])
    return row


def halve_id(row):
    return {"id": row["id"] // 2}


def delay_batch(batch):
    time.sleep(0.15)
    return batch


def block_on_large_id(row):
    """Block while the file named by $STALL exists, after writing this process's id to it."""
    if row["id"] >= 100 and os.path.exists(path := os.environ.get("STALL", "")):
        with open(path, "w") as file:
            file.write(str(os.getpid()))
        time.sleep(600)
    return row
