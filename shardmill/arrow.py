"""Export a dataset to any tool that reads Arrow."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

lazy from shardmill.format.reader import VersionReader
lazy from shardmill.format.version import Version


def to_arrow(
    dataset: str | os.PathLike[str],
    version: int | str | None = None,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> VersionReader:
    """Open one version's rows as a stream: in order, verified, and all under the dataset's schema.

    Args:
        dataset: The dataset's path or URL.
        version: A version number or a tag. Defaults to the newest version.
        columns: The columns to read. Defaults to all.
        storage_options: Options for the storage backend, such as credentials.

    Returns:
        A `pyarrow.RecordBatchReader` that fetches a chunk only when it reaches it. Its own methods read the
        rows once. Each `__arrow_c_stream__` export, and each query on `to_polars()`, starts at the first row.

    Raises:
        ShardmillError: If the dataset, `version` or one of `columns` does not exist.
    """
    dataset_version = Version.open(dataset, version, storage_options)
    if columns is None:
        columns = dataset_version.columns.schema.names
    column_names = [columns] if isinstance(columns, str) else list(columns)
    dataset_version.columns.validate_names(column_names, dataset_version.store.url)
    return VersionReader(dataset_version, column_names)
