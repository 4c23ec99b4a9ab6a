"""The measured process: `python -m benchmarks.scale.process MODULE:FUNCTION URL DIRECTORY`.

A workload is a function of the data's URL and its local directory. Its result is kept until the standard
input closes, so that its subprocesses can still be measured. A result that is a dict adds to the metrics.
"""

import json
import pkgutil
import sys
import time
from pathlib import Path

import psutil


def main() -> None:
    name, url, directory = sys.argv[1:]
    run_workload = pkgutil.resolve_name(f"benchmarks.scale.{name}")
    metrics = {"import_cpu_seconds": time.process_time(), "import_memory": psutil.Process().memory_info().rss}
    start_time = time.perf_counter()
    result = run_workload(url, Path(directory))
    metrics["seconds"] = time.perf_counter() - start_time
    if isinstance(result, dict):
        metrics |= result
    print(json.dumps(metrics), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
