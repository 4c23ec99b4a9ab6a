"""Inherit the vocabulary of a token column from the upstream datasets that its rows are copied from."""

from collections.abc import Collection, Sequence
from itertools import combinations
from typing import Any

from shardmill.errors import UsageError
from shardmill.format.root import LineageEntry
from shardmill.format.vocabulary import INHERITED_KEY, Vocabulary
from shardmill.tasks.conversion.base_version import BaseVersion
from shardmill.tasks.readers.dataset import UpstreamDataset


def inherit_vocabularies(
    base: BaseVersion,
    upstreams: Sequence[UpstreamDataset],
    lineage: Sequence[LineageEntry],
    column_names: Collection[str],
) -> dict[str, Any]:
    """Add the vocabularies of copied columns to the run's stored settings.

    Args:
        base: The version that the run builds on.
        upstreams: The upstream datasets that the run has read.
        lineage: All the upstream datasets that the next version has rows of.
        column_names: The next version's columns.

    Returns:
        The settings to store with the next version.

    Raises:
        UsageError: If two upstream datasets have different vocabularies in one of those columns.
    """
    recorded = base.root.settings.get(INHERITED_KEY, {}) if base.root else {}
    by_url = {url: [Vocabulary(**fields) for fields in group] for url, group in recorded.items()}
    by_url |= {
        upstream.lineage.url: Vocabulary.list_from_settings(upstream.root.settings) for upstream in upstreams
    }
    copied_columns = set(column_names) - {entry.to for entry in base.settings.tokenize}
    inherited = [
        (upstream.url, vocabulary)
        for upstream in lineage
        for vocabulary in by_url.get(upstream.url, [])
        if vocabulary.column in copied_columns
    ]
    for (url, vocabulary), (other_url, other) in combinations(inherited, 2):
        if vocabulary.column == other.column and not vocabulary.matches(other):
            raise UsageError(
                f'The column "{vocabulary.column}" was tokenised with "{vocabulary.tokenizer}" in {url}, but '
                f'with "{other.tokenizer}" in {other_url}, so one id would mean two tokens. Set tokenize to '
                "write it again with one tokenizer, or leave it out of keep."
            )
    stored: dict[str, list[dict[str, Any]]] = {}
    for url, vocabulary in inherited:
        stored.setdefault(url, []).append(vocabulary._asdict())
    return base.stored_settings | ({INHERITED_KEY: stored} if stored else {})
