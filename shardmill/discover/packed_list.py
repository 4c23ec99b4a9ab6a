"""An immutable list that is stored compressed, at tens of bytes for each file instead of hundreds."""

import pickle
from collections.abc import Iterator

from shardmill.frames import compress_frame, decompress_frame

MAX_PACKED_ITEM_COUNT = 1024
"""Longer sequences are split, so that reading one item decodes few others."""
MIN_COMPRESSED_ITEM_COUNT = 16


class PackedList[Item]:
    """A list that passes through the driver without being decoded. Each iteration decodes it again.

    Args:
        items: The items. A short list is not compressed, so iteration may return these objects or copies.
        should_compress: If false, `items` is stored as it is, and need not be picklable.
    """

    __slots__ = ("_content", "_item_count")

    def __init__(self, items: list[Item], *, should_compress: bool = True) -> None:
        self._item_count = len(items)
        self._content: list[Item] | bytes = items
        if should_compress and len(items) >= MIN_COMPRESSED_ITEM_COUNT:
            self._content = compress_frame(pickle.dumps(items))

    def __len__(self) -> int:
        return self._item_count

    def __iter__(self) -> Iterator[Item]:
        if isinstance(self._content, bytes):
            items: list[Item] = pickle.loads(decompress_frame(self._content))
            return iter(items)
        return iter(self._content)
