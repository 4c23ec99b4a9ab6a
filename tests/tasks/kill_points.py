"""Hold or kill a command at a known point, so that a test can prove where its SIGKILL landed.

`python -m tests.tasks.kill_points PREFIX COUNT ARGUMENTS...` runs `shardmill ARGUMENTS...`, which sends
itself SIGKILL at the COUNT-th event whose name starts with PREFIX. An event is either a write to the dataset,
before it happens and named by its path, or a finished task, named `task/FUNCTION`.
"""

import itertools
import os
import signal
import sys
import time
from importlib.metadata import entry_points

from shardmill.storage.store import Store
lazy from shardmill.tasks.executors.auto_executor import AutoExecutor

BLOCKED_ID = 70


def delay_and_block_batch(batch):
    """A slow transform, which blocks on `BLOCKED_ID` while the file named by $STALL exists."""
    time.sleep(0.15)
    while BLOCKED_ID in batch["id"].to_pylist() and os.path.exists(os.environ.get("STALL", "")):
        time.sleep(0.05)
    return batch


def install_kill_point(prefix, event_count):
    counter = itertools.count(1)
    map_unordered = AutoExecutor.map_unordered

    def record_event(name):
        if name.startswith(prefix) and next(counter) == event_count:
            os.write(sys.stderr.fileno(), f"killed at {name}".encode())
            os.kill(os.getpid(), signal.SIGKILL)

    def wrap_write(write):
        def write_with_event(store, path, *arguments):
            record_event(path)
            return write(store, path, *arguments)

        return write_with_event

    def map_with_events(executor, function, *arguments, **options):
        for result in map_unordered(executor, function, *arguments, **options):
            record_event(f"task/{function.__name__}")
            yield result

    Store.write = wrap_write(Store.write)
    Store.create = wrap_write(Store.create)
    AutoExecutor.map_unordered = map_with_events


if __name__ == "__main__":
    install_kill_point(sys.argv.pop(1), int(sys.argv.pop(1)))
    sys.exit(entry_points(group="console_scripts")["shardmill"].load()())
