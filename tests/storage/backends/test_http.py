"""HTTP sources are fetched as curl would fetch them."""

import os
import time
from email.utils import formatdate

import pytest

from shardmill.errors import StorageError
from shardmill.loaders import StreamingDataset
from tests.support.datasets import publish_tables
from tests.support.ingestion import read_ids, run_cli
from tests.support.servers import find_free_port, run_web_server
from tests.support.shards import encode_jsonl

pytestmark = pytest.mark.integration

OK_RESPONSE = (200, {"ETag": '"1"'}, encode_jsonl([{"id": 1}]))


def test_redirect_keeps_escapes_and_drops_credentials(ingest, tmp_path):
    target = "/blob?name=UTF-8%27%27a.jsonl&sig=a%2Fb"
    with (
        run_web_server(lambda request: OK_RESPONSE if request.path == target else (403, {}, b"")) as cdn,
        run_web_server(lambda request: (302, {"Location": cdn.url + target}, b"")) as server,
    ):
        ingest(f"{server.url}/a.jsonl", to=tmp_path, options={"headers": {"Authorization": "Bearer t"}})
    assert read_ids(tmp_path) == [1]
    assert {request.headers["Authorization"] for request in server.requests} == {"Bearer t"}
    assert {request.headers["Authorization"] for request in cdn.requests} == {None}


def test_redirect_loop_is_not_retried(ingest, tmp_path):
    with (
        run_web_server(lambda request: (302, {"Location": "/login?t=HUSH"}, b"")) as server,
        pytest.raises(
            StorageError, match=r"a\.jsonl: the server redirects in a loop, through .*/login"
        ) as exception_info,
    ):
        ingest(f"{server.url}/a.jsonl", to=tmp_path)
    assert len(server.requests) == 10
    assert "HUSH" not in str(exception_info.value)


def test_one_set_of_options_serves_http_and_s3(ingest, bucket, s3_endpoint):
    options = {"headers": {"X-Key": "k"}, "client_kwargs": {"endpoint_url": s3_endpoint}}
    with run_web_server(
        lambda request: OK_RESPONSE if request.headers["X-Key"] == "k" else (401, {}, b"")
    ) as server:
        ingest(f"{server.url}/a.jsonl", to=bucket, options=options)
    assert read_ids(bucket) == [1]


def test_proxy_from_the_environment_is_used(tmp_path):
    url = f"http://127.0.0.1:{find_free_port()}/a.jsonl"
    with run_web_server(lambda request: OK_RESPONSE) as proxy:
        process = run_cli(
            "head", url, env=os.environ | {"HTTP_PROXY": proxy.url, "NO_PROXY": "", "no_proxy": ""}
        )
    assert process.returncode == 0, process.stderr
    assert {request.path for request in proxy.requests} == {url}


@pytest.mark.parametrize(
    "format_retry_after", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)]
)
def test_retry_after_header_is_honoured(ingest, tmp_path, format_retry_after):
    request_times = []

    def build_response(request):
        request_times.append(time.monotonic())
        return OK_RESPONSE if len(request_times) > 1 else (429, {"Retry-After": format_retry_after()}, b"")

    with run_web_server(build_response) as server:
        ingest(f"{server.url}/a.jsonl", to=tmp_path)
    assert request_times[1] - request_times[0] >= 0.99


def test_dataset_is_read_from_a_server_that_needs_a_query_and_ignores_ranges(tmp_path):
    def build_response(request):
        name, _, query = request.path[1:].partition("?")
        path = tmp_path / name
        return (200, {}, path.read_bytes()) if path.is_file() and query == "t=1" else (404, {}, b"")

    publish_tables(tmp_path / "data", {"id": range(500)}, block_bytes=1024)
    with run_web_server(build_response) as server:
        assert [row["id"] for row in StreamingDataset(f"{server.url}/data?t=1")] == list(range(500))
