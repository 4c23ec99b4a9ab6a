"""obstore must read from S3 exactly as botocore would, and S3 Express buckets must list."""

import re
from importlib.resources import files
from urllib.parse import parse_qs, urlsplit

import fsspec.config
import pytest

from shardmill.discover.matches import match_members
from shardmill.discover.task_mapper import TaskMapper
from shardmill.storage.backends import native_s3
from shardmill.storage.store import Store
from tests.support.servers import run_web_server

CONTENT = b"0123456789"
KEYS = {"key": "explicit-key", "secret": "explicit-secret"}


def serve_range(request):
    start, last = map(int, re.findall(r"\d+", request.headers["Range"]))
    headers = {"Content-Range": f"bytes {start}-{last}/{len(CONTENT)}", "ETag": '"1"'}
    return 206, headers, CONTENT[start : last + 1]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.cachable", False)  # A cached client keeps an older environment.
    monkeypatch.setattr("shardmill.storage.backends.registry._backends", {})
    for name in ("NO_PROXY", "no_proxy", "HTTP_PROXY", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    with run_web_server(serve_range) as server:
        yield server


@pytest.fixture
def other_server():
    with run_web_server(serve_range) as server:
        yield server


def describe_request(request):
    """Return the properties that must not depend on the client."""
    scope = re.search(r"Credential=(.*?)/\d+/(.*?),", request.headers.get("Authorization", ""))
    unstable_names = ("x-amz-date", "x-amz-checksum-mode")
    headers = {name.lower(): value for name, value in request.headers.items()}
    amz_headers = {name: headers[name] for name in headers.keys() - unstable_names if "x-amz-" in name}
    return request.path, headers["host"], scope and scope.groups(), amz_headers


def assert_clients_agree(server, options):
    """Read one range with each client, and return the description of their equal requests."""
    store = Store("s3://bucket/data", options)
    assert store._backend.read("s3://bucket/data/file", 2, 5) == b"234"
    assert store.read_range("file", 2, 3).to_pybytes() == b"234"
    reference, native = server.requests[-2:]
    assert "botocore" in reference.headers["User-Agent"]
    assert "object_store" in native.headers["User-Agent"]
    assert describe_request(native) == describe_request(reference)
    return describe_request(native)


@pytest.mark.parametrize("options", [KEYS, KEYS | {"token": "explicit-token"}, {"anon": True}])
def test_no_environment_variable_overrides_explicit_options(server, other_server, monkeypatch, options):
    """If a release of obstore documents another variable, this fails until the variable is added."""
    url = other_server.url
    environment = {
        "ENDPOINT ENDPOINT_URL ENDPOINT_URL_S3 ENDPOINT_URL_STS STS_ENDPOINT METADATA_ENDPOINT": url,
        "CONTAINER_CREDENTIALS_FULL_URI PROXY_URL": url,
        "ACCESS_KEY_ID SECRET_ACCESS_KEY SESSION_TOKEN TOKEN BUCKET BUCKET_NAME USER_AGENT": "other",
        "ROLE_ARN ROLE_SESSION_NAME WEB_IDENTITY_TOKEN_FILE CONTAINER_AUTHORIZATION_TOKEN_FILE": "other",
        "SSE_KMS_KEY_ID": "other",
        "REGION DEFAULT_REGION": "eu-west-3",
        "DISABLE_BULK_DELETE DISABLE_TAGGING IMDSV1_FALLBACK REQUEST_PAYER REQUESTER_PAYS S3_EXPRESS": "true",
        "HTTP2_ONLY SSE_BUCKET_KEY_ENABLED UNSIGNED_PAYLOAD VIRTUAL_HOSTED_STYLE_REQUEST": "true",
        "SKIP_SIGNATURE": str("anon" not in options).lower(),
        "ALLOW_HTTP": "false",
        "CHECKSUM_ALGORITHM": "sha256",
        "CONDITIONAL_PUT": "etag",
        "COPY_IF_NOT_EXISTS": "multipart",
        "SERVER_SIDE_ENCRYPTION": "sse-c",
        "SSE_CUSTOMER_KEY_BASE64": "A" * 43 + "=",
    }
    variables = {f"AWS_{name}": value for names, value in environment.items() for name in names.split()}
    documented_names = re.findall(r"`(AWS_\w+)", files("obstore").joinpath("_store/_aws.pyi").read_text())
    # This one is relative to a fixed address that is not on loopback.
    assert set(documented_names) - variables.keys() == {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"}
    for name, value in (variables | {"ALL_PROXY": url}).items():
        monkeypatch.setenv(name, value)
    options = options | {"endpoint_url": server.url, "client_kwargs": {"region_name": "us-west-2"}}
    path, _, scope, headers = assert_clients_agree(server, options)
    assert (path, other_server.requests) == ("/bucket/data/file", [])
    assert scope == (None if "anon" in options else ("explicit-key", "us-west-2/s3/aws4_request"))
    assert headers.get("x-amz-security-token") == options.get("token")


def test_both_clients_follow_a_profile_and_the_proxy(server, monkeypatch, tmp_path):
    """All requests go to `server` as the proxy, so the virtual host needs no DNS entry."""
    (tmp_path / "config").write_text(
        "[profile team]\nregion = eu-north-1\nendpoint_url = http://localhost:9\n"
        "aws_access_key_id = profile-key\naws_secret_access_key = dummy\ns3 =\n  addressing_style = virtual\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("HTTP_PROXY", server.url)
    for name in ("AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    path, _, scope, _ = assert_clients_agree(server, {"profile": "team"})
    assert path == "http://bucket.localhost:9/data/file"
    assert scope == ("profile-key", "eu-north-1/s3/aws4_request")


def test_option_that_obstore_lacks_is_honoured_from_the_fsspec_configuration(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"requester_pays": True})
    Store("s3://bucket", {"endpoint_url": server.url}).read_range("file", 2, 3)
    assert [request.headers["x-amz-request-payer"] for request in server.requests] == ["requester"]


def test_obstore_signs_for_the_region_to_which_botocore_was_redirected(monkeypatch):
    def serve_request(request):
        if "/ap-south-1/" not in request.headers["Authorization"]:
            return 301, {"x-amz-bucket-region": "ap-south-1"}, b""
        return (200, {}, b"") if request.command == "HEAD" else serve_range(request)

    monkeypatch.setattr(native_s3, "_is_amazon", lambda endpoint: True)
    with run_web_server(serve_request) as server:
        assert Store("s3://moved", {"endpoint_url": server.url}).read_range("file", 2, 1).to_pybytes() == b"2"
    [download] = [request for request in server.requests if request.command == "GET"]
    assert "object_store" in download.headers["User-Agent"]


def test_glob_is_listed_in_a_directory_bucket():
    """The server follows the ListObjectsV2 reference: keys are unsorted, and a prefix ends in `/`."""

    def serve_request(request):
        query = parse_qs(urlsplit(request.path).query, keep_blank_values=True)
        if request.command == "HEAD":
            return 404, {}, b""
        if "session" in query:
            names = ("AccessKeyId", "SecretAccessKey", "SessionToken")
            fields = "".join(f"<{name}>dummy</{name}>" for name in names)
            body = f"<Credentials>{fields}<Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>"
        elif query["prefix"][0].endswith("/"):
            keys = [f"raw/{name}.jsonl" for name in ("part-1", "other", "part-0")]
            body = "".join(f"<Contents><Key>{key}</Key><Size>1</Size></Contents>" for key in keys)
            body += "<IsTruncated>false</IsTruncated>"
        else:
            return 400, {}, b"<Error><Code>InvalidRequest</Code></Error>"
        return 200, {}, f"<Result>{body}</Result>".encode()

    source = "s3://data--use1-az4--x-s3/raw/part-*.jsonl"
    with run_web_server(serve_request) as server:
        [match] = match_members([(source, source)], (), {"endpoint_url": server.url}, TaskMapper())
    assert sorted(parts for parts, _ in match.files) == [("part-0.jsonl",), ("part-1.jsonl",)]
