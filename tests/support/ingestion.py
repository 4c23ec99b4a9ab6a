"""Run ingestion and read its result, for tests."""

import json
import logging
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import dask.config
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import LocalCluster

from shardmill.format.manifest import read_manifest
from shardmill.format.values import to_rows
from shardmill.format.version import Version
from shardmill.tasks import pipeline
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.progress import Observer
from tests.support.shards import write_jsonl

SHARDMILL_EXECUTABLE = str(Path(sys.executable).with_name("shardmill"))


def run_ingestion(*sources, to, observer=None, options=None, **settings):
    return pipeline.ingest(
        Settings.load(sources=list(sources), dataset=to, **settings), observer=observer, options=options
    )


@contextmanager
def run_thread_cluster(threads=2, **options):
    """A Dask cluster inside this process, which starts quickly and sees a test's patches."""
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp", **options}
    with dask.config.set({"distributed.worker.profile.enabled": False}):
        cluster = LocalCluster(
            n_workers=1,
            threads_per_worker=threads,
            processes=False,
            memory_limit=0,
            silence_logs=logging.CRITICAL,
            scheduler_kwargs={"dashboard": False},
            **loopback,
        )
    with cluster:
        yield cluster.scheduler_address


def run_cli(*arguments, **options):
    command = [SHARDMILL_EXECUTABLE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False, **options)


def run_cli_json(*arguments, **options):
    process = run_cli(*arguments, "--json", **options)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def read_rows(dataset, version=None):
    return [row for block in Version.open(dataset, version).scan() for row in to_rows(block)]


def read_ids(dataset, version=None):
    return [row["id"] for row in read_rows(dataset, version)]


def write_ids(path, ids):
    return write_jsonl(path, [{"id": row_id} for row_id in ids])


class BeforeStageHook(Observer):
    """Calls `action` once, just before the stage `name`."""

    def __init__(self, name, action):
        self.stages = []
        self._name, self._action = name, action

    def run_stage(self, name, function):
        if name == self._name and name not in self.stages:
            self._action()
        self.stages.append(name)
        return function()


def read_stored_bytes(dataset):
    """Return the bytes of all files of a dataset, and its decompressed manifests."""
    files = [path for path in Path(dataset).rglob("*") if path.is_file()]
    tables = [repr(pq.read_table(path).to_pylist()).encode() for path in files if path.suffix == ".parquet"]
    return b"".join([*map(Path.read_bytes, files), *tables])


def read_merged_manifest(dataset, manifest_type):
    version = Version.open(dataset)
    return pa.concat_tables(
        read_manifest(version.store, segment, manifest_type) for segment in version.root.segments
    )
