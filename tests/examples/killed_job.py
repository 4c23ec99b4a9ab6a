"""One rank of examples/with_torchrun.py. It logs each batch, and pauses at `last_step` to be killed."""

import json
import os
import runpy
import signal
import sys
from itertools import count
from pathlib import Path

from tests.examples.model_inputs import watch_model_inputs

if __name__ == "__main__":
    dataset, output_directory, log_directory, last_step = sys.argv[1:]
    steps = count(1)
    rank = os.environ["RANK"]

    def log_batch(ids):
        with Path(log_directory, f"{rank}.jsonl").open("a") as file:
            print(json.dumps(ids), file=file)
        if next(steps) == int(last_step):
            Path(log_directory, f"{os.getpid()}.waiting").touch()
            signal.pause()

    sys.argv = ["with_torchrun.py", dataset, output_directory]
    with watch_model_inputs(log_batch):
        runpy.run_path("examples/with_torchrun.py", run_name="__main__")
