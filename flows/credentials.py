"""Load credentials and signed URLs from Prefect blocks. A flow parameter holds only a block's name."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from prefect import get_client
from prefect.blocks.system import Secret
from prefect.exceptions import ObjectNotFound
from pydantic import Field

from shardmill.errors import UsageError
from shardmill.flows.cloud_blocks import CLOUD_BLOCK_TYPES, translate_block
from shardmill.phrases import format_list
from shardmill.storage.file import StorageOptions
from shardmill.storage.urls import get_protocol, is_http, is_local
from shardmill.tasks.config.model import StrictModel

BLOCK_NAME_PATTERN = r"^[a-z0-9-]{1,200}$"
NESTED_OPTION_MESSAGE = (
    "Prefect stores parameters, and a list or mapping in cluster_options, such as env, may hold a secret. "
    "Store it in a Secret block, and replace it with secret://BLOCK."
)
_CREDENTIALS_BLOCK_PATTERN = rf"^(?:(?:{'|'.join(CLOUD_BLOCK_TYPES)})/)?[a-z0-9-]{{1,200}}$"
_SECRET_PREFIX = "secret://"


class CredentialSettings(StrictModel):
    """The credentials for a dataset. By default, a run uses those in its environment."""

    credentials_block: str | None = Field(
        default=None,
        pattern=_CREDENTIALS_BLOCK_PATTERN,
        description="The name of an AWS, MinIO, GCP or Azure credentials block, or of a Secret block that "
        "holds fsspec's storage options as a JSON object. By default, credentials come from the environment.",
    )


class SourceCredentialSettings(CredentialSettings):
    """The credentials for a dataset and for its sources."""

    source_credentials_block: str | None = Field(
        default=None,
        pattern=_CREDENTIALS_BLOCK_PATTERN,
        description="The block for the sources, if they need other credentials than the dataset.",
    )

    def load_source_options(self, urls: Iterable[str] = ()) -> StorageOptions | None:
        """Load the sources' storage options.

        Args:
            urls: The sources, as far as they are known.

        Returns:
            The options of `source_credentials_block`, or else of `credentials_block`, or else None.
        """
        return load_storage_options(self.source_credentials_block or self.credentials_block, urls)


def load_storage_options(block_name: str | None, urls: Iterable[str]) -> StorageOptions | None:
    """Load fsspec's storage options from a block.

    Args:
        block_name: `NAME` or `TYPE/NAME`. A Secret block takes precedence over other types with that name.
        urls: The locations that the options will be used for.

    Returns:
        The options, or None without `block_name`. They are empty if the block is for one storage service and
        `urls` are on another, which must not receive its credentials.

    Raises:
        UsageError: The block is missing, ambiguous or invalid, or applies to only some services of `urls`.
    """
    if block_name is None:
        return None
    secret = None if "/" in block_name else _find_secret(block_name)
    if secret is not None:
        options = secret.get()
        if not isinstance(options, dict):
            raise UsageError(
                f'The Secret block "{block_name}" must hold a JSON object of storage options, '
                'such as {"key": "...", "secret": "..."}.'
            )
        return options

    block_type, document = _read_cloud_block(block_name)
    protocols = {get_protocol(url) for url in urls if not (is_local(url) or is_http(url))}
    other_protocols = protocols.difference(CLOUD_BLOCK_TYPES[block_type].protocols)
    if not other_protocols:
        return translate_block(block_type, block_name.rpartition("/")[2], document)
    if other_protocols == protocols:
        return {}
    raise UsageError(
        f'The block "{block_name}" has the type {block_type}, but sources also use the protocol '
        f"{format_list(sorted(other_protocols))}. Ingest each storage service in a separate run."
    )


def resolve_secret_sources(sources: Iterable[str]) -> list[str]:
    """Replace each `secret://BLOCK` with the URLs in that Secret block.

    Args:
        sources: The `sources` parameter.

    Returns:
        The sources, which may hold credentials.

    Raises:
        UsageError: A block is missing, or does not hold URLs.
    """
    resolved_sources = []
    for source in sources:
        if source.startswith(_SECRET_PREFIX):
            resolved_sources += _read_secret_urls(source.removeprefix(_SECRET_PREFIX))
        else:
            resolved_sources.append(source)
    return resolved_sources


def resolve_secret_options(cluster_options: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each `secret://BLOCK` with the value of that Secret block.

    Args:
        cluster_options: The `cluster_options` parameter.

    Returns:
        The options, which may hold credentials.

    Raises:
        UsageError: A block is missing.
    """
    resolved_options = dict(cluster_options)
    for name, value in cluster_options.items():
        if isinstance(value, str) and value.startswith(_SECRET_PREFIX):
            resolved_options[name] = _read_secret(value.removeprefix(_SECRET_PREFIX))
    return resolved_options


def _read_cloud_block(block_name: str) -> tuple[str, dict[str, Any]]:
    """Return the type and the fields of the one cloud block that `block_name` matches."""
    requested_type, _, name = block_name.rpartition("/")
    documents = {}
    with get_client(sync_client=True) as client:
        for block_type in [requested_type] if requested_type else CLOUD_BLOCK_TYPES:
            with suppress(ObjectNotFound):
                documents[block_type] = client.read_block_document_by_name(name, block_type).data
    if len(documents) > 1:
        qualified_names = " or ".join(f'"{block_type}/{name}"' for block_type in documents)
        raise UsageError(f'Several blocks are named "{name}". Specify {qualified_names}.')
    if not documents and requested_type:
        raise UsageError(f'Prefect has no block "{block_name}". Create it under Blocks in the UI.')
    if not documents:
        raise UsageError(
            f'Prefect has no Secret block "{name}", and no AWS, MinIO, GCP or Azure Blob Storage credentials '
            f'block with that name. Create one under Blocks in the UI, or with its method save("{name}").'
        )
    return documents.popitem()


def _read_secret_urls(block_name: str) -> list[str]:
    value = _read_secret(block_name)
    urls = value.split() if isinstance(value, str) else value
    if not (urls and isinstance(urls, list) and all(isinstance(url, str) and "://" in url for url in urls)):
        raise UsageError(f'The Secret block "{block_name}" must hold URLs: one per line, or as a JSON list.')
    return urls


def _read_secret(block_name: str) -> Any:
    secret = _find_secret(block_name)
    if secret is None:
        raise UsageError(
            f'Prefect has no Secret block "{block_name}". Create it under Blocks in the UI, '
            f'or with: Secret(value=...).save("{block_name}")'
        )
    return secret.get()


def _find_secret(block_name: str) -> Any:
    try:
        return Secret.load(block_name, _sync=True)  # type: ignore[call-arg]
    except ValueError:
        return None
