"""The model of an ingestion's settings, which the command line, the YAML file and the flow share.

The settings in `FINGERPRINTED_FIELDS` determine the stored rows, and each version records them. The others
only control a run.
"""

import os
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from shardmill.discover.formats import NamedFormat
from shardmill.format.csv.options import CsvOptions
from shardmill.format.format_1 import is_format_1_tokenization
from shardmill.tasks.config.format_1 import parse_special_tokens_by_default
from shardmill.tasks.config.model import Duration, StrictModel, wrap_in_list
from shardmill.tasks.config.row_settings import RowSettings
from shardmill.tasks.config.yaml_file import read_yaml

FINGERPRINTED_FIELDS = frozenset(
    {"csv", "key_split", "reader", "transform", "resize", "tokenize", "columns", "keep", "unique"}
)
STORED_FIELDS = FINGERPRINTED_FIELDS | {"compression"}

LABEL_RULES_KEY = "label_rules"
LABEL_RULES_VERSION = 2
"""The version of the rules that label chats. Settings that were stored without the key had version 1."""

_PERCENTAGE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*%")


def _convert_path_to_string(raw_value: Any) -> Any:
    return os.fspath(raw_value) if isinstance(raw_value, os.PathLike) else raw_value


Location = Annotated[str, BeforeValidator(_convert_path_to_string), Field(min_length=1)]


class RunSettings(StrictModel):
    """The sources, the destination, the cluster and the error limits of a run."""

    sources: Annotated[list[Location], BeforeValidator(wrap_in_list)] = Field(
        min_length=1,
        description="Files, directories, globs, brace patterns or datasets, local or any fsspec URL.",
    )
    dataset: Location = Field(description="The directory or URL of the dataset to create or append to.")
    exclude: Annotated[list[str], BeforeValidator(wrap_in_list)] = Field(
        default=[], description="Glob patterns for sources to exclude."
    )
    format: NamedFormat | None = Field(
        default=None,
        description="The format of files with no known extension, or media for individual media files.",
    )
    classes_from: Location | None = Field(
        default=None, description="A dataset whose class indices to use, as a validation set needs."
    )
    parallel_shards: Literal["refuse", "append"] = Field(
        default="refuse", description="What to do with shards that have the same keys but different fields."
    )
    settle: Duration = Field(
        default="0", description="Defer files that changed within this time, such as 10m, to a later run."
    )
    marker: str | None = Field(
        default=None,
        pattern=r"^[^/]+$",
        description="Defer files until their directory contains this file, such as _SUCCESS.",
    )
    prune: bool = Field(
        default=False, description="Remove the rows of sources that have been deleted or become empty."
    )
    rebuild: bool = Field(
        default=False, description="Convert every source again, as changed settings require."
    )
    dry_run: bool = Field(default=False, description="Show the plan, and change nothing.")

    workers: int | None = Field(
        default=None, ge=1, description="Worker processes to start. By default, as many as suit the machine."
    )
    scheduler: str | None = Field(default=None, description="The address of a running Dask scheduler to use.")
    cluster: str | None = Field(default=None, description="A Dask cluster class to start, by import path.")
    cluster_options: dict[str, Any] = Field(default={}, description="Keyword arguments for that class.")

    compression: Literal["auto", "zstd", "lz4", "none"] = Field(
        default="auto", description="The codec for chunks. auto compresses only where it saves enough space."
    )
    key_split: Literal["first", "last"] | None = Field(
        default=None,
        description="The dot that ends the key in the name of a tar member or a media file.",
    )
    csv: CsvOptions = Field(
        default=CsvOptions(), description="How to parse CSV and TSV shards, and metadata.csv."
    )
    max_rejected_rows: int | str = Field(
        default=0,
        description='Rows that one run may reject and still publish: a count, or a percentage as "0.1%".',
    )
    max_dropped_rows: int | str | None = Field(
        default=None,
        description="The same limit for rows that the transform drops. By default, it may drop all but one.",
    )
    max_rejected_shards: int = Field(
        default=0, ge=0, description="Entire shards that one run may reject and still publish."
    )
    max_lost_values: int = Field(
        default=0,
        ge=0,
        description="Unique values that may be lost because their duplicates cannot be read again.",
    )

    @field_validator("max_rejected_rows", "max_dropped_rows", mode="before")
    @classmethod
    def _parse_row_limit(cls, limit: Any, field: ValidationInfo) -> int | str | None:
        if limit is None and field.field_name == "max_dropped_rows":
            return None
        text = str(limit).strip()
        if text.isdecimal():
            return int(text)
        percentage = _PERCENTAGE.fullmatch(text)
        if percentage and Decimal(percentage[1]) <= 100:
            return f"{percentage[1]}%"
        raise ValueError('give a count such as 100, or a percentage such as "0.1%"')

    @model_validator(mode="after")
    def _validate_cluster(self) -> Self:
        if self.scheduler and self.cluster:
            raise ValueError("set either scheduler or cluster, not both")
        return self


class Settings(RowSettings, RunSettings):
    """All settings of an ingestion."""

    _label_rules_version: int = PrivateAttr(LABEL_RULES_VERSION)

    @property
    def label_rules_version(self) -> int:
        """The version to record in the fingerprint. Only restored settings can have an older one."""
        return self._label_rules_version

    @property
    def calls_user_function(self) -> bool:
        """Whether a custom reader or a transform is configured."""
        return bool(self.reader or self.transform)

    @classmethod
    def load(cls, config: str | os.PathLike[str] | None = None, **overrides: Any) -> Self:
        """Load settings from a YAML file and keyword arguments.

        Args:
            config: The path of a YAML file, if there is one.
            **overrides: Values that replace the file's. None and an empty tuple mean "not set".

        Returns:
            The validated settings.

        Raises:
            UsageError: If the file cannot be read, or a setting is invalid.
        """
        values = {name: value for name, value in overrides.items() if value is not None and value != ()}
        if config is None:
            return cls.parse(values)
        return cls.parse(read_yaml(config) | values, os.fspath(config))

    @classmethod
    def restore(cls, stored: Mapping[str, Any], **overrides: Any) -> Self:
        """Rebuild the settings under which a version's rows were converted.

        Args:
            stored: The settings in the version's root.
            **overrides: Further settings, at least `sources` and `dataset`.

        Returns:
            Settings that convert a source to the same rows.

        Raises:
            UsageError: If a setting is invalid.
        """
        values = {name: value for name, value in stored.items() if name in STORED_FIELDS}
        settings = cls.parse({"key_split": "first"} | values | overrides)
        # A repair compares checksums, so it may run under the fingerprint of other label rules.
        if settings.chat_columns:
            settings._label_rules_version = stored.get(LABEL_RULES_KEY, 1)
        if is_format_1_tokenization(stored):
            return parse_special_tokens_by_default(settings)
        return settings


def resolve_row_limit(limit: int | str, read_count: int) -> int:
    """Convert a row limit to a row count.

    Args:
        limit: A count, or a percentage such as "0.1%".
        read_count: The number of rows that the run has read.

    Returns:
        The number of rows that the limit allows, rounded down.
    """
    if isinstance(limit, int):
        return limit
    return int(Decimal(limit.rstrip("%")) * read_count / 100)
