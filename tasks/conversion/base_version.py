"""The version that a run builds on, and its requirements for new chunks."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from shardmill.errors import DatasetError, SchemaError
from shardmill.format.block import compute_checksum
from shardmill.format.columns import Columns
from shardmill.format.format_1 import is_format_1_tokenization
from shardmill.format.manifest import parse_columns
from shardmill.format.root import Root
from shardmill.format.vocabulary import INHERITED_KEY, get_tokenize_entries
from shardmill.tasks.config.media_revision import describe_outdated_media
from shardmill.tasks.config.settings import LABEL_RULES_KEY, Settings
from shardmill.tasks.conversion import format_1
from shardmill.tasks.conversion.checkpoints import ConversionResult
from shardmill.tasks.transforms.fingerprint import build_stored_settings, resolve_template_date
from shardmill.tasks.validation.schema_changes import find_schema_changes, validate_schema_changes
lazy from shardmill.tasks.transforms.tokenize import validate_chat_templates

_DERIVED_KEYS = {
    "compression",
    "fingerprint",
    "media_revision",
    "vocabulary",
    format_1.PARSES_BY_DEFAULT_KEY,
    INHERITED_KEY,
    LABEL_RULES_KEY,
}
"""The keys of the stored settings that a message about changed settings omits."""


@dataclass
class BaseVersion:
    """A dataset's newest version, with the settings under which a run extends it.

    Construction adapts the settings to the dataset, so that an unchanged config gives the same rows: a chat
    template keeps the date of the dataset's first run, and format 1's defaults persist.

    Attributes:
        root: The version's root, or None if the dataset does not exist yet.
        settings: The run's settings.
        stored_settings: Their stored form. It is passed in, since computing it loads the transform and the
            tokenizer.

    Raises:
        UsageError: If a chat template is invalid.
    """

    root: Root | None
    settings: Settings
    stored_settings: dict[str, Any]
    _can_join_cache: dict[tuple[str, ...], bool] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        dated_settings = resolve_template_date(self.settings, self.root.settings if self.root else {})
        if dated_settings is not self.settings:
            self.settings = dated_settings
            self.stored_settings = build_stored_settings(dated_settings)
        if self.settings.chat_columns:  # Before any source is listed or any worker is started.
            validate_chat_templates(self.settings)
        if self._retained_settings and format_1.has_format_1_default(self._retained_settings):
            self.settings, self.stored_settings = format_1.apply_format_1_default(self.settings)

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the run's settings."""
        return str(self.stored_settings["fingerprint"])

    @property
    def flat_tensors(self) -> bool:
        """Whether new rows must store tensors as flat lists, as the existing rows do."""
        return bool(self.root and self.existing_columns and self.root.flat_tensors)

    @cached_property
    def existing_columns(self) -> Columns | None:
        """The columns that new rows must be compatible with, or None if no rows are retained."""
        if self.root is None or not self.root.row_count or self.settings.rebuild:
            return None
        return Columns.from_stored(self.root.columns)

    @property
    def cutoff(self) -> float:
        """The time before which garbage collection may delete unreferenced files."""
        return self.root.cutoff if self.root else 0.0

    @cached_property
    def schema_digest(self) -> str:
        """A digest of `existing_columns` and of the changes that `allow` permits to them."""
        stored_columns = self.existing_columns and self.existing_columns.to_stored()
        encoded = msgspec.json.encode((stored_columns, self.settings.allow), order="sorted")
        return f"{compute_checksum(encoded):016x}"

    @property
    def has_compatible_settings(self) -> bool:
        """Whether the run's chunks may share a version with this version's chunks."""
        previous = self._retained_settings
        if previous is None:
            return True
        if is_format_1_tokenization(previous):
            return format_1.matches_format_1_fingerprint(self.settings, previous.get("fingerprint"))
        return previous.get("fingerprint") == self.fingerprint

    @property
    def _retained_settings(self) -> dict[str, Any] | None:
        """The stored settings of the sources that the run retains, or None if it retains none."""
        if self.root is None or not self.root.segments or self.settings.rebuild:
            return None
        return self.root.settings

    def validate_settings(self, url: str) -> None:
        """Check `has_compatible_settings`.

        Args:
            url: The dataset's URL, for the message.

        Raises:
            DatasetError: If the settings are incompatible. The message lists the differences.
        """
        if self.root is None or self.has_compatible_settings:
            return
        previous = self.root.settings
        has_chats = any(entry.get("chat") for entry in get_tokenize_entries(previous))
        if has_chats and LABEL_RULES_KEY not in previous:
            raise DatasetError(
                f"The chats of {url} were labelled by an earlier release, whose labels can differ from this "
                "release's. Convert every source again with --rebuild, or ingest into a new dataset."
            )
        media_cause = describe_outdated_media(previous)
        if media_cause:
            raise DatasetError(
                f"Cannot append to {url}. {media_cause} Convert every source again with --rebuild."
            )
        cause = _describe_differences(format_1.upgrade_stored_settings(previous), self.stored_settings)
        raise DatasetError(
            f"{url} was converted with other settings: {cause}. "
            "Restore them, ingest into a new dataset, or convert every source again with --rebuild."
        )

    def can_reuse(self, result: ConversionResult) -> bool:
        """Return whether converting again would reproduce a result, and gc cannot have deleted its files.

        Args:
            result: A checkpointed result of this run or an earlier one.
        """
        checkpoint = result.checkpoint
        conditions = checkpoint.conditions
        if conditions is None or conditions.start_time < self.cutoff:
            return False
        if conditions.settings_fingerprint != self.fingerprint:
            return False
        if conditions.compression != self.settings.compression:
            return False
        if conditions.schema_digest == self.schema_digest:
            return True
        if checkpoint.failure or checkpoint.record.rejected_count:
            return False
        return all(self.can_join_columns(chunk.columns) for chunk in result.chunks)

    def join_columns(self, stored_columns: Iterable[str]) -> Columns:
        """Merge the columns of new chunks with `existing_columns`.

        Args:
            stored_columns: The `columns` values of the chunks' manifest rows.

        Returns:
            The columns of a version that has both.

        Raises:
            SchemaError: If the types conflict, or if `allow` does not permit a resulting change.
        """
        chunk_columns = list(map(parse_columns, stored_columns))
        if self.existing_columns is None:
            return Columns.merge(chunk_columns)
        joined = Columns.merge([self.existing_columns, *chunk_columns])
        validate_schema_changes(find_schema_changes(self.existing_columns, joined), self.settings.allow)
        return joined

    def can_join_columns(self, *stored_columns: str) -> bool:
        """Return whether `join_columns` would succeed. The result is cached.

        Args:
            *stored_columns: The `columns` values of the chunks' manifest rows.
        """
        if stored_columns not in self._can_join_cache:
            try:
                self.join_columns(stored_columns)
            except SchemaError:
                self._can_join_cache[stored_columns] = False
            else:
                self._can_join_cache[stored_columns] = True
        return self._can_join_cache[stored_columns]


def _describe_differences(previous: dict[str, Any], current: dict[str, Any]) -> str:
    differences = [
        f"{name} was {_format_setting(previous.get(name))}, and is now {_format_setting(current.get(name))}"
        for name in sorted({*previous, *current} - _DERIVED_KEYS)
        if previous.get(name) != current.get(name)
    ]
    if differences:
        return "; ".join(differences)
    return (
        "the code of the reader or transform, a file that it depends on, the tokenizer or its chat "
        "template has changed"
    )


def _format_setting(value: object) -> str:
    return "the default" if value is None else json.dumps(value, ensure_ascii=False)
