"""The memory limit of a rank, and its peak memory on data whose mean row size is misleading."""

import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from shardmill.errors import UsageError
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from shardmill.loaders.execution import validation
from shardmill.processes import cgroups
from tests.support.datasets import publish_tables
from tests.support.loading import write_incompressible_dataset, write_numbered_dataset
from tests.support.media import encode_image, make_pixels
from tests.support.shards import write_parquet

pytestmark = pytest.mark.integration

SHUFFLE_BUFFER_BYTES = 50_000_000
PEAK_MEMORY_SCRIPT = f"""
import sys
from pathlib import Path
from shardmill.loaders import StreamingDataLoader, StreamingDataset

def read_status_kilobytes(name):
    return int(Path("/proc/self/status").read_text().split(name)[1].split()[0])

before = read_status_kilobytes("VmRSS:")
for shuffle in (False, True):
    dataset = StreamingDataset(sys.argv[1], shuffle=shuffle, shuffle_buffer={SHUFFLE_BUFFER_BYTES})
    assert sum(len(batch["id"]) for batch in StreamingDataLoader(dataset, 64)) == len(dataset)
print(1024 * (read_status_kilobytes("VmHWM:") - before))
"""

BASE_MEMORY_BYTES = 300e6
MAX_PEAK_BYTES = 1.3 * SHUFFLE_BUFFER_BYTES + BASE_MEMORY_BYTES
"""The bound that the manual documents for one rank."""


def write_long_then_short_rows(directory):
    long_rows = {"id": np.arange(6000), "text": pa.repeat("x" * 100_000, 6000)}
    return publish_tables(directory, long_rows, {"id": np.arange(500_000), "text": pa.repeat("x", 500_000)})


def write_late_vector_column(directory):
    vectors = pa.FixedSizeListArray.from_arrays(np.ones(76_800, np.float32), 768)
    return publish_tables(directory, {"id": np.arange(400_000)}, {"id": np.arange(100), "vector": vectors})


def write_parquet_of_repeated_texts(directory):
    texts = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["long " * 10_000])
    return write_parquet(
        directory / "a.parquet", {"id": np.arange(20_000), "text": texts}, store_schema=False
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "write_dataset", [write_long_then_short_rows, write_late_vector_column, write_parquet_of_repeated_texts]
)
def test_peak_memory_of_a_rank_is_within_the_documented_bound(tmp_path, write_dataset):
    process = subprocess.run(
        [sys.executable, "-c", PEAK_MEMORY_SCRIPT, write_dataset(tmp_path)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert int(process.stdout) < MAX_PEAK_BYTES


@pytest.mark.parametrize(
    ("process_cgroups", "files"),
    [
        ("0::/job/step", {"job/memory.max": "7000", "job/step/memory.max": "max"}),
        ("4:memory:/job/step\n3:cpu:/", {"memory/job/step/memory.limit_in_bytes": "7000"}),
    ],
    ids=["v2", "v1"],
)
def test_memory_limit_is_the_lowest_cgroup_limit(tmp_path, monkeypatch, process_cgroups, files):
    for name, text in (files | {"cgroup": process_cgroups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP_FILE", tmp_path / "cgroup")
    assert validation.get_memory_limit() == 7000


def test_slurm_memory_is_divided_among_ranks(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "3072")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "4(x2)")
    assert validation.get_buffer_allowance() == 3 * 2**30 / 4 - BASE_MEMORY_BYTES


def test_memory_limit_never_changes_the_order(tmp_path, monkeypatch):
    """The 60 MB of data need 78 MB with their read-ahead, and a rank needs 300 MB besides."""
    url = write_incompressible_dataset(tmp_path, 60)

    def read_first_ids():
        return next(iter(StreamingDataLoader(StreamingDataset(url, shuffle=True), 8)))["id"].tolist()

    expected = read_first_ids()
    monkeypatch.setattr(validation, "get_memory_limit", lambda: 385e6)
    assert read_first_ids() == expected
    monkeypatch.setattr(validation, "get_memory_limit", lambda: 370e6)
    with pytest.raises(UsageError, match="Lower shuffle_buffer"):
        read_first_ids()


def test_shuffle_buffers_over_the_memory_limit_raise_before_the_first_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "get_memory_limit", lambda: 80_000)
    url, options = write_numbered_dataset(tmp_path, 211), {"shuffle": True, "shuffle_buffer": "5kB"}
    assert next(iter(StreamingDataLoader(StreamingDataset(url, **options), 8)))
    with pytest.raises(UsageError, match=r"2 shuffle buffers of 4\.4 kB"):
        next(iter(StreamingDataLoader(StreamingDataset(url, lanes=2, **options), 8)))


ALL_PROCESSES_SCRIPT = """
import sys
import psutil
from shardmill.loaders import DecodeImage, StreamingDataLoader, StreamingDataset
from shardmill.loaders.execution import executor_choice

def measure_memory():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_full_info().pss for process in processes)

executor_choice._are_subprocesses_faster = lambda *_: True
decode = {"jpg": DecodeImage(224)} if sys.argv[3] == "decode" else {}
dataset = StreamingDataset(sys.argv[1], shuffle=True, shuffle_buffer=int(sys.argv[2]), decode=decode)
before = measure_memory()
batches = iter(StreamingDataLoader(dataset, 64))
print(max(measure_memory() for _ in zip(range(len(dataset) // 64 - 12), batches)) - before)
"""


@pytest.mark.parametrize("job", ["bytes", "decode"])
def test_a_rank_with_all_its_subprocesses_is_within_the_documented_bound(tmp_path, job):
    """The padding after each JPEG's header makes the data six times the shuffle buffer."""
    photo = encode_image(make_pixels(64, 48), "JPEG", comment=bytes(60_000))
    url = publish_tables(tmp_path, {"jpg": [photo] * 5000}, compression="none")
    command = [sys.executable, "-c", ALL_PROCESSES_SCRIPT, url, str(50_000_000), job]
    peak_nbytes = int(subprocess.run(command, capture_output=True, check=True).stdout)
    decoder_count = os.process_cpu_count() if job == "decode" else 0
    decoding_nbytes = decoder_count * 50e6 + bool(decoder_count) * 8 * 64 * 3 * 224 * 224
    assert peak_nbytes < 1.3 * 50e6 + 300e6 + decoding_nbytes
