"""Hugging Face `tokenizers`, whose ids are the reference. Its 0.x and 1.x have different interfaces."""

import os
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from shardmill.errors import UsageError, needs_extra
from shardmill.tasks.transforms.tokens.definition import Definition

TokenIds = NDArray[np.integer[Any]]


class ReferenceEngine:
    """Encodes texts with `tokenizers`.

    Args:
        tokenizer: The tokenizer's name, for error messages.
        definition: Its definition.

    Attributes:
        is_fast: Whether the library is 1.x, which needs no second engine.

    Raises:
        MissingExtraError: If the library is not installed.
        UsageError: If it rejects `definition`.
    """

    def __init__(self, tokenizer: str, definition: Definition) -> None:
        with needs_extra("tokenizers"):
            import tokenizers
        self.is_fast = hasattr(tokenizers.Tokenizer, "compile")
        try:
            model = tokenizers.Tokenizer.from_str(msgspec.json.encode(definition).decode())
            self._model = model.compile() if self.is_fast else model
        except Exception as error:  # 0.x raises nothing narrower.
            raise UsageError(
                f"{tokenizer} is not a valid tokenizer.json for tokenizers {tokenizers.__version__}: {error}"
            ) from None
        if self.is_fast:
            tokenizers.set_max_threads(_get_thread_count())

    def encode(self, texts: list[str], add_special_tokens: bool = True) -> list[TokenIds]:
        """Encode texts.

        Args:
            texts: The texts.
            add_special_tokens: Whether to add the post-processor's tokens, such as BERT's `[CLS]`.

        Returns:
            The ids of each text.
        """
        if self.is_fast:
            encodings = self._model.encode_batch(texts, add_special_tokens=add_special_tokens)
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        encodings = self._model.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def get_token_id(self, token: str) -> int | None:
        """Look up a token.

        Args:
            token: Its string.

        Returns:
            Its id, or None if the vocabulary lacks it.
        """
        return self._model.token_to_id(token)  # type: ignore[no-any-return]


def _get_thread_count() -> int:
    """Return the worker's share of the cores, as its parent has set it. 0.x reads the variable itself."""
    value = os.environ.get("RAYON_NUM_THREADS", "")
    return max(1, int(value)) if value.isdecimal() else 1
