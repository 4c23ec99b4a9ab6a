"""Reading from an object store: retries, connections and forked workers."""

import time
from itertools import count, islice

import psutil
import pytest
from torch.utils.data import DataLoader

from shardmill.errors import StorageError
from shardmill.loaders import Mixture, StreamingDataLoader, StreamingDataset
from shardmill.storage import retry
from shardmill.storage.backends import base
from shardmill.storage.backends.base import MAX_CONNECTIONS
from tests.loaders.sources.remote_dataset import ALL_IDS, make_loader, measure_epoch_download
from tests.support.loading import collect_ids, flatten, write_numbered_dataset

pytestmark = pytest.mark.integration


def test_datasets_on_one_server_share_connections(bucket):
    urls = [
        write_numbered_dataset(f"{bucket}/{dataset_index}", 100, source_count=1)
        for dataset_index in range(24)
    ]
    descriptor_counts = []
    for _ in range(4):
        mixture = Mixture(list(map(StreamingDataset, urls)), shuffle=True, cache_size=0)
        assert len(flatten(collect_ids(StreamingDataLoader(mixture, 64)))) == 2400
        descriptor_counts.append(psutil.Process().num_fds())
    assert max(descriptor_counts) - min(descriptor_counts) < MAX_CONNECTIONS


def test_reading_needs_no_write_access_and_retries_transient_errors(remote_url, proxy, monkeypatch):
    monkeypatch.setattr(base, "READ_TIMEOUT", 1)
    request_indices = count()
    faults = {2: 503, 7: "drop", 12: "hang", 20: 503, 21: 500, 30: "drop"}
    proxy.select_fault = lambda method, path: faults.get(next(request_indices))
    assert measure_epoch_download(make_loader(remote_url, None, 0, storage_options=proxy.options))
    assert {method for method, _ in proxy.requests} == {"GET"}
    assert not any("list-type" in path for _, path in proxy.requests)


def test_permanent_outage_raises_and_close_does_not_wait_for_retries(remote_url, proxy, monkeypatch):
    batches = iter(make_loader(remote_url, None, 0, storage_options=proxy.options))
    next(batches)
    proxy.select_fault = lambda method, path: 503
    start_time = time.monotonic()
    batches.close()
    max_close_seconds = retry.RETRY_TIMEOUT / 4  # Well below the retry timeout.
    assert time.monotonic() - start_time < max_close_seconds

    proxy.select_fault = lambda method, path: 503 if "/chunks/" in path else None
    monkeypatch.setattr(retry, "RETRY_TIMEOUT", 0.5)
    with pytest.raises(StorageError, match=f"Cannot read {remote_url}/chunks/"):
        list(islice(make_loader(remote_url, None, 0, storage_options=proxy.options), 5))


def test_workers_forked_after_the_parent_has_read_blocks_can_read(remote_url):
    dataset = StreamingDataset(remote_url, cache_size=0, columns=["id", "payload"])
    assert dataset[0]["id"] == 0
    batches = DataLoader(dataset, 64, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert sorted(flatten(collect_ids(batches))) == ALL_IDS
