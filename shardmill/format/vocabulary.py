"""The tokenizers whose ids a dataset contains, as the settings in its root record them."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

IGNORED_LABEL = -100
"""The default `ignore_index` of PyTorch's cross entropy."""

INHERITED_KEY = "inherited_vocabularies"
"""The settings' key for the vocabularies of copied columns, by the URL of their upstream dataset."""


class Vocabulary(NamedTuple):
    """The tokenizer of one column of token ids. The field names are stored keys.

    Attributes:
        column: The column of ids.
        tokenizer: The tokenizer's name or path.
        digest: A hash of every token and its id, if one was recorded.
        labels: The column of labels, if the ids encode a chat.
    """

    column: str
    tokenizer: str
    digest: str | None
    labels: str | None = None

    @classmethod
    def list_from_settings(cls, settings: Mapping[str, Any]) -> list[Vocabulary]:
        """List the vocabularies of a version.

        Args:
            settings: The root's `settings`.

        Returns:
            One for each column of ids, whether it was tokenized here or copied from an upstream dataset.
        """
        by_column = {}
        for upstream_vocabularies in settings.get(INHERITED_KEY, {}).values():
            for fields in upstream_vocabularies:
                by_column[fields["column"]] = cls(**fields)
        entries = get_tokenize_entries(settings)
        digests = settings.get("vocabulary")
        if isinstance(settings.get("tokenize"), Mapping):
            digests = [digests]
        for entry, digest, labels in zip(entries, digests or [], get_label_columns(entries), strict=True):
            column = entry.get("to", "tokens")
            by_column[column] = cls(column, entry["tokenizer"], digest, labels)
        return list(by_column.values())

    def matches(self, other: Vocabulary) -> bool:
        """Compare two vocabularies by digest or, if either lacks one, by the tokenizer's name.

        Args:
            other: The vocabulary of another column.

        Returns:
            Whether equal ids denote equal tokens.
        """
        if self.digest and other.digest:
            return self.digest == other.digest
        return _get_short_name(self.tokenizer) == _get_short_name(other.tokenizer)


def get_tokenize_entries(settings: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    """Read the stored `tokenize` setting, which is a list or a single entry.

    Args:
        settings: The root's `settings`.

    Returns:
        The entries, as a list.
    """
    entries = settings.get("tokenize") or []
    return [entries] if isinstance(entries, Mapping) else entries


def is_label_column(column_name: str) -> bool:
    """Recognize a column of labels by its name.

    Args:
        column_name: Any column.

    Returns:
        Whether packing and padding treat it as labels.
    """
    return column_name == "labels" or column_name.endswith("_labels")


def get_label_columns(entries: Sequence[Mapping[str, Any]]) -> list[str | None]:
    """Name the columns of labels. With several chats, a default name derives from the input column.

    Args:
        entries: The entries of `tokenize`.

    Returns:
        The column of labels for each entry, or None if the entry is not a chat.
    """
    chat_count = sum(bool(entry.get("chat")) for entry in entries)
    return [_get_label_column(entry, chat_count) for entry in entries]


def _get_label_column(entry: Mapping[str, Any], chat_count: int) -> str | None:
    if not entry.get("chat"):
        return None
    if entry.get("labels"):
        return str(entry["labels"])
    if chat_count == 1:
        return "labels"
    field_name = entry["column"].rpartition(".")[2]
    return f"{field_name}_labels"


def _get_short_name(tokenizer: str) -> str:
    """Return the same name for "gpt2", "openai-community/gpt2" and "models/gpt2/tokenizer.json"."""
    return PurePath(tokenizer.removesuffix("/tokenizer.json")).name.removesuffix(".json")
