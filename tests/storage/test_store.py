"""`Store`, on a local directory and on S3."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardmill.errors import DatasetError, NotFoundError, StorageError
from shardmill.storage import retry
from shardmill.storage.store import Store
from tests.support.fault_proxy import run_fault_proxy
from tests.support.servers import find_free_port


def test_files_are_written_read_listed_and_deleted(dataset_url):
    store = Store(dataset_url)
    store.write("a/one", [b"abc", b"def"])
    store.write("b/two", [b"x"])
    assert store.read("a/one") == b"abcdef"
    assert [store.read_range("a/one", 2, size).to_pybytes() for size in (3, 99)] == [b"cde", b"cdef"]
    assert [(name, file.size) for name, file in store.list().items()] == [("a/one", 6), ("b/two", 1)]
    assert [entry.change_token for entry in store.list("b").values()] == [store.stat("b/two").change_token]
    store.delete(["a/one", "a/never"])
    assert pickle.loads(pickle.dumps(store)).list("a") == {}
    with pytest.raises(NotFoundError, match=f"{dataset_url}/a/one"):
        store.read_range("a/one", 0, 1)


def test_create_succeeds_for_one_concurrent_writer(dataset_url):
    store = Store(dataset_url)
    with ThreadPoolExecutor(8) as pool:
        was_created = list(pool.map(lambda writer: store.create("root", b"%d" % writer), range(8)))
    assert was_created.count(True) == 1
    assert store.read("root") == b"%d" % was_created.index(True)
    assert list(store.list()) == ["root"]


@pytest.mark.parametrize("name", ["../secret", "/etc/hosts", "chunks/../../secret"])
def test_name_outside_the_root_is_rejected(dataset_url, name):
    with pytest.raises(DatasetError, match="lies outside"):
        Store(dataset_url).read_range(name, 0, 1)


def test_native_client_reads_blocks_with_the_storage_options(bucket, s3_endpoint, monkeypatch):
    Store(bucket).write("file", [b"0123456789"])
    with run_fault_proxy(s3_endpoint) as proxy:
        store = Store(bucket, proxy.options)
        assert [store.read_range("file", offset, 2).to_pybytes() for offset in (1, 5)] == [b"12", b"56"]
        assert [method for method, _ in proxy.requests] == ["GET", "GET"]

        proxy.requests.clear()  # obstore lacks this option, so s3fs reads.
        assert len(Store(bucket, proxy.options | {"requester_pays": True}).read_range("file", 0, 2)) == 2
        assert [method for method, _ in proxy.requests] == ["GET"]


def test_access_denied_is_not_retried_and_names_the_credentials(bucket, s3_endpoint):
    with run_fault_proxy(s3_endpoint) as proxy:
        proxy.select_fault = lambda method, path: 403
        with pytest.raises(StorageError, match="AWS_ACCESS_KEY_ID"):
            Store(bucket, proxy.options).read("file")
        assert len(proxy.requests) == 1


def test_unresponsive_store_uses_the_first_response_timeout(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_RESPONSE_TIMEOUT", 0.2)
    with pytest.raises(StorageError, match="Cannot read s3://bucket/file"):
        Store("s3://bucket", {"endpoint_url": f"http://127.0.0.1:{find_free_port()}"}).read("file")
