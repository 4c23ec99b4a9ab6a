"""The revision of the code that resizes and measures images, which is part of the fingerprint."""

from collections.abc import Mapping
from typing import Any

from shardmill.tasks.config.row_settings import RowSettings

MEDIA_REVISION = 2
"""Increase it when `resize`, or a stored width or height, gives other values."""


def get_media_revision(settings: RowSettings) -> int | None:
    """Return the revision to record for `settings`.

    Args:
        settings: The settings of a run.

    Returns:
        `MEDIA_REVISION`, or None if no stored value depends on it.
    """
    stores_size = any({"width", "height"} & rule.store.keys() for rule in settings.columns.values())
    return MEDIA_REVISION if settings.resize or stores_size else None


def describe_outdated_media(stored: Mapping[str, Any]) -> str | None:
    """Compare a root's media revision with this release's.

    Args:
        stored: The root's settings.

    Returns:
        Why this release cannot reproduce the root's rows, or None if the revisions agree.
    """
    settings = RowSettings.parse({name: stored.get(name, {}) for name in ("resize", "columns")})
    if stored.get("media_revision") == get_media_revision(settings):
        return None
    return (
        "Another release converted its rows, and this one gives other values for `resize` and for a stored "
        "width or height."
    )
