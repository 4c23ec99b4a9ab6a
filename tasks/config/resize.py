"""An entry of the `resize` setting."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from shardmill.tasks.config.model import StrictModel


class Resize(StrictModel):
    """How to downscale the images of a column."""

    size: PositiveInt = Field(description="The length, in pixels, to downscale each image's shorter side to.")
    mode: Literal["rgb", "raw"] | None = Field(
        default=None,
        description="rgb interpolates colours, and raw takes the nearest pixel, as a mask needs. Required "
        "for files other than JPEG and lossy WebP.",
    )


def _expand_size_shorthand(raw_value: Any) -> Any:
    return raw_value if isinstance(raw_value, Mapping | Resize) else {"size": raw_value}


ResizeOrSize = Annotated[
    Resize, BeforeValidator(_expand_size_shorthand, json_schema_input_type=Resize | PositiveInt)
]
