"""A mapped chunk that is truncated at any moment of a read raises an error, where it would raise SIGBUS."""

import os
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from shardmill.errors import CorruptionError
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from shardmill.loaders.shuffle_buffer import columns
from tests.support.datasets import publish_tables
from tests.support.loading import write_incompressible_dataset

pytestmark = pytest.mark.integration


@pytest.fixture
def chunk(tmp_path):
    table = {"long": [b"\x01" * 100_000] * 64, "lists": pa.array(np.ones((64, 5000), int).tolist())}
    publish_tables(tmp_path, table, compression="none")
    [path] = tmp_path.glob("chunks/*")
    return path


def test_truncation_while_a_decoder_reads_views(tmp_path, chunk):
    dataset = StreamingDataset(tmp_path, decode={"long": lambda data: os.truncate(chunk, 0) or data.count(1)})
    with pytest.raises(CorruptionError, match=f"{chunk.name} was cut short"):
        list(StreamingDataLoader(dataset, 32))


@pytest.mark.usefixtures("use_threads")
def test_truncation_in_the_instant_of_a_copy(tmp_path, chunk, monkeypatch):
    gather_bytes = columns.gather_bytes
    monkeypatch.setattr(
        columns, "gather_bytes", lambda *ranges: os.truncate(chunk, 0) or gather_bytes(*ranges)
    )
    with pytest.raises(CorruptionError, match=f"{chunk.name} was cut short"):
        list(StreamingDataLoader(StreamingDataset(tmp_path, columns=["lists"]), 32))


@pytest.mark.usefixtures("use_subprocesses")
def test_truncation_under_the_reader_process(tmp_path):
    url = write_incompressible_dataset(tmp_path, 200, 20_000, 10**6)
    batches = iter(StreamingDataLoader(StreamingDataset(url, shuffle=True), 8))
    next(batches)
    for path in tmp_path.glob("chunks/*"):
        os.truncate(path, 1000)
    with pytest.raises(CorruptionError):
        list(batches)


OTHER_MAPPING_SCRIPT = """
import mmap, sys, tempfile
import shardmill

reader = shardmill.to_arrow(sys.argv[1]).read_all()
with tempfile.TemporaryFile() as file:
    file.truncate(8192)
    mapping = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    mapping[5000]
"""


@pytest.mark.usefixtures("chunk")
def test_a_bus_error_elsewhere_still_ends_the_process(tmp_path):
    result = subprocess.run([sys.executable, "-c", OTHER_MAPPING_SCRIPT, tmp_path], cwd=tmp_path, timeout=60)
    assert result.returncode == -signal.SIGBUS
