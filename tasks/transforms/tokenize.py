"""The step that applies the `tokenize` setting: it adds token ids to each row, and labels to each chat."""

from collections.abc import Iterable, Sequence, Set
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import UsageError, format_suggestion
from shardmill.format.types import JSON
from shardmill.format.values import to_values
from shardmill.format.vocabulary import IGNORED_LABEL
from shardmill.offsets import compute_prefix_sums, group_by_size
from shardmill.tasks.config.row_settings import RowSettings
from shardmill.tasks.config.tokenize import Tokenize
from shardmill.tasks.transforms.chat_columns import MESSAGES_READER, PROMPT_READER, TOOLS_READER
from shardmill.tasks.transforms.tokens.chat import (
    ChatOptions,
    ChatRenderer,
    RenderedChat,
    build_locators,
    encode_chats,
)
from shardmill.tasks.transforms.tokens.definition import parse_definition
from shardmill.tasks.transforms.tokens.encoder import Encoder, Engines, load_engines
from shardmill.tasks.transforms.tokens.files import read_definition
from shardmill.tasks.transforms.tokens.reference import TokenIds
from shardmill.tasks.transforms.tokens.template import InvalidChatError
from shardmill.tasks.transforms.tokens.template_files import read_templates
from shardmill.tasks.validation.casts import cast_lossless, infer_array
from shardmill.tasks.validation.fields import get_field, with_column
from shardmill.tasks.validation.masks import to_mask
from shardmill.tasks.validation.violations import Violation, Violations

_MAX_TEXT_LENGTH_PER_CALL = 1 << 19
"""Bounds memory: `tokenizers` 0.x takes about a hundred bytes for each token that it holds."""
_OVERHEAD_PER_TEXT = 16


class TokenizeStep:
    """Applies all entries of `tokenize`. Each reads the original row, so one may overwrite another's input.

    Args:
        settings: The settings of the run.
        typed_columns: The columns whose types a later step determines.
        use_second_engine: Whether gigatoken may be used. Otherwise `tokenizers` encodes every text.

    Raises:
        UsageError: If a tokenizer or chat template cannot be loaded, or lacks the `end_token`.
    """

    def __init__(self, settings: RowSettings, typed_columns: Set[str], use_second_engine: bool) -> None:
        self._tokenizers: list[_ChatTokenizer | _TextTokenizer] = []
        for entry, label_column in settings.tokenize_entries:
            if label_column:
                self._tokenizers.append(_ChatTokenizer(entry, label_column, use_second_engine))
            else:
                self._tokenizers.append(_TextTokenizer(entry, use_second_engine))
        stored_chat_columns = settings.chat_columns.intersection(settings.keep or settings.chat_columns)
        self._untyped_chat_columns = stored_chat_columns - typed_columns
        self._implicit_label_columns = [
            label_column
            for entry, label_column in settings.tokenize_entries
            if label_column and not (entry.labels or settings.keep)
        ]

    def __call__(self, batch: pa.RecordBatch, violations: Violations) -> pa.RecordBatch:
        """Tokenise a batch.

        Args:
            batch: At least one row.
            violations: Receives the rows that cannot be tokenised.

        Returns:
            The same rows, with the columns of token ids and labels.

        Raises:
            UsageError: If a label column with a default name would replace an existing column.
            EngineMismatchError: If the two engines give different ids.
        """
        for name in self._implicit_label_columns:
            if name in batch.schema.names:
                raise UsageError(
                    f'The rows have a column "{name}", which a chat\'s labels would replace. '
                    "In tokenize, set labels to the name of the column to write."
                )
        columns = self._infer_chat_columns(batch)
        new_violations = Violations()  # A chat tokenizer skips the rows that it finds here.
        for tokenizer in self._tokenizers:
            columns |= tokenizer.build_columns(batch, new_violations)
        violations.by_row = new_violations.by_row | violations.by_row
        for name, array in columns.items():
            batch = with_column(batch, name, array)
        return batch

    def _infer_chat_columns(self, batch: pa.RecordBatch) -> dict[str, pa.Array]:
        """Give the usual inferred types to the columns that were read as JSON only for the template."""
        return {
            field.name: infer_array(to_values(batch[field.name]))
            for field in batch.schema
            if field.name in self._untyped_chat_columns and field.type == JSON
        }


class _TextTokenizer:
    def __init__(self, entry: Tokenize, use_second_engine: bool) -> None:
        self._entry = entry
        definition = read_definition(entry.tokenizer)
        engines = load_engines(entry.tokenizer, definition, protected_tokens=_get_protected_tokens(entry))
        self._encoder = Encoder(engines, use_second_engine)
        self._end_ids = _get_end_ids(entry, engines)

    def build_columns(self, batch: pa.RecordBatch, violations: Violations) -> dict[str, pa.Array]:
        name = self._entry.column
        original = get_field(batch, name)
        texts, _ = cast_lossless(original, pa.string())
        if texts.null_count:
            expectation = "but it must be a string. For messages, set chat: true."
            violations.add_values(to_mask(texts.is_null()), name, original, "is no text", expectation)
            texts = texts.fill_null("")
        arrays = []
        for group in _group_texts(pc.binary_length(texts).to_pylist()):
            rows = self._encoder.encode(texts[group.start : group.stop].to_pylist())
            arrays.append(_build_list_array(rows, self._end_ids))
        return {self._entry.to: pa.concat_arrays(arrays)}


