"""The settings that transform and validate rows."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from shardmill.format.vocabulary import get_label_columns
from shardmill.tasks.config.column_rule import ColumnRule
from shardmill.tasks.config.model import StrictModel, wrap_in_list
from shardmill.tasks.config.resize import ResizeOrSize
from shardmill.tasks.config.tokenize import Tokenize
from shardmill.tasks.config.transform import ImportPath, Transform

Allowance = Literal["nulls", "ragged", "type"]
"""A change to an existing column that an append may be allowed to make."""


class Unique(StrictModel):
    """A column whose non-null values must be distinct."""

    column: str = Field(min_length=1, description="The column's name.")
    keep: Literal["first"] | None = Field(
        default=None,
        description="With first, later duplicates are dropped. By default, a duplicate fails the run.",
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_column_shorthand(cls, raw_value: Any) -> Any:
        return {"column": raw_value} if isinstance(raw_value, str) else raw_value


def _wrap_tokenize_entry(raw_value: Any) -> Any:
    if isinstance(raw_value, str | Mapping | Tokenize):
        return [Tokenize.model_validate(raw_value)]  # Validated here, so an error's location has no index.
    return [] if raw_value is None else raw_value


class RowSettings(StrictModel):
    """The part of an ingestion's settings that applies to each row."""

    reader: ImportPath | None = Field(
        default=None, description='Your own function that yields the rows of one file, as "module:function".'
    )
    transform: Transform | None = Field(
        default=None, description="Your own function, which may change, drop or multiply rows."
    )
    resize: dict[str, ResizeOrSize] = Field(
        default={},
        description="By column, the length to downscale each image's shorter side to, and the mode.",
    )
    tokenize: Annotated[list[Tokenize], BeforeValidator(_wrap_tokenize_entry)] = Field(
        default=[], description="Convert a column of text or chats to token ids. A list does so for several."
    )
    columns: dict[str, ColumnRule] = Field(
        default={}, description="Rules by column name. A row that violates one is rejected."
    )
    keep: Annotated[list[str], BeforeValidator(wrap_in_list)] = Field(
        default=[], description="The columns to store. By default, all of them."
    )
    unique: Unique | None = Field(
        default=None, description="A column whose values must not repeat anywhere in the dataset."
    )
    allow: dict[str, Annotated[list[Allowance], BeforeValidator(wrap_in_list)]] = Field(
        default={}, description="By column, what an append may change: nulls, ragged or type."
    )

    @property
    def tokenize_entries(self) -> list[tuple[Tokenize, str | None]]:
        """Each entry of `tokenize`, with its label column if it is for chats."""
        label_columns = get_label_columns([entry.to_stored() for entry in self.tokenize])
        return list(zip(self.tokenize, label_columns, strict=True))

    @property
    def chat_columns(self) -> frozenset[str]:
        """The columns that are passed to a chat template."""
        chats = (entry for entry in self.tokenize if entry.chat)
        return frozenset(name for chat in chats for name in (chat.column, chat.prompt, chat.tools) if name)

    def with_special_token_parsing(self, is_enabled: bool) -> Self:
        """Override `parse_special_tokens`.

        Args:
            is_enabled: The value for every entry of `tokenize`.

        Returns:
            A copy of these settings.
        """
        entries = [entry.model_copy(update={"parse_special_tokens": is_enabled}) for entry in self.tokenize]
        return self.model_copy(update={"tokenize": entries})

    @model_validator(mode="after")
    def _validate_token_columns(self) -> Self:
        outputs = [name for entry, labels in self.tokenize_entries for name in (entry.to, labels) if name]
        for name in outputs:
            if outputs.count(name) > 1:
                raise ValueError(
                    f'tokenize writes the column "{name}" twice. Set "to" or "labels" to another name'
                )
        return self

    @model_validator(mode="after")
    def _validate_keep(self) -> Self:
        for name in self.keep:
            if self.keep.count(name) > 1:
                raise ValueError(f'keep names a column twice: "{name}"')
        if self.unique and self.keep:
            column = self.unique.column
            if not any(f"{column}.".startswith(f"{name}.") for name in self.keep):
                raise ValueError(f'the unique column "{column}" is not stored: add it to keep')
        return self
