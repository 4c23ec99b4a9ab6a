"""The base class of all settings models, and the field types that they share."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from shardmill.durations import parse_duration
from shardmill.errors import UsageError, format_suggestion
from shardmill.storage.urls import redact_text


class StrictModel(BaseModel):
    """An immutable model that rejects unknown field names, and suggests the closest known one."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_field_names(cls, raw_value: Any) -> Any:
        if not isinstance(raw_value, Mapping):
            return raw_value
        for name in raw_value:
            if name not in cls.model_fields:
                suggestion = format_suggestion(str(name), cls.model_fields)
                raise ValueError(f'there is no setting "{name}". {suggestion}')
        return raw_value

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: str = "Settings") -> Self:
        """Validate `values`, and report the first error as one sentence.

        Args:
            values: The raw value of each field.
            origin: The prefix of an error message, such as the path of the YAML file.

        Returns:
            The validated model.

        Raises:
            UsageError: If a value is invalid or missing, or a name is unknown.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UsageError(redact_text(f"{origin}: {_format_error(error.errors()[0])}")) from None


def wrap_in_list(value: Any) -> Any:
    """Let a list setting accept a single string or path.

    Args:
        value: The setting's raw value.

    Returns:
        `[value]` for a string or a path, and otherwise `value`.
    """
    return [value] if isinstance(value, str | os.PathLike) else value


def _validate_duration(raw_value: Any) -> str:
    try:
        parse_duration(str(raw_value), "")
    except UsageError:
        raise ValueError("give a number and a unit, such as 10m, 12h or 30d") from None
    return str(raw_value)


Duration = Annotated[str, BeforeValidator(_validate_duration, json_schema_input_type=str | Literal[0])]


def _format_error(error: ErrorDetails) -> str:
    # pydantic's location also names the member of a union, and marks the keys of a dict.
    name = ".".join(str(part) for part in error["loc"] if part not in ("int", "float", "[key]"))
    if error["type"] == "missing":
        return f'"{name}" is not set.'
    cause = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not cause.endswith((".", "?")):
        cause += "."
    if isinstance(error["input"], Mapping):
        return f"in {name}, {cause}" if name else cause
    return f"{name} is {error['input']!r:.100}: {cause}"