class _ChatTokenizer:
    def __init__(self, entry: Tokenize, label_column: str, use_second_engine: bool) -> None:
        self._entry = entry
        self._label_column = label_column
        self._renderer = ChatRenderer(
            entry.tokenizer,
            read_definition(entry.tokenizer),
            read_templates(entry.tokenizer, entry.template),
            _get_chat_options(entry),
            _get_protected_tokens(entry),
            use_second_engine,
        )
        self._end_ids = _get_end_ids(entry, self._renderer.encoder.engines)

    def build_columns(self, batch: pa.RecordBatch, violations: Violations) -> dict[str, pa.Array]:
        chats = self._render_chats(batch, violations)
        id_arrays = []
        label_arrays = []
        for group in _group_texts(len(chat.text) for chat in chats):
            rows = encode_chats(chats[group.start : group.stop])
            id_arrays.append(_build_list_array([ids for ids, _ in rows], self._end_ids))
            label_rows = [self._append_end_label(labels) for _, labels in rows]
            label_arrays.append(_build_list_array(label_rows, np.zeros(0, np.int32)))
        return {
            self._entry.to: pa.concat_arrays(id_arrays),
            self._label_column: pa.concat_arrays(label_arrays),
        }

    def _append_end_label(self, labels: TokenIds) -> TokenIds:
        """The end token gets a label if the token before it has one."""
        if not len(self._end_ids):
            return labels
        is_labelled = len(labels) and labels[-1] != IGNORED_LABEL
        return np.concatenate([labels, self._end_ids if is_labelled else [IGNORED_LABEL]], dtype=np.int32)

    def _render_chats(self, batch: pa.RecordBatch, violations: Violations) -> list[RenderedChat]:
        entry = self._entry
        messages = MESSAGES_READER.read_values(batch, entry.column, violations)
        tools = TOOLS_READER.read_values(batch, entry.tools, violations)
        prompts: list[Any] = [[]] * batch.num_rows
        if entry.prompt:
            prompts = PROMPT_READER.read_values(batch, entry.prompt, violations)
        chats = [RenderedChat("", [], self._renderer.encoder)] * batch.num_rows
        for index, prompt in enumerate(prompts):
            if index in violations.by_row:
                continue
            try:
                chats[index] = self._renderer.render(prompt + messages[index], tools[index], len(prompt))
            except InvalidChatError as error:
                reason = f'"{entry.column}" {error.args[0]}'
                violations.by_row[index] = Violation(reason, f"{reason}: {error.args[1]}")
        return chats


def validate_chat_templates(settings: RowSettings) -> None:
    """Try each chat template on a minimal chat.

    Args:
        settings: The settings of a run.

    Raises:
        UsageError: If a template cannot be loaded, or cannot label chats.
    """
    for entry in settings.tokenize:
        if entry.chat:
            templates = read_templates(entry.tokenizer, entry.template)
            definition = read_definition(entry.tokenizer)
            build_locators(entry.tokenizer, definition, templates, _get_chat_options(entry))


def _get_chat_options(entry: Tokenize) -> ChatOptions:
    return ChatOptions(entry.date or date.today(), has_end_token=entry.end_token is not None)


def _get_protected_tokens(entry: Tokenize) -> frozenset[str] | None:
    """Return the value of `load_engines`'s parameter of that name."""
    if entry.parse_special_tokens:
        return None
    return frozenset([entry.end_token] if entry.end_token else [])


def _get_end_ids(entry: Tokenize, engines: Engines) -> TokenIds:
    """Return the ids to append to each row, in the narrowest type that holds every id of the vocabulary."""
    dtype = np.min_scalar_type(engines.max_token_id) if engines.max_token_id < 2**16 else np.dtype(np.int32)
    if entry.end_token is None:
        return np.zeros(0, dtype)
    token_id = engines.get_token_id(entry.end_token)
    if token_id is None:
        added_tokens = parse_definition(entry.tokenizer, read_definition(entry.tokenizer))["added_tokens"]
        suggestion = format_suggestion(entry.end_token, [token["content"] for token in added_tokens])
        raise UsageError(f'{entry.tokenizer} has no token "{entry.end_token}". {suggestion}')
    return np.array([token_id], dtype)


def _group_texts(lengths: Iterable[int]) -> Iterable[range]:
    return group_by_size((length + _OVERHEAD_PER_TEXT for length in lengths), _MAX_TEXT_LENGTH_PER_CALL)


def _build_list_array(rows: Sequence[TokenIds], end_ids: TokenIds) -> pa.Array:
    """Return each of `rows` followed by `end_ids`, in the type of `end_ids`."""
    parts = [part for row in rows for part in (row, end_ids)] if len(end_ids) else rows
    offsets = compute_prefix_sums([len(row) + len(end_ids) for row in rows])
    ids = np.concatenate(parts, dtype=end_ids.dtype, casting="unsafe")
    return pa.ListArray.from_arrays(offsets.astype(np.int32), ids)
