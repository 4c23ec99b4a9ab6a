"""Size limits of the readers. Each is far above real data, and keeps a worker's memory bounded."""

from collections.abc import Collection, Sequence

from shardmill.errors import BadShardError
from shardmill.format.types import validate_column_count
from shardmill.sizes import MiB

BATCH_BYTES = 2 * MiB
"""The input size of one batch: enough to amortize per-call overhead, and small enough for the CPU cache."""

BATCH_ROWS = 2**16
"""The maximum number of rows that are Python objects at one time, however short or invalid they are."""

BATCH_CELLS = 2**22
"""The maximum of rows times columns in a batch. An absent field takes memory in Arrow, but no input bytes."""

MAX_LINE_BYTES = 256 * MiB
MAX_SAMPLE_BYTES = 1024 * MiB
MAX_LINKED_BYTES = 512 * MiB
"""The total size of the tar members that are targets of hard links, which are kept in memory."""

MAX_SPARSE_FIELDS = 2000
"""A batch may have more distinct fields than this only if one row has at least 1% of them."""


def validate_field_count(rows: Sequence[Collection[str]], column_count: int, advice: str) -> None:
    """Check that the rows do not use field names as data, which would fill the batch with nulls.

    Args:
        rows: The field names of each row.
        column_count: The number of columns that the batch would have.
        advice: The fix, which ends the error message.

    Raises:
        BadShardError: If `column_count` exceeds `MAX_COLUMNS`, or the fields exceed `MAX_SPARSE_FIELDS`.
    """
    validate_column_count(column_count, advice)
    if column_count <= MAX_SPARSE_FIELDS:
        return
    distinct_field_count = len(set[str]().union(*rows))
    max_row_width = max(map(len, rows), default=0)
    if distinct_field_count > max(MAX_SPARSE_FIELDS, 100 * max_row_width):
        raise BadShardError(
            f"its rows have {distinct_field_count:,} different fields, but at most {max_row_width:,} each, "
            f"so every column would be almost entirely null. {advice}"
        )


def create_size_error(subject: str, max_bytes: int, advice: str) -> BadShardError:
    """Return the error for input that exceeds a limit.

    Args:
        subject: What is too large, such as "line 3".
        max_bytes: The limit.
        advice: The fix, which ends the message.
    """
    return BadShardError(f"{subject} is larger than the limit of {max_bytes // MiB:,} MiB. {advice}")
