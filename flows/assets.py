"""Record each published version as a materialization of the dataset's Prefect asset."""

import os
import re
from collections.abc import Iterable

import xxhash
from prefect.assets import Asset, AssetProperties
from prefect.context import AssetContext
from prefect.types.names import MAX_ASSET_KEY_LENGTH, RESTRICTED_ASSET_CHARACTERS

from shardmill.storage.urls import get_protocol, is_local, normalize_url, split_query
from shardmill.tasks.report import Report

MAX_UPSTREAM_ASSETS = 50
"""Prefect drops an event with over 100 related resources, which include the run, its flow and its tags."""

_KEY_ESCAPES = {ord(character): f"~{ord(character):02X}" for character in RESTRICTED_ASSET_CHARACTERS}
"""`%` is among the characters that a key cannot contain."""


def get_asset_key(url: str | os.PathLike[str]) -> str:
    """Return the key of the Prefect asset for a dataset or a source, for use in `asset_deps`.

    Args:
        url: A path or URL. A dataset has the same key as a source and as a destination.

    Returns:
        The URL without its password and query, or `file://` and the absolute path. Each character that
        Prefect forbids is replaced with `~` and its hexadecimal code.
    """
    url = normalize_url(url)
    protocol = re.sub("[^a-z0-9]", "", get_protocol(url))
    path = url if is_local(url) else split_query(url)[0].partition("://")[2]
    key = f"{protocol}://{path.translate(_KEY_ESCAPES)}"
    key = key.encode(errors="replace").decode()  # A file name that is not UTF-8 has surrogates.
    if len(key) <= MAX_ASSET_KEY_LENGTH:
        return key
    suffix = f"~{xxhash.xxh3_64_hexdigest(key.encode())}"
    return key[: MAX_ASSET_KEY_LENGTH - len(suffix)] + suffix


def list_upstream_keys(sources: Iterable[str]) -> list[str]:
    """Return the asset keys of a run's sources.

    Args:
        sources: The `sources` parameter.

    Returns:
        At most `MAX_UPSTREAM_ASSETS` keys. More sources than that, as from a shell's `*`, are represented by
        their parent directories.
    """
    keys = {get_asset_key(source) for source in sources}
    if len(keys) > MAX_UPSTREAM_ASSETS:
        keys = {re.sub("(?<!/)/[^/]*$", "", key) for key in keys}
    return sorted(keys)[:MAX_UPSTREAM_ASSETS]


def materialize_dataset(report: Report, sources: Iterable[str]) -> None:
    """Make the current task run a materialization of the dataset. Prefect records it when the task ends.

    `@materialize` needs the key in advance, and would also record the runs that publish nothing.

    Args:
        report: The report of a run that published a version.
        sources: The `sources` parameter, which become the upstream assets.
    """
    context = AssetContext.get()
    assert context is not None
    key = get_asset_key(report.dataset)
    asset = Asset(key=key, properties=AssetProperties(name=key.rpartition("/")[2]))
    context.downstream_assets.add(asset)
    context.direct_asset_dependencies.update(
        Asset(key=source_key) for source_key in list_upstream_keys(sources)
    )
    context.update_tracked_assets()  # A task that takes this task's result then has the dataset upstream.
    asset.add_metadata(
        {name: getattr(report, name) for name in ("version", "rows", "rows_added", "rows_removed")}
    )
