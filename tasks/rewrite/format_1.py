"""The padding in chunks of format 1, which can contain values of the following chunk."""

from collections.abc import Iterable

from shardmill.table.records import ShardRecord

_PADDING_BYTES = 64
"""Format 1 could end a chunk with this many bytes of each column of the next."""


def get_padding_row_count(records: Iterable[ShardRecord]) -> int:
    """Bound the number of rows that leak into the preceding chunk, which must be rewritten to remove them.

    Args:
        records: The shards that the chunks belong to.

    Returns:
        The bound, which is 0 unless format 1 wrote one of the shards.
    """
    return _PADDING_BYTES if any(record.format is None for record in records) else 0
