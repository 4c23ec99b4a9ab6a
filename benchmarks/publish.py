"""Write the results into docs/benchmarks.md: `python -m benchmarks.publish`."""

import json
import platform
import re
from pathlib import Path
from statistics import median

import psutil

from benchmarks.actions import Metrics
from benchmarks.cells import CELLS, CORES, Cell
from benchmarks.peers import ROOT

RESULTS = ROOT / "benchmarks" / "results.json"
GOOD_SHUFFLE = 0.8

Rounds = list[dict[str, Metrics]]
Results = dict[str, dict[str, Rounds]]
"""By machine, and then by cell. A cell is under the machine that measured it last."""


def describe_machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    memory = psutil.virtual_memory().total / 2**30
    return f"{names[0]}, {CORES} cores, {memory:.0f} GiB, Python {platform.python_version()}"


def save_rounds(path: Path, cell_name: str, rounds: Rounds) -> None:
    """Replace a cell's results in the file at `path` with `rounds`, which this machine measured."""
    results: Results = json.loads(path.read_text()) if path.exists() else {}
    for cells in results.values():
        cells.pop(cell_name, None)
    results.setdefault(describe_machine(), {})[cell_name] = rounds
    results = {name: cells for name, cells in results.items() if cells}
    path.write_text(json.dumps(results, separators=(",", ":")).replace("],", "],\n") + "\n")


def format_table(machine_name: str, cells: dict[str, Rounds]) -> str:
    rows = [[f"`{cell.name}`", *format_row(cell, cells[cell.name])] for cell in CELLS if cell.name in cells]
    table = [["cell", "job", "shardmill", "memory", "each other tool takes"], ["---"] * 5, *rows]
    return "\n".join([f"On {machine_name}.\n", *(f"| {' | '.join(row)} |" for row in table)])


def format_row(cell: Cell, rounds: Rounds) -> list[str]:
    """Format a cell's results. Ratios are taken within a round, since the machine's speed drifts."""
    reference_name, *peer_names = rounds[0]
    reference_runs = [metrics[reference_name] for metrics in rounds]
    memory = f"{max(run['memory'] for run in reference_runs) / 1e9:.1f} GB"
    if cell.action == "training":
        slowdown = _format_spread([100 * run["slowdown"] for run in reference_runs], "% slower")
        return [cell.title, slowdown, memory, ""]
    comparisons = []
    for name in peer_names:
        ratios = [metrics[name]["seconds"] / metrics[reference_name]["seconds"] for metrics in rounds]
        comparison = f"{name} {_format_spread(ratios, 'x')}"
        shuffle_quality = rounds[0][name].get("shuffle", 1)
        if shuffle_quality < GOOD_SHUFFLE:
            comparison += f", shuffling at {shuffle_quality:.0%}"
        comparisons.append(comparison)
    seconds = _format_spread([run["seconds"] for run in reference_runs], " s")
    return [cell.title, seconds, memory, "; ".join(comparisons)]


def _format_spread(values: list[float], unit: str) -> str:
    return f"**{median(values):.1f}{unit}** ({min(values):.1f} to {max(values):.1f})"


if __name__ == "__main__":
    results, page = json.loads(RESULTS.read_text()), ROOT / "docs" / "benchmarks.md"
    text = "\n\n".join(format_table(name, cells) for name, cells in results.items())
    page.write_text(re.sub(r"(?s)(?<=<!-- results -->\n).*?(?=<!-- /results)", f"{text}\n", page.read_text()))
