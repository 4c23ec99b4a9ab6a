"""An index of the non-ASCII characters in some texts, built with a few array operations."""

from collections.abc import Collection

import numpy as np

from shardmill.offsets import compute_prefix_sums


class NonAsciiIndex:
    """Tells which texts contain which non-ASCII characters.

    Args:
        texts: The texts to index.

    Attributes:
        text_indices: The indices of the texts that are not ASCII.
        characters: The distinct non-ASCII characters.
    """

    def __init__(self, texts: list[str]) -> None:
        self.text_indices = [index for index, text in enumerate(texts) if not text.isascii()]
        non_ascii_texts = [texts[index] for index in self.text_indices]
        code_points = np.frombuffer("".join(non_ascii_texts).encode("utf-32-le"), np.uint32)
        self._text_offsets = compute_prefix_sums(list(map(len, non_ascii_texts)))
        self._character_offsets = np.flatnonzero(code_points > 127)
        self._code_points = code_points[self._character_offsets]
        self.characters = set(map(chr, np.flatnonzero(np.bincount(self._code_points)).tolist()))

    def find_texts_with(self, characters: Collection[str]) -> set[int]:
        """Search the texts.

        Args:
            characters: Non-ASCII characters.

        Returns:
            The indices of the texts that contain any of them.
        """
        if not characters:
            return set()
        offsets = self._character_offsets[np.isin(self._code_points, list(map(ord, characters)))]
        positions = np.unique(self._text_offsets.searchsorted(offsets, "right")) - 1
        return {self.text_indices[position] for position in positions.tolist()}
