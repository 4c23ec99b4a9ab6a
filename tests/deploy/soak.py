"""A schedule recovers while its services are killed at random. This runs only through `make soak`.

SHARDMILL_SOAK_MINUTES sets how long services are killed, and SHARDMILL_SOAK_SEED the order.
"""

import os
import random
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
import s3fs
import yaml

from shardmill.errors import NotFoundError
from shardmill.format.version import Version
from tests.deploy.topology import Topology
from tests.support.ingestion import read_ids, run_cli
from tests.support.servers import MINIO_SETTINGS, find_free_port, is_responding, wait_until
from tests.support.shards import encode_jsonl

DURATION_SECONDS = 60 * float(os.environ.get("SHARDMILL_SOAK_MINUTES", "20"))
ROWS_PER_SHARD = 100
DATASET_URL = "s3://soak/data"
ACTIVE_STATE_TYPES = {"PENDING", "RUNNING", "CANCELLING"}
SLOW_TRANSFORM = "import time\n\ndef delay_batch(batch):\n    time.sleep(3)\n    return batch\n"


def encode_shard(shard_index):
    first_id = ROWS_PER_SHARD * shard_index
    return encode_jsonl([{"id": row_id} for row_id in range(first_id, first_id + ROWS_PER_SHARD)])


def write_pipeline(topology):
    pipeline = {
        "sources": "s3://soak/raw",
        "dataset": DATASET_URL,
        "scheduler": topology.to_loopback("tcp://scheduler:8786"),
        "transform": {"function": "slow:delay_batch", "per": "batch"},
        "cron": "* * * * *",
        "settle": "10s",
        "retry_delay": "5s",
        "timeout": "5m",
        "compact": {"cron": "*/4 * * * *"},
        "gc": {"cron": "*/5 * * * *", "retention": "2m"},
    }
    (topology.working_directory / "slow.py").write_text(SLOW_TRANSFORM)
    (topology.working_directory / "pipelines.yaml").write_text(
        yaml.safe_dump({"pipelines": {"soak": pipeline}})
    )


def count_run_states(topology):
    runs = topology.server.call_api("POST", "flow_runs/filter", flow_runs={"start_time": {"is_null_": False}})
    return Counter((run["state_type"], run["state_name"]) for run in runs)


def supervise_services(topology, seconds):
    for _ in range(seconds):
        topology.restart_exited()
        time.sleep(1)


def upload_shard(topology, s3, shard_index):
    """Upload a truncated shard and then the complete one, which `settle` must wait for."""
    content = encode_shard(shard_index)
    path = f"soak/raw/{shard_index:04}.jsonl"
    s3.pipe(path, content[: len(content) // 2])
    supervise_services(topology, 1)
    s3.pipe(path, content)


def kill_during_run(topology, key, generator):
    for _ in range(45):  # Killing an idle service tests little.
        if ("RUNNING", "Running") in count_run_states(topology):
            break
        supervise_services(topology, 1)
    supervise_services(topology, generator.randint(0, 8))
    topology.restart_exited()
    assert topology.kill_service(key), f"{key} did not die of SIGKILL"
    time.sleep(generator.uniform(0, 15))
    topology.restart_exited()


def has_recovered(topology, row_count):
    supervise_services(topology, 2)
    with suppress(NotFoundError):
        is_idle = ACTIVE_STATE_TYPES.isdisjoint(state_type for state_type, _ in count_run_states(topology))
        return is_idle and Version.open(DATASET_URL).root.row_count >= row_count
    return False


@pytest.mark.timeout(DURATION_SECONDS + 1200)
def test_every_row_is_ingested_once_and_no_run_stays_active(tmp_path, monkeypatch):
    generator = random.Random(os.environ.get("SHARDMILL_SOAK_SEED", "0"))
    endpoint = f"http://127.0.0.1:{find_free_port()}"
    is_minio_ready = partial(is_responding, f"{endpoint}/minio/health/cluster")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    with Topology(tmp_path) as topology:
        command = ["minio", "server", str(tmp_path / "s3"), "--address", endpoint.removeprefix("http://")]
        topology.commands["minio", 0] = command, os.environ | MINIO_SETTINGS
        topology.start_service(("minio", 0))
        wait_until(is_minio_ready, "MinIO")
        s3 = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
        s3.mkdir("soak")
        write_pipeline(topology)
        s3.pipe("soak/raw/0000.jsonl", encode_shard(0))
        topology.start_all()

        shard_count = 1
        kill_counts = Counter()
        service_keys = [key for key in topology.commands if key[0] != "prefect"]
        pending_keys = []
        deadline = time.monotonic() + DURATION_SECONDS
        while not kill_counts or time.monotonic() < deadline:
            pending_keys = pending_keys or generator.sample(service_keys, len(service_keys))
            for _ in range(3):
                wait_until(is_minio_ready, "MinIO")
                upload_shard(topology, s3, shard_count)
                shard_count += 1
                supervise_services(topology, generator.randint(2, 10))
            key = pending_keys.pop(0)
            kill_during_run(topology, key, generator)
            kill_counts[key[0]] += 1

        row_count = shard_count * ROWS_PER_SHARD
        wait_until(
            partial(has_recovered, topology, row_count), "the last rows, and the end of every run", 600
        )
        run_counts = {name: count for (_, name), count in count_run_states(topology).items()}
        print(f"{shard_count} shards, kills: {dict(kill_counts)}, runs: {run_counts}")
        assert sorted(read_ids(DATASET_URL)) == list(range(row_count))
        assert run_cli("verify", DATASET_URL).returncode == 0
