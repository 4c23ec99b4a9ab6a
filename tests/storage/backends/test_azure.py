"""Which account and credentials an Azure client gets. No request is sent."""

import pytest

from shardmill.storage.backends.azure import AzureFileSystem

KEY = "ZHVtbXk="
ENVIRONMENT_ENDPOINT = "http://127.0.0.1:9/other"
ACCOUNT = {"account_name": "data", "account_host": "127.0.0.1:9/data"}
CONNECTION_STRINGS = [
    f"AccountName=other;AccountKey={KEY};BlobEndpoint={ENVIRONMENT_ENDPOINT}",
    f"SharedAccessSignature=sig=dummy;BlobEndpoint={ENVIRONMENT_ENDPOINT}",
]


def create_filesystem(**options):
    return AzureFileSystem(skip_instance_cache=True, **options)


@pytest.fixture(autouse=True, params=CONNECTION_STRINGS, ids=["key", "sas"])
def azure_environment(monkeypatch, request):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", request.param)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "b3RoZXI=")


@pytest.mark.parametrize("options", [{"account_key": KEY}, {"sas_token": "sig=explicit"}, {"anon": True}])
def test_explicit_credentials_take_precedence_over_the_environment(options):
    filesystem = create_filesystem(**ACCOUNT, **options)
    assert filesystem.service_client.url.startswith("https://127.0.0.1:9/data")
    assert filesystem.account_key == options.get("account_key")


@pytest.mark.parametrize("options", [ACCOUNT, {"account_name": "data"}])
def test_connection_string_of_another_account_is_ignored(options):
    assert create_filesystem(**options).service_client.account_name == "data"


@pytest.mark.parametrize("options", [{}, {"account_name": "other"}])
def test_connection_string_applies_without_conflicting_options(options):
    assert create_filesystem(**options).service_client.url.startswith(ENVIRONMENT_ENDPOINT)
