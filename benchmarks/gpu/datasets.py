"""Generate and ingest the benchmark's datasets, unless they exist."""

import json
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.generate import generate_shards

HOME = Path(os.environ.get("BENCH_HOME", ".bench")).absolute() / "gpu"
BUCKET = HOME / "bucket"

_SCALES = {"photos": 4, "text": 1, "documents": 1}
"""Each is at least three times the shuffle buffer."""
_DATASETS = {
    "photos": ("photos", {}),
    "resized": ("photos", {"resize": {"jpg": 256}}),
    "text": ("text", {}),
    "documents": ("documents", {}),
    "documents-zstd": ("documents", {"compression": "zstd"}),  # As ingestion stores them in a bucket.
}


def get_raw_directory(workload: str) -> Path:
    return HOME / "raw" / workload


def _generate_shards(workload: str, scale: float) -> None:
    """The directory gets its name only once it is complete."""
    partial_directory = get_raw_directory(workload).with_suffix(".partial")
    generate_shards(workload, scale, partial_directory)
    partial_directory.rename(get_raw_directory(workload))


def prepare_datasets(scale: float) -> None:
    with ProcessPoolExecutor() as pool:
        workloads = [workload for workload in _SCALES if not get_raw_directory(workload).exists()]
        scales = [_SCALES[workload] * scale for workload in workloads]
        list(pool.map(_generate_shards, workloads, scales))
    for name, (workload, config) in _DATASETS.items():
        if not (BUCKET / name / "versions").exists():
            config_path = HOME / "config.yaml"
            config_path.write_text(json.dumps(config))
            command = [sys.executable, "-c", "from shardmill.cli.main import main; main()", "ingest"]
            arguments = [get_raw_directory(workload), "--to", BUCKET / name, "--config", config_path]
            subprocess.run([*command, *arguments], check=True, stdout=subprocess.DEVNULL)
