"""No password or query value is stored or logged, and URLs that differ in their query stay distinct."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import AmbiguousSourceError, DatasetError, UsageError
from shardmill.loaders import StreamingDataset
from shardmill.storage.urls import PRIVATE_URL_PATTERN, normalize_url, redact_text, redact_url
from tests.support.ingestion import read_ids, read_stored_bytes, run_cli, write_ids
from tests.support.servers import run_web_server
from tests.support.shards import encode_jsonl

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://h/a.tar?X-Amz-Signature=s&X-Amz-Credential=c", "https://h/a.tar"),
        ("https://h/a.tar?sv=1&sig=s&se=2&sp=r", "https://h/a.tar"),
        ("https://user:pass@h/a.tar", "https://h/a.tar"),
        ("https://token@h/a.tar", "https://h/a.tar"),
        ("s3://key:with/slash+and@sign@bucket/a@b.tar", "s3://bucket/a@b.tar"),
        ("s3://key:/slash/first@bucket/a.tar", "s3://bucket/a.tar"),
        ("s3://key:12/digits@bucket/a.tar", "s3://bucket/a.tar"),
        ("https://user:/pass@h/a.tar", "https://h/a.tar"),
        ("https://h/a.tar?#0123456789ab", "https://h/a.tar?#0123456789ab"),
        ("s3://bucket/a;b=1#c=2.tar", "s3://bucket/a;b=1#c=2.tar"),
        ("/downloads/a.tar?b=1", "/downloads/a.tar?b=1"),
        ("sftp://me:pass@h:22/a.tar", "sftp://h:22/a.tar"),
        ("sftp://h:22/me@home/a.tar", "sftp://h:22/me@home/a.tar"),
        ("hf://datasets/org/name@main/a.tar", "hf://datasets/org/name@main/a.tar"),
        ("abfs://container@account/a?.tar", "abfs://container@account/a?.tar"),
    ],
)
def test_redaction_removes_only_credentials(url, expected):
    assert redact_url(url) == normalize_url(url) == expected
    assert redact_text(f"403, url='{url}' failed") == f"403, url='{expected}' failed"
    assert bool(re.search(PRIVATE_URL_PATTERN, url)) == (url != expected)


@given(
    st.sampled_from(["https", "abfs"]),
    st.from_regex(r"[a-z_]{1,12}", fullmatch=True),
    st.text("a'/?&=%", max_size=4),
)
def test_redaction_removes_every_query_value(protocol, name, punctuation):
    url = f"{protocol}://h/a.tar?{name}={punctuation}HUSH"
    assert "HUSH" not in redact_url(url) + redact_text(f"at '{url}'.")
    assert redact_url(redact_url(url)) == redact_url(url)
    assert re.search(PRIVATE_URL_PATTERN, url)


@pytest.fixture
def server():
    """Serves one row, whose id and ETag are the last digit of the query, or else `server.row_id`."""

    def build_response(request):
        match = re.search(r"=(\d)$", request.path)
        row_id = int(match[1]) if match else server.row_id
        return 200, {"ETag": f'"{row_id}"'}, encode_jsonl([{"id": row_id}])

    with run_web_server(build_response) as server:
        server.row_id = 0
        yield server


@pytest.mark.parametrize("name", ["page", "policy", "signature", "author", "sig=1&sp"])
def test_each_query_value_is_a_distinct_shard(ingest, server, tmp_path, name):
    for pages, expected_count in [("{1..3}", 3), ("{1..3}", 0), ("{1..4}", 1)]:
        assert ingest(f"{server.url}/e.jsonl?{name}={pages}", to=tmp_path).rows_added == expected_count
    assert read_ids(tmp_path) == [1, 2, 3, 4]


def test_new_query_is_ambiguous_until_the_old_shard_is_excluded(ingest, server, tmp_path):
    ingest(f"{server.url}/e.jsonl?author=1", to=tmp_path)
    with pytest.raises(AmbiguousSourceError, match="another file, or a changed one") as exception_info:
        ingest(f"{server.url}/e.jsonl?author=2", to=tmp_path, prune=True)
    [old_url] = re.findall(r"--exclude: (\S+)\.", str(exception_info.value))
    ingest(f"{server.url}/e.jsonl?author=2", to=tmp_path, prune=True, exclude=[old_url])
    with pytest.raises(DatasetError, match="leaves out"):
        ingest(f"{server.url}/e.jsonl?author=2", to=tmp_path, prune=True, rebuild=True, exclude=[old_url])
    assert read_ids(tmp_path) == [1, 2]


def test_two_logins_for_one_url_are_ambiguous(ingest, server, tmp_path):
    with pytest.raises(AmbiguousSourceError, match="named twice"):
        ingest(f"{server.url}/e.jsonl".replace("//", "//{ann,bob}:HUSH@"), to=tmp_path)


@pytest.mark.parametrize("secret", ["?key=", "?code=", "?t=", "?", "#access_token=", ";jsessionid="])
def test_rotated_token_is_the_same_shard_and_is_not_stored(ingest, server, tmp_path, secret):
    url = f"{server.url}/e.jsonl{secret}HUSH"
    assert re.search(PRIVATE_URL_PATTERN, url)
    reports = [ingest(f"{url}{token_index}", to=tmp_path) for token_index in range(2)]
    assert [report.published for report in reports] == [True, False]
    server.row_id = 7
    with pytest.raises(AmbiguousSourceError, match="--rebuild --prune") as exception_info:
        ingest(f"{url}2", to=tmp_path)
    reports.append(ingest(f"{url}2", to=tmp_path, rebuild=True, prune=True))
    assert read_ids(tmp_path) == [7]
    assert b"HUSH" not in read_stored_bytes(tmp_path) + repr([reports, exception_info.value]).encode()


@pytest.mark.parametrize("secret", ["HU/SH", "/HUSH", "12/HUSH"])
def test_keys_in_an_s3_url_are_rejected_and_redacted(ingest, tmp_path, secret):
    with pytest.raises(UsageError, match="AWS_ACCESS_KEY_ID") as exception_info:
        ingest(f"s3://key:{secret}@bucket/a.jsonl", to=tmp_path)
    process = run_cli("info", f"s3://key:{secret}@bucket/data")
    assert process.returncode == 2
    assert "HU" not in str(exception_info.value) + process.stdout + process.stderr


@pytest.mark.parametrize(
    "url", ["h/a.jsonl?t=HUSH", "//h/a?t=HUSH", "https:/h/a?t=HUSH", "me:HUSH@h/a.jsonl"]
)
def test_url_without_a_protocol_is_rejected_and_redacted(ingest, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in (lambda: ingest(url, to="out"), lambda: ingest("raw", to=url), lambda: StreamingDataset(url)):
        with pytest.raises(UsageError, match="without its protocol") as exception_info:
            call()
        assert "HUSH" not in str(exception_info.value)
    assert re.search(PRIVATE_URL_PATTERN, url)


def test_local_file_with_a_query_in_its_name_is_read(ingest, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_ids(tmp_path / "a?page=1.jsonl", [1])
    assert ingest("a?page=1.jsonl", to="out").rows == 1
