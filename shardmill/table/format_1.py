"""Manifests of format 1, whose source URLs include the values of their query parameters."""

from shardmill.storage.urls import redact_url


def upgrade_stored_url(url: str) -> str:
    """Return the URL that identifies a recorded shard.

    Args:
        url: A source URL in a manifest of any format. Those of later formats are returned unchanged.
    """
    return redact_url(url)
