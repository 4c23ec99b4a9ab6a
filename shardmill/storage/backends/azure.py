"""adlfs's file system, changed so that explicit options take precedence over the environment."""

import os
from typing import Any

from shardmill.errors import needs_extra

with needs_extra("azure"):
    from adlfs import AzureBlobFileSystem
    from azure.core.utils import parse_connection_string

_CREDENTIAL_OPTIONS = frozenset({"account_key", "client_id", "connection_string", "sas_token"})
"""adlfs fills each of these from an `AZURE_STORAGE_*` variable, and then uses whichever it ranks highest."""


class AzureFileSystem(AzureBlobFileSystem):  # type: ignore[misc]
    """Ignores the variables that would replace the account or the credentials in `options`.

    Args:
        **options: The options of adlfs.
    """

    _ignored_options: frozenset[str] = frozenset()

    def __init__(self, **options: Any) -> None:
        self._ignored_options = _find_ignored_options(options)
        super().__init__(**options)

    def __setattr__(self, name: str, value: Any) -> None:
        # adlfs reads the environment and connects in its constructor, and no argument prevents that.
        super().__setattr__(name, None if name in self._ignored_options else value)


def _find_ignored_options(options: dict[str, Any]) -> frozenset[str]:
    """Return the options that must not be filled from the environment."""
    explicit_names = {name for name, value in options.items() if value}
    if explicit_names & {*_CREDENTIAL_OPTIONS, "anon", "credential"}:
        return _CREDENTIAL_OPTIONS - explicit_names
    if "account_host" in explicit_names or _names_other_account(options.get("account_name")):
        return frozenset({"connection_string"})
    return frozenset()


def _names_other_account(account_name: str | None) -> bool:
    """Return whether the environment's connection string is for an account other than `account_name`."""
    connection_string = os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
    if not account_name or not connection_string:
        return False
    fields = parse_connection_string(connection_string)
    if "accountname" in fields:
        return fields["accountname"] != account_name
    # With a SAS token, only the endpoint's host or path has the account.
    endpoint = fields.get("blobendpoint", "")
    return f"//{account_name}." not in endpoint and not endpoint.rstrip("/").endswith(f"/{account_name}")
