"""Translate the credential blocks of prefect-aws, prefect-gcp and prefect-azure into fsspec's options.

The input is a block's stored document, so those packages need not be installed. Each translator removes the
fields that it supports. Any field that remains is an error, since ignoring it could select another account.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from shardmill.errors import UsageError

type _Fields = dict[str, Any]


@dataclass(frozen=True)
class CloudBlockType:
    """One type of credential block.

    Attributes:
        protocols: The URL protocols that its credentials apply to.
        translate: Removes the supported fields from its argument, and returns them as fsspec's options.
    """

    protocols: tuple[str, ...]
    translate: Callable[[_Fields], dict[str, Any]]


def translate_block(block_type: str, block_name: str, document: Mapping[str, Any]) -> dict[str, Any]:
    """Translate a credential block into fsspec's storage options.

    Args:
        block_type: A key of `CLOUD_BLOCK_TYPES`.
        block_name: The block's name, for error messages.
        document: The block's fields, with their secrets.

    Returns:
        The options of s3fs, gcsfs or adlfs.

    Raises:
        UsageError: A field is set that the storage library cannot apply.
    """
    fields = _drop_unset_fields(document)
    try:
        options = CLOUD_BLOCK_TYPES[block_type].translate(fields)
        _validate_all_translated(fields)
    except UsageError as error:
        raise UsageError(f'Cannot use the block "{block_type}/{block_name}": {error}') from None
    return options


def _drop_unset_fields(document: Mapping[str, Any]) -> _Fields:
    return {name: value for name, value in document.items() if value not in (None, "", {})}


def _validate_all_translated(fields: _Fields) -> None:
    if fields:
        raise UsageError(
            f"shardmill does not support {', '.join(sorted(fields))}. "
            "Unset that, or store fsspec's options in a Secret block."
        )


def _move_fields(fields: _Fields, **option_names: str) -> dict[str, Any]:
    """Remove the fields that are named as keywords, and return their values under the options' names."""
    return {option: fields.pop(name) for name, option in option_names.items() if name in fields}


def _translate_aws(fields: _Fields) -> dict[str, Any]:
    role_parameters = _drop_unset_fields(fields.pop("assume_role_kwargs", {}))
    if "assume_role_arn" in fields or role_parameters:
        raise UsageError(
            "assume_role_arn and assume_role_kwargs are not supported, since the role's credentials could "
            "expire during a run. Set profile_name to a profile with role_arn, which botocore refreshes."
        )
    options = _move_fields(
        fields,
        aws_access_key_id="key",
        aws_secret_access_key="secret",
        aws_session_token="token",
        profile_name="profile",
    )
    return options | _translate_s3_client(fields)


def _translate_minio(fields: _Fields) -> dict[str, Any]:
    options = _move_fields(fields, minio_root_user="key", minio_root_password="secret")
    return options | _translate_s3_client(fields)


def _translate_s3_client(fields: _Fields) -> dict[str, Any]:
    parameters = _drop_unset_fields(fields.pop("aws_client_parameters", {}))
    options = _move_fields(parameters, endpoint_url="endpoint_url", config="config_kwargs")
    if not parameters.pop("use_ssl", True):
        options["use_ssl"] = False
    if options.get("config_kwargs", {}).get("signature_version") == "unsigned":
        options["anon"] = True  # s3fs then replaces this string with botocore.UNSIGNED.

    client_options = _move_fields(fields, region_name="region_name")
    client_options |= _move_fields(parameters, api_version="api_version", verify="verify")
    client_options |= _move_fields(parameters, verify_cert_path="verify")
    if client_options:
        options["client_kwargs"] = client_options
    _validate_all_translated(parameters)
    return options


def _translate_gcp(fields: _Fields) -> dict[str, Any]:
    options = {"token": "google_default"}
    options |= _move_fields(fields, service_account_info="token", project="project")
    if "service_account_file" in fields:
        # Read here, since gcsfs would send a path that is missing on a worker as an access token.
        path = Path(fields.pop("service_account_file")).expanduser()
        try:
            options["token"] = json.loads(path.read_bytes())
        except OSError as error:
            raise UsageError(f"cannot read service_account_file={path}: {error.strerror}.") from None
        except ValueError:
            raise UsageError(f"service_account_file={path} is not valid JSON.") from None
    return options


def _translate_azure(fields: _Fields) -> dict[str, Any]:
    if "account_url" not in fields:
        return _move_fields(fields, connection_string="connection_string")

    account_url = fields.pop("account_url")
    parts = urlsplit(account_url if "://" in account_url else f"https://{account_url}")
    if parts.scheme != "https" or parts.query or not parts.hostname:
        raise UsageError(
            "account_url must be an https:// URL without a query. "
            "For plain HTTP or a SAS token, set connection_string instead."
        )
    path = parts.path.rstrip("/")
    options = {
        # An emulator has the account in the path, and Azure in the host name.
        "account_name": path.lstrip("/") or parts.hostname.partition(".")[0],
        "account_host": parts.netloc + path,
        "anon": False,
    }
    return options | _move_fields(
        fields, client_id="client_id", client_secret="client_secret", tenant_id="tenant_id"
    )


CLOUD_BLOCK_TYPES = {
    "aws-credentials": CloudBlockType(("s3", "s3a"), _translate_aws),
    "minio-credentials": CloudBlockType(("s3", "s3a"), _translate_minio),
    "gcp-credentials": CloudBlockType(("gcs", "gs"), _translate_gcp),
    "azure-blob-storage-credentials": CloudBlockType(("abfs", "abfss", "az"), _translate_azure),
}
"""The supported types, by Prefect's block type slug."""
