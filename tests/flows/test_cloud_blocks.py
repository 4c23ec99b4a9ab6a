"""The translation of real credential blocks into fsspec's options. No test makes a request."""

import json

import pytest
from adlfs import AzureBlobFileSystem
from botocore import UNSIGNED
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from prefect_aws import AwsCredentials, MinIOCredentials
from prefect_azure import AzureBlobStorageCredentials
from prefect_gcp import GcpCredentials
from s3fs import S3FileSystem

from shardmill.errors import UsageError
from shardmill.flows.cloud_blocks import translate_block

ENDPOINT = "https://127.0.0.1:9"
AWS_KEYS = {"aws_access_key_id": "dummy-key", "aws_secret_access_key": "dummy-secret"}
SERVICE_PRINCIPAL = {"client_id": "client", "tenant_id": "tenant", "client_secret": "dummy-secret"}


def translate_instance(block, **extra_fields):
    document = block.model_dump(mode="json", context={"include_secrets": True})
    document.pop("block_type_slug", None)
    return translate_block(block.get_block_type_slug(), "keys", document | extra_fields)


def describe_client(client):
    """Return what determines a botocore client's requests."""
    config = client.meta.config
    return client.meta.endpoint_url, client.meta.region_name, config.s3, client._endpoint.http_session._verify


@pytest.fixture(scope="module")
def service_account():
    private_key = rsa.generate_private_key(public_exponent=65537, key_size=2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return {
        "type": "service_account",
        "project_id": "default-project",
        "client_email": "dummy@example.invalid",
        "private_key": private_key.decode(),
        "token_uri": f"{ENDPOINT}/token",
    }


@pytest.mark.parametrize(
    "block",
    [
        AwsCredentials(
            **AWS_KEYS,
            aws_session_token="dummy-token",
            region_name="eu-north-1",
            aws_client_parameters={
                "endpoint_url": ENDPOINT,
                "verify": False,
                "config": {"s3": {"addressing_style": "path"}},
            },
        ),
        AwsCredentials(profile_name="training", aws_client_parameters={"endpoint_url": ENDPOINT}),
        MinIOCredentials(
            minio_root_user="dummy-user",
            minio_root_password="dummy-password",
            region_name="local",
            aws_client_parameters={"endpoint_url": ENDPOINT},
        ),
    ],
    ids=["keys", "profile", "minio"],
)
def test_s3_client_matches_client_of_prefect_aws(block, tmp_path, monkeypatch):
    (tmp_path / "credentials").write_text("[training]\naws_access_key_id=a\naws_secret_access_key=b\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    client = S3FileSystem(**translate_instance(block)).s3
    expected_client = block.get_s3_client()
    assert describe_client(client) == describe_client(expected_client)
    for name in ("_access_key", "_secret_key", "_token", "access_key", "secret_key", "token"):
        actual = vars(client._request_signer._credentials).get(name)
        assert actual == vars(expected_client._request_signer._credentials).get(name)


def test_unsigned_config_makes_anonymous_client():
    parameters = {"endpoint_url": ENDPOINT, "config": {"signature_version": "unsigned"}}
    options = translate_instance(AwsCredentials(**AWS_KEYS, aws_client_parameters=parameters))
    assert S3FileSystem(**options).s3.meta.config.signature_version is UNSIGNED


def test_tls_parameters_and_api_version_are_translated(tmp_path):
    bundle_path = tmp_path / "bundle.pem"
    bundle_path.touch()
    parameters = {"use_ssl": False, "verify_cert_path": bundle_path, "api_version": "2006-03-01"}
    assert translate_instance(AwsCredentials(aws_client_parameters=parameters)) == {
        "use_ssl": False,
        "client_kwargs": {"verify": str(bundle_path), "api_version": "2006-03-01"},
    }


def test_gcp_service_account_becomes_token(service_account, tmp_path):
    block = GcpCredentials(service_account_info=service_account, project="other-project")
    assert translate_instance(block) == {"token": service_account, "project": "other-project"}

    key_path = tmp_path / "key.json"
    key_path.write_text(json.dumps(service_account))
    block = GcpCredentials(service_account_file=key_path)
    assert translate_instance(block) == {"token": service_account, "project": "default-project"}
    key_path.unlink()
    with pytest.raises(UsageError, match="cannot read service_account_file"):
        translate_instance(block)


def test_gcp_block_without_service_account_uses_default_credentials():
    options = translate_block("gcp-credentials", "keys", {"service_account_info": None, "project": "project"})
    assert options == {"token": "google_default", "project": "project"}


def test_azure_service_principal_keeps_account_url():
    block = AzureBlobStorageCredentials(account_url=f"{ENDPOINT}/account/", **SERVICE_PRINCIPAL)
    filesystem = AzureBlobFileSystem(**translate_instance(block))
    assert filesystem.account_url == f"{ENDPOINT}/account"
    assert {name: getattr(filesystem, name) for name in SERVICE_PRINCIPAL} == SERVICE_PRINCIPAL


def test_azure_account_name_comes_from_host():
    options = translate_instance(AzureBlobStorageCredentials(account_url="https://data.blob.example.invalid"))
    assert options == {"account_name": "data", "account_host": "data.blob.example.invalid", "anon": False}


@pytest.mark.parametrize(
    ("block", "extra_fields", "message"),
    [
        (AwsCredentials(assume_role_arn="arn:aws:iam::1:role/dummy"), {}, "assume_role_arn"),
        (AwsCredentials(), {"future_field": "dummy-secret"}, "does not support future_field"),
        (AwsCredentials(), {"aws_client_parameters": {"future_field": 1}}, "does not support future_field"),
        (AzureBlobStorageCredentials(account_url="http://127.0.0.1:9/account"), {}, "https://"),
        (AzureBlobStorageCredentials(account_url=f"{ENDPOINT}?sig=dummy-secret"), {}, "without a query"),
    ],
)
def test_unsupported_field_is_rejected_without_its_value(block, extra_fields, message):
    with pytest.raises(UsageError, match=message) as error_info:
        translate_instance(block, **extra_fields)
    assert f"{block.get_block_type_slug()}/keys" in str(error_info.value)
    assert "dummy-secret" not in str(error_info.value)
