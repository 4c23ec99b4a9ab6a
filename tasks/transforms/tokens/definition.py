"""Parse a tokenizer.json, and edit it before an engine loads it.

Control tokens are kept out of a document's ids by renaming them to random aliases. No text contains an alias,
whatever the engine or the model, and a chat template can still produce the token through it.
"""

import json
import uuid
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

import msgspec
import xxhash

from shardmill.errors import UsageError

Definition = dict[str, Any]
"""The parsed content of a tokenizer.json."""


def parse_definition(tokenizer: str, data: bytes) -> Definition:
    """Parse a tokenizer.json.

    Args:
        tokenizer: The tokenizer's name, for error messages.
        data: The file's content.

    Returns:
        The definition, without the truncation and padding that many published files have.

    Raises:
        UsageError: If `data` is not a JSON object with a model and a vocabulary.
    """
    try:
        definition = msgspec.json.decode(data, type=Definition)
        if not isinstance(definition["model"]["vocab"], dict | list):
            raise KeyError("vocab")
    except (msgspec.DecodeError, KeyError, TypeError) as error:
        cause = error if isinstance(error, msgspec.DecodeError) else "it has no model with a vocabulary"
        raise UsageError(f"{tokenizer} is not a valid tokenizer.json: {cause}.") from None
    added_tokens = definition.get("added_tokens") or []
    return definition | {"added_tokens": added_tokens, "truncation": None, "padding": None}


def get_model_vocabulary(definition: Definition) -> dict[str, int]:
    """Read the model's vocabulary, which is a mapping or, for Unigram, a list.

    Args:
        definition: The tokenizer.

    Returns:
        The id of each token, without the added tokens.
    """
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, dict):
        return vocabulary
    return {token: token_id for token_id, (token, _) in enumerate(vocabulary)}


@lru_cache(4)
def compute_vocabulary_digest(tokenizer: str, data: bytes) -> str:
    """Hash a tokenizer's vocabulary. Datasets store the result.

    Args:
        tokenizer: The tokenizer's name, for error messages.
        data: The content of its tokenizer.json.

    Returns:
        A digest that is equal for two files that give each token the same id.

    Raises:
        UsageError: If `data` is invalid.
    """
    definition = parse_definition(tokenizer, data)
    added_ids = {token["content"]: token["id"] for token in definition["added_tokens"]}
    vocabulary = added_ids | get_model_vocabulary(definition)
    return xxhash.xxh3_128_hexdigest(json.dumps(sorted(vocabulary.items())).encode())


def get_control_tokens(definition: Definition, protected_tokens: Collection[str]) -> list[str]:
    """List the tokens that a document's text must not produce.

    Args:
        definition: The tokenizer.
        protected_tokens: Added tokens to include, even if they are not special.

    Returns:
        The special and the protected tokens. Protected white space, and a single character in the model's
        vocabulary, have no other encoding, so they count as text.
    """
    vocabulary = get_model_vocabulary(definition)
    control_tokens = []
    for token in definition["added_tokens"]:
        text = token["content"]
        is_control = token.get("special") or (text in protected_tokens and not text.isspace())
        is_plain_character = len(text) == 1 and text in vocabulary
        if is_control and not is_plain_character:
            control_tokens.append(text)
    return control_tokens


def generate_aliases(tokens: Collection[str]) -> dict[str, str]:
    """Generate strings that no text contains.

    Args:
        tokens: The tokens to rename.

    Returns:
        A random alias for each.
    """
    return {token: f"<|{uuid.uuid4().hex}|>" for token in tokens}


def rename_tokens(definition: Definition, aliases: Mapping[str, str]) -> Definition:
    """Rename tokens, also in the model, which could otherwise match `</s>` in its own vocabulary.

    Args:
        definition: The tokenizer.
        aliases: The new string of each token to rename.

    Returns:
        A copy of `definition` with the same ids.
    """
    model = dict(definition["model"])
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):
        model["vocab"] = [[aliases.get(token, token), score] for token, score in vocabulary]
    elif not vocabulary.keys().isdisjoint(aliases):
        model["vocab"] = {aliases.get(token, token): token_id for token, token_id in vocabulary.items()}
        if model.get("unk_token") in aliases:
            model["unk_token"] = aliases[model["unk_token"]]
        if "merges" in model:
            model["merges"] = _drop_merges_with(model, aliases.keys())
    added_tokens = []
    for token in definition["added_tokens"]:
        if token["content"] in aliases:
            token = token | {"content": aliases[token["content"]], "normalized": False, "single_word": False}
        added_tokens.append(token)
    return definition | {"model": model, "added_tokens": added_tokens}


def _drop_merges_with(model: Definition, tokens: Collection[str]) -> list[Any]:
    """Return the merges that neither consume nor produce one of `tokens`."""
    prefix_length = len(model.get("continuing_subword_prefix") or "")
    merges = []
    for merge in model["merges"]:
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        if left not in tokens and right not in tokens and left + right[prefix_length:] not in tokens:
            merges.append(merge)
    return merges
