"""Run the benchmark, or some of its cells: `python -m benchmarks --help`."""

import argparse
import sys
from pathlib import Path
from time import perf_counter

from benchmarks.cells import CELLS
from benchmarks.publish import RESULTS, format_row, save_rounds
from benchmarks.runner import HOME, Runner
from benchmarks.scale import command as scale_command

DEFAULT_RUN_COUNT = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Measure shardmill and its peers.",
        epilog="`python -m benchmarks scale` measures how costs grow with the data.",
    )
    parser.add_argument("cells", nargs="*", choices=[cell.name for cell in CELLS], help="by default, all")
    parser.add_argument("--runs", type=int, default=DEFAULT_RUN_COUNT, help="for each entrant (default: 3)")
    parser.add_argument("--scale", type=float, default=1, help="a multiple of the data (default: 1)")
    parser.add_argument("--results", type=Path, help="the file to merge into")
    return parser.parse_args()


def main() -> None:
    if sys.argv[1:2] == ["scale"]:
        scale_command.main(sys.argv[2:])
        return
    arguments = parse_arguments()
    is_publishable = arguments.scale == 1 and arguments.runs == DEFAULT_RUN_COUNT
    results_path = arguments.results or (RESULTS if is_publishable else HOME / "trial.json")
    cells = [cell for cell in CELLS if cell.name in arguments.cells] or CELLS
    start_time = perf_counter()
    with Runner() as runner:
        for cell in cells:
            scale = cell.scale * arguments.scale
            runs = {entrant.name: runner.prepare(cell, entrant, scale) for entrant in cell.entrants}
            rounds = [{name: run() for name, run in runs.items()} for _ in range(arguments.runs)]
            if rounds:
                save_rounds(results_path, cell.name, rounds)
                elapsed = f"[{perf_counter() - start_time:4.0f} s]"
                print(elapsed, *format_row(cell, rounds), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
