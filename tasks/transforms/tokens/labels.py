"""Compute a chat's labels: its ids inside the assistant's turns, and -100 elsewhere.

The fast engines return no character offsets, so a token's position is derived by encoding parts of the text.
A token that lies only partly in a turn belongs to it.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate, islice, pairwise

import numpy as np

from shardmill.format.vocabulary import IGNORED_LABEL
from shardmill.tasks.transforms.tokens.reference import TokenIds
from shardmill.tasks.transforms.tokens.turns import Turn

Encode = Callable[[list[str]], list[TokenIds]]


def encode_with_labels(
    encode: Encode, texts: list[str], turns: list[list[Turn]]
) -> list[tuple[TokenIds, TokenIds]]:
    """Encode rendered chats, and label them.

    Args:
        encode: Encodes a list of texts.
        texts: The rendered chats.
        turns: For each, the ranges that get labels.

    Returns:
        The ids and the labels of each chat.
    """
    segments = []
    for text, chat_turns in zip(texts, turns, strict=True):
        segments += _split_at_turns(text, chat_turns)
    encoded_segments = iter(encode(segments))
    rows: list[tuple[TokenIds, TokenIds]] = []
    for text, chat_turns, ids in zip(texts, turns, encode(texts), strict=True):
        segment_ids = list(islice(encoded_segments, 2 * len(chat_turns) + 1))
        if np.array_equal(np.concatenate(segment_ids), ids):
            end_offsets = list(accumulate(map(len, segment_ids)))
            spans = list(zip(end_offsets[:-1:2], end_offsets[1::2], strict=True))
        else:
            spans = list(_iter_token_spans(encode, text, ids, chat_turns))
        labels = np.full(len(ids), IGNORED_LABEL, np.int32)
        for start, stop in spans:
            labels[start:stop] = ids[start:stop]
        rows.append((ids, labels))
    return rows


def _split_at_turns(text: str, turns: list[Turn]) -> list[str]:
    """Return segments of `text` that are alternately outside and inside a turn."""
    boundaries = [offset for turn in turns for offset in (turn.start, turn.stop)]
    return [text[start:stop] for start, stop in pairwise([0, *boundaries, len(text)])]


def _iter_token_spans(
    encode: Encode, text: str, ids: TokenIds, turns: list[Turn]
) -> Iterator[tuple[int, int]]:
    """Yield each turn's range of `ids`, in a text where splitting changes the tokens at the boundary.

    What follows an added token is encoded regardless of what precedes it. So prefixes are encoded from the
    last stop token on, and not from the start of the text, which would take quadratic time.
    """
    text_offset = id_offset = 0
    for turn in turns:
        ids_to_start, ids_to_stop, closing_ids = encode(
            [text[text_offset : turn.start], text[text_offset : turn.stop], text[turn.closing : turn.stop]]
        )
        common_count = _count_common_prefix(ids_to_stop, ids[id_offset:])
        stop = id_offset + common_count
        closing_index = len(ids_to_stop) - len(closing_ids)
        is_anchor = closing_index < common_count and np.array_equal(ids_to_stop[closing_index:], closing_ids)
        if common_count < len(ids_to_stop):
            stop += 1
            if not len(closing_ids):  # The boundary is in plain text, where it can change several tokens.
                [ids_after_stop] = encode([text[turn.stop :]])
                stop = max(stop, len(ids) - _count_common_prefix(ids_after_stop[::-1], ids[::-1]))
        yield id_offset + _count_common_prefix(ids_to_start, ids[id_offset:]), stop
        if is_anchor:
            text_offset = turn.closing
            id_offset += closing_index


def _count_common_prefix(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
