"""An entry of the `columns` setting."""

from typing import Annotated, Any, Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator, Field, FiniteFloat, NonNegativeInt, field_validator, model_validator

from shardmill.errors import validate_choice
from shardmill.format.types import format_type
from shardmill.media.files import MediaType
from shardmill.media.measure import MEASUREMENT_NAMES
from shardmill.tasks.config.model import StrictModel, wrap_in_list
from shardmill.tasks.config.type_names import parse_type


def _expand_store_shorthand(raw_value: Any) -> Any:
    """A list of measurements stores each in a column of the same name."""
    if isinstance(raw_value, str | list):
        return {name: name for name in wrap_in_list(raw_value)}
    return raw_value


class ColumnRule(StrictModel):
    """The constraints on one column. A null violates only `required`."""

    type: str | None = Field(
        default=None, description='The type to store, such as "float32" or "list<float32, 768>".'
    )
    required: bool = Field(default=False, description="The value must be present, and not null.")
    min: int | FiniteFloat | None = Field(default=None, description="The minimum value, also inside lists.")
    max: int | FiniteFloat | None = Field(default=None, description="The maximum value, also inside lists.")
    finite: bool = Field(default=False, description="No NaN or infinity, also inside lists.")
    values: list[bool | int | FiniteFloat | str] | None = Field(
        default=None, min_length=1, description="The only values allowed, also inside lists."
    )
    pattern: str | None = Field(
        default=None, description="A regular expression (RE2) that the entire string must match."
    )
    length: NonNegativeInt | None = Field(
        default=None, description="The exact length: characters of text, bytes, or items of a list."
    )
    min_length: NonNegativeInt | None = Field(default=None, description="The minimum length.")
    max_length: NonNegativeInt | None = Field(default=None, description="The maximum length.")
    shape: list[NonNegativeInt | None] | None = Field(
        default=None, min_length=1, description="The lengths of nested lists. null matches any length."
    )
    image: bool = Field(default=False, description="The bytes must decode as an image.")
    audio: bool = Field(default=False, description="The bytes must decode as audio.")
    video: bool = Field(default=False, description="The bytes must decode as a video.")
    store: Annotated[dict[str, str], BeforeValidator(_expand_store_shorthand)] = Field(
        default={},
        description="The file's measurements to store, such as duration: a list, or a column name for each.",
    )

    @property
    def media_type(self) -> MediaType | None:
        """The one of `image`, `audio` and `video` that is set."""
        return next((media_type for media_type in MEASUREMENT_NAMES if getattr(self, media_type)), None)

    @model_validator(mode="before")
    @classmethod
    def _expand_type_shorthand(cls, raw_value: Any) -> Any:
        if isinstance(raw_value, dict) and any(str(name).endswith(">") for name in raw_value):
            raise ValueError("YAML has split the type at its comma. Put it in quotes")
        return {"type": raw_value} if isinstance(raw_value, str) else raw_value

    @field_validator("type")
    @classmethod
    def _normalize_type(cls, name: str | None) -> str | None:
        return None if name is None else format_type(parse_type(name))

    @field_validator("pattern")
    @classmethod
    def _validate_pattern(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            pc.match_substring_regex(pa.array([""]), pattern)  # ArrowInvalid is a ValueError.
        return pattern

    @field_validator("values")
    @classmethod
    def _validate_values(cls, values: list[Any] | None) -> list[Any] | None:
        if {bool, str} <= set(map(type, values or ())):
            raise ValueError("YAML reads an unquoted no, yes, on or off as a boolean. Put it in quotes")
        return values

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        for min_name, max_name in (("min", "max"), ("min_length", "max_length")):
            minimum = getattr(self, min_name)
            maximum = getattr(self, max_name)
            if minimum is not None and maximum is not None and minimum > maximum:
                raise ValueError(f"{min_name} is {minimum}, which is above {max_name}, {maximum}")
        return self

    @model_validator(mode="after")
    def _validate_media(self) -> Self:
        if self.image + self.audio + self.video > 1 or (self.store and not self.media_type):
            raise ValueError("set exactly one of image, audio and video")
        for name in self.store:
            validate_choice("store", name, MEASUREMENT_NAMES[self.media_type or "image"])
        return self
