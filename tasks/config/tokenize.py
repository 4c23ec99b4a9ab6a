"""An entry of the `tokenize` setting."""

import datetime
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, StrictBool, model_validator

from shardmill.format.vocabulary import is_label_column
from shardmill.tasks.config.model import StrictModel

_CHAT_FIELDS = ("labels", "prompt", "tools", "template", "date")


class Tokenize(StrictModel):
    """How to convert text, or a chat, to token ids."""

    tokenizer: str = Field(description="A name on the Hugging Face Hub, or the path of a tokenizer.json.")
    column: str = Field(default="text", description="The column to read. For a chat, messages by default.")
    to: str = Field(default="tokens", description="The column for the token ids.")
    end_token: str | None = Field(
        default=None, description='A token to end each document with, such as "<|endoftext|>".'
    )
    parse_special_tokens: bool | None = Field(
        default=None,
        description="Encode a special token's string in the text as that token. By default it stays text, "
        "except in a dataset that release 0.1.0 tokenised.",
    )
    chat: StrictBool = Field(
        default=False,
        description="The column holds messages. Render the chat template, and write labels too.",
    )
    labels: str | None = Field(
        default=None,
        min_length=1,
        description="The column for a chat's labels. By default labels, or COLUMN_labels for several chats.",
    )
    prompt: str | None = Field(
        default=None, description="A column of messages that precede the chat's, and get no labels."
    )
    tools: str = Field(default="tools", description="The column of a chat's tools, if it has any.")
    template: str | None = Field(
        default=None, description="The name of another of the tokenizer's chat templates, or a .jinja file."
    )
    date: datetime.date | None = Field(
        default=None,
        description="The date that a chat template prints as today's. By default, that of the first run.",
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_tokenizer_shorthand(cls, raw_value: Any) -> Any:
        return {"tokenizer": raw_value} if isinstance(raw_value, str) else raw_value

    @model_validator(mode="before")
    @classmethod
    def _set_default_chat_column(cls, raw_value: Any) -> Any:
        is_chat = isinstance(raw_value, Mapping) and raw_value.get("chat")
        return {"column": "messages", **raw_value} if is_chat else raw_value

    @model_validator(mode="after")
    def _validate_chat_fields(self) -> Self:
        for name in _CHAT_FIELDS:
            if not self.chat and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} is only for chats. Set chat: true, or remove {name}")
        if self.labels and not is_label_column(self.labels):
            raise ValueError(
                f'packing identifies a label column by its name, so set labels to "{self.labels}_labels"'
            )
        return self

    def to_stored(self) -> dict[str, Any]:
        """Serialise the entry for a root.

        Returns:
            Its JSON values, without those that equal a default and so must not change the fingerprint.
        """
        stored = self.model_dump(mode="json", exclude_defaults=True)
        if not self.parse_special_tokens:
            stored.pop("parse_special_tokens", None)
        if self.chat:
            stored["column"] = self.column
        return stored
