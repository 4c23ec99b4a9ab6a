"""Credentials reach the storage, and never Prefect's database or logs."""

import json
import os

import pytest
from prefect import flow
from prefect.blocks.system import Secret
from prefect_aws import AwsCredentials, MinIOCredentials
from prefect_azure import AzureBlobStorageCredentials

import shardmill
from shardmill.errors import ShardmillError, UsageError
from shardmill.flows import gc, ingest
from shardmill.flows.credentials import load_storage_options
from tests.storage.cloud_emulators import run_azurite
from tests.support.ingestion import read_ids, run_thread_cluster
from tests.support.servers import S3_KEYS, find_free_port
from tests.support.shards import encode_jsonl


@pytest.fixture
def signed_url(s3, bucket):
    """A shard's signed URL, and the signature in it."""
    s3.pipe(f"{bucket}/a.jsonl", encode_jsonl([{"id": 7}]))
    url = s3.url(f"{bucket}/a.jsonl")
    return url, url.partition("Signature=")[2].partition("&")[0]


def test_signed_url_is_used_and_not_stored(api, parameters, signed_url):
    url, signature = signed_url

    @flow
    def run_parent_flow():
        return ingest.with_options(retries=0)(**parameters | {"sources": [url]})

    assert run_parent_flow().rows == 1
    for invalid_parameters in ({"workers": "many"}, {"sources": [url.replace("a.jsonl", "b.jsonl")]}):
        with pytest.raises(ShardmillError) as error_info:
            ingest(**parameters | {"sources": [url]} | invalid_parameters)
        assert signature not in str(error_info.value)
    api.read_log(api.find_last_run(parameters["dataset"]))
    assert signature.encode() not in api.read_stored_bytes()
    assert url.partition("?")[0].encode() in api.read_stored_bytes()


def test_cli_runs_as_flow_without_storing_signature(api, parameters, signed_url):
    url, signature = signed_url
    process = api.run_command(
        "shardmill",
        "ingest",
        url,
        "--to",
        parameters["dataset"],
        "--scheduler",
        parameters["scheduler"],
        "--json",
    )
    assert json.loads(process.stdout)["rows_added"] == 1
    assert [line for line in process.stderr.splitlines() if "View at" not in line] == []
    assert "Published version 1" in api.read_log(api.find_last_run(parameters["dataset"]))
    assert signature.encode() not in api.read_stored_bytes()


def test_urls_and_credentials_load_from_secret_blocks(
    api, parameters, signed_url, bucket, s3_endpoint, monkeypatch
):
    keys = {"key": S3_KEYS["AWS_ACCESS_KEY_ID"], "secret": S3_KEYS["AWS_SECRET_ACCESS_KEY"]}
    Secret(value=[signed_url[0]]).save("urls")
    Secret(value=keys | {"endpoint_url": s3_endpoint}).save("keys")
    parameters |= {"sources": ["secret://urls"], "dataset": f"{bucket}/data"}
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")
        ingest(**parameters, credentials_block="keys")
    assert read_ids(parameters["dataset"]) == [7]
    assert "endpoint_url" not in api.read_log(api.find_last_run(parameters["dataset"]))
    assert keys["secret"].encode() not in api.read_stored_bytes()
    with pytest.raises(UsageError, match='no Secret block "kyes"'):
        ingest(**parameters, credentials_block="kyes")


def test_cluster_options_are_used_and_not_stored(api, parameters, monkeypatch):
    def start_cluster(**options):
        received_options.append(options)
        raise OSError("no nodes")

    received_options = []
    secrets = [os.urandom(8).hex() for _ in range(2)]
    monkeypatch.setattr("distributed.SSHCluster", start_cluster)
    Secret(value={"KEY": secrets[1]}).save("worker-env")
    options = {"env": {"KEY": secrets[0]}, "environ": "secret://worker-env"}
    with pytest.raises(ShardmillError, match="no nodes"):
        ingest(**parameters | {"scheduler": None}, cluster="distributed.SSHCluster", cluster_options=options)
    assert received_options == [{"env": {"KEY": secrets[0]}, "environ": {"KEY": secrets[1]}}]
    api.read_log(api.find_last_run(parameters["dataset"]))
    assert not any(secret.encode() in api.read_stored_bytes() for secret in secrets)


def save_aws_block(name, endpoint):
    AwsCredentials(
        aws_access_key_id=S3_KEYS["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=S3_KEYS["AWS_SECRET_ACCESS_KEY"],
        region_name="us-east-1",
        aws_client_parameters={"endpoint_url": endpoint},
    ).save(name)


def test_aws_and_minio_blocks_override_environment(api, s3, bucket, s3_endpoint, monkeypatch):
    s3.pipe(f"{bucket}/raw/a.jsonl", encode_jsonl([{"id": 7}]))
    save_aws_block("aws-keys", s3_endpoint)
    MinIOCredentials(
        minio_root_user=S3_KEYS["AWS_ACCESS_KEY_ID"],
        minio_root_password=S3_KEYS["AWS_SECRET_ACCESS_KEY"],
        aws_client_parameters={"endpoint_url": s3_endpoint},
    ).save("minio-keys")
    dataset = f"{bucket}/data"
    with monkeypatch.context() as patch, run_thread_cluster() as scheduler:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        blocks = {"credentials_block": "aws-keys", "source_credentials_block": "minio-keys"}
        ingest([f"{bucket}/raw"], dataset, scheduler=scheduler, **blocks)
        assert gc(dataset, credentials_block="minio-credentials/minio-keys").files == []
    assert read_ids(dataset) == [7]
    api.read_log(api.find_last_run(dataset))
    assert S3_KEYS["AWS_SECRET_ACCESS_KEY"].encode() not in api.read_stored_bytes()


def test_azure_block_applies_to_dataset_and_not_to_s3_sources(api, scheduler, s3, bucket, tmp_path):
    s3.pipe(f"{bucket}/a.jsonl", encode_jsonl([{"id": 7}]))
    with run_azurite(tmp_path) as options:
        AzureBlobStorageCredentials(connection_string=options["connection_string"]).save("azure-keys")
        ingest([f"{bucket}/a.jsonl"], "az://bucket/data", scheduler=scheduler, credentials_block="azure-keys")
        table = shardmill.to_arrow("az://bucket/data", storage_options=options).read_all()
    assert table["id"].to_pylist() == [7]


def test_block_name_is_resolved_by_type(api, s3_endpoint):
    urls = ["s3://bucket/data"]
    save_aws_block("shared-name", s3_endpoint)
    MinIOCredentials(minio_root_user="minio", minio_root_password="dummy").save("shared-name")
    with pytest.raises(UsageError, match='"aws-credentials/shared-name" or "minio-credentials/shared-name"'):
        load_storage_options("shared-name", urls)
    Secret(value={"key": "from-secret"}).save("shared-name")
    assert load_storage_options("shared-name", urls) == {"key": "from-secret"}
    assert load_storage_options("minio-credentials/shared-name", urls) == {"key": "minio", "secret": "dummy"}
    with pytest.raises(UsageError, match='no block "gcp-credentials/shared-name"'):
        load_storage_options("gcp-credentials/shared-name", urls)
    with pytest.raises(UsageError, match="also use the protocol gs"):
        load_storage_options("aws-credentials/shared-name", [*urls, "gs://bucket/raw"])
