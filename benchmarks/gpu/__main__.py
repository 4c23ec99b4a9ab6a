"""Run the GPU benchmark, or some of its cells. It prints a JSON line for each entrant."""

import argparse
import os
import subprocess
import sys

from benchmarks.gpu.datasets import HOME, prepare_datasets
from benchmarks.gpu.s3_server import serve_directory

S3_DELAY = 0.03
CELL_TIMEOUT = 150
CELLS = {
    "recipe": ["shardmill+device", "shardmill", "shardmill+resized", "webdataset"],
    "resnet18": ["shardmill+device", "shardmill+pin", "webdataset+pin"],
    "resnet50": ["shardmill+device", "shardmill+pin", "webdataset+pin"],
    "gpt2": ["shardmill+device", "shardmill+device+s3", "shardmill+pin"],
    "bytes": ["shardmill+s3"] * 3,
    "text": ["shardmill"],
    "packed": ["shardmill"],
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "cells", nargs="*", help=f"CELL or CELL:ENTRANT,... By default, all of {', '.join(CELLS)}"
    )
    parser.add_argument("--scale", type=float, default=1, help="a multiple of the data (default: 1)")
    arguments = parser.parse_args()
    prepare_datasets(arguments.scale)
    with serve_directory(HOME, S3_DELAY) as endpoint:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        environment |= dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "benchmark")
        environment |= {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "HF_HUB_OFFLINE": "1",
        }
        exit_codes = []
        for cell, _, entrants in (argument.partition(":") for argument in arguments.cells or CELLS):
            command = [sys.executable, "-W", "ignore", "-m", "benchmarks.gpu.measure", cell]
            command += entrants.split(",") if entrants else CELLS[cell]
            exit_codes.append(subprocess.run(command, env=environment, timeout=CELL_TIMEOUT).returncode)
    sys.exit(any(exit_codes))


if __name__ == "__main__":
    main()
