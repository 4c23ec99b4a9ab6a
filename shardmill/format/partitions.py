"""Add the values of Hive partition directories, such as `lang=007`, to rows as string columns."""

from collections.abc import Mapping
from contextlib import suppress

import pyarrow as pa

from shardmill.errors import BadShardError
from shardmill.format.values import to_values

Partitions = Mapping[str, str | None]


def add_partition_columns(batch: pa.RecordBatch, partitions: Partitions) -> pa.RecordBatch:
    """Append a constant column for each partition key. A stored column of that name is kept instead.

    Args:
        batch: Rows of one file.
        partitions: The partition values in the file's path.

    Returns:
        The rows with every partition column.

    Raises:
        BadShardError: If a stored column contradicts its partition value.
    """
    for name, value in partitions.items():
        if name not in batch.schema.names:
            batch = batch.append_column(name, pa.repeat(pa.scalar(value, pa.string()), batch.num_rows))
            continue
        conflicting_values = _find_conflicting_values(batch[name], value)
        if conflicting_values:
            raise BadShardError(
                f'its directory has {name}={value}, but its own column "{name}" holds '
                f"{conflicting_values[0]!r:.80}. "
                "Rename the directory, or pass it as the source so that it is not a partition."
            )
    return batch


def _find_conflicting_values(column: pa.Array, partition_value: str | None) -> list[object]:
    """Return values that differ from `partition_value` cast to the column's type, so that "07" equals 7."""
    values = column.drop_null()
    with suppress(pa.ArrowException):
        [expected] = to_values(pa.array([partition_value], pa.string()).cast(column.type))
        return [value for value in to_values(values.unique()) if value != expected]
    return to_values(values[:1])
