"""Measure each cell at two sizes ten times apart, each in a new process, and print a Markdown table."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.memory import monitor_memory
from benchmarks.peers import ROOT
from benchmarks.scale.cells import CELLS, Cell
from benchmarks.scale.server import serve_directory

type Metrics = dict[str, float]

_HEADERS = [
    "cell",
    "size",
    "seconds",
    "CPU seconds (imports)",
    "peak MB",
    "largest process, MB (imports)",
    "MB read (from chunks)",
    "requests (for chunks)",
]


def measure_cell(cell: Cell, size: float) -> Metrics:
    """Create the cell's data, and run its workload once.

    `cpu_seconds` and `memory` cover the process with its descendants, and count shared memory once.

    Raises:
        RuntimeError: If the workload fails.
    """
    with TemporaryDirectory(prefix="shardmill-scale-") as temporary_name:
        root = Path(temporary_name)
        cell.create_data(root / "data", size)
        environment = os.environ | {"XDG_CACHE_HOME": str(root / "cache"), "no_proxy": "127.0.0.1"}
        with serve_directory(root) as server:
            command = [sys.executable, "-m", "benchmarks.scale.process", cell.workload]
            command += [f"{server.url}/data", str(root / "data")]
            pipe = subprocess.PIPE
            with subprocess.Popen(command, cwd=ROOT, env=environment, stdin=pipe, stdout=pipe) as process:
                assert process.stdout
                with monitor_memory(process.pid, proportional=True) as peaks:
                    reply = process.stdout.readline()
                    if not reply:
                        raise RuntimeError(f"The workload {cell.workload} failed, at size={size:g}.")
                    metrics = {"cpu_seconds": _sum_cpu_seconds(process.pid), **server.get_counts()}
                return {**metrics, **peaks, **json.loads(reply)}


def format_row(cell: Cell, size: float, metrics: Metrics) -> str:
    """Return the table's row for one measurement."""
    values = [
        cell.name,
        f"{size / 1e12:g} TB" if cell.unit == "bytes" else f"{size:,.0f} {cell.unit}",
        f"{metrics['seconds']:.1f}",
        f"{metrics['cpu_seconds']:.1f} ({metrics['import_cpu_seconds']:.1f})",
        f"{metrics['memory'] / 1e6:,.0f}",
        f"{metrics['largest'] / 1e6:,.0f} ({metrics['import_memory'] / 1e6:,.0f})",
        f"{metrics['bytes'] / 1e6:,.1f} ({metrics['chunk_bytes'] / 1e6:,.1f})",
        f"{metrics['requests']:,} ({metrics['chunk_requests']:,})",
    ]
    return _join_row(values)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks scale", description=__doc__)
    parser.add_argument("cells", nargs="*", choices=[cell.name for cell in CELLS], help="by default, all")
    parser.add_argument("--scale", type=float, default=1, help="a multiple of the sizes (default: 1)")
    arguments = parser.parse_args(argv)
    if arguments.scale <= 0:
        parser.error(f"--scale is {arguments.scale}. Expected a positive number.")
    print(_join_row(_HEADERS), _join_row(["---"] * len(_HEADERS)), sep="\n", flush=True)
    for cell in [cell for cell in CELLS if cell.name in arguments.cells] or CELLS:
        for size in (arguments.scale * cell.size / 10, arguments.scale * cell.size):
            print(format_row(cell, size, measure_cell(cell, size)), flush=True)


def _sum_cpu_seconds(pid: int) -> float:
    """Include the descendants that have exited."""
    root = psutil.Process(pid)
    total = 0.0
    for process in (root, *root.children(recursive=True)):
        try:
            times = process.cpu_times()
        except psutil.NoSuchProcess:
            continue
        total += times.user + times.system + times.children_user + times.children_system
    return total


def _join_row(values: Sequence[str]) -> str:
    return f"| {' | '.join(values)} |"
