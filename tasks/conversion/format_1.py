"""Settings of datasets that were tokenised in format 1, which always parsed special tokens in text."""

from typing import Any

from shardmill.format.format_1 import is_format_1_tokenization
from shardmill.tasks.config.format_1 import parse_special_tokens_by_default
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.transforms.fingerprint import build_stored_settings, compute_fingerprint

PARSES_BY_DEFAULT_KEY = "parses_by_default"
"""Marks the stored settings of later versions of such a dataset."""


def has_format_1_default(stored_settings: dict[str, Any]) -> bool:
    """Return whether a dataset parses special tokens by default.

    Args:
        stored_settings: The settings in its root.
    """
    return is_format_1_tokenization(stored_settings) or bool(stored_settings.get(PARSES_BY_DEFAULT_KEY))


def apply_format_1_default(settings: Settings) -> tuple[Settings, dict[str, Any]]:
    """Return settings that parse special tokens by default, and their stored form.

    Args:
        settings: The run's settings.
    """
    settings = parse_special_tokens_by_default(settings)
    return settings, build_stored_settings(settings) | {PARSES_BY_DEFAULT_KEY: True}


def matches_format_1_fingerprint(settings: Settings, fingerprint: str | None) -> bool:
    """Return whether a run's settings equal those of a format 1 dataset.

    Args:
        settings: The run's settings.
        fingerprint: The dataset's fingerprint, which does not cover the parsing of special tokens.
    """
    if settings.with_special_token_parsing(True) != settings:
        return False
    return compute_fingerprint(settings.with_special_token_parsing(False)) == fingerprint


def upgrade_stored_settings(stored_settings: dict[str, Any]) -> dict[str, Any]:
    """Return stored settings with format 1's implicit parsing made explicit, for comparison.

    Args:
        stored_settings: The settings in a root of any format.
    """
    if not is_format_1_tokenization(stored_settings):
        return stored_settings
    return stored_settings | {"tokenize": stored_settings["tokenize"] | {"parse_special_tokens": True}}
