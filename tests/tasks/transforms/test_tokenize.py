"""Tokenising at ingest."""

import json

import pyarrow as pa
import pytest

from shardmill.errors import UsageError
from shardmill.tasks.transforms.fingerprint import compute_fingerprint
from shardmill.tasks.transforms.tokens.files import read_definition
from tests.tasks.row_processing import get_kept_rows, get_rejected_positions, make_settings, process_rows
from tests.tasks.transforms.tokens.sample_tokenizers import (
    encode_with_library,
    make_added_token,
    make_definition,
    save_tokenizer,
)

pytestmark = pytest.mark.integration

GPT2 = "openai-community/gpt2"


def write_word_tokenizer(path, size):
    model = {"type": "WordLevel", "vocab": {f"w{index}": index for index in range(size)}, "unk_token": "w0"}
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {
        "strategy": {"Fixed": 8},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "w0",
    }
    parts = {"pre_tokenizer": {"type": "Whitespace"}, "truncation": truncation, "padding": padding}
    path.write_text(json.dumps(make_definition(model, **parts)))
    return str(path)


def load_published_definition(name):
    return json.loads(read_definition(name))


def test_ids_match_the_library():
    texts = ["Hello world", "", "naïve 日本語 🙂\n", "word " * 120_000, "the end"]
    result = process_rows(
        {"text": texts}, tokenize={"tokenizer": GPT2, "end_token": "<|endoftext|>"}, keep="tokens"
    )
    assert get_kept_rows(result) == [
        {"tokens": [*ids, 50256]} for ids in encode_with_library(load_published_definition(GPT2), texts)
    ]
    assert get_kept_rows(result)[0]["tokens"] == [15496, 995, 50256]
    assert result.batches[0].schema.types == [pa.list_(pa.uint16())]


@pytest.mark.parametrize(
    ("size", "expected_type"), [(256, pa.uint8()), (257, pa.uint16()), (2**16 + 1, pa.int32())]
)
def test_ids_have_the_narrowest_type_without_truncation_or_padding(tmp_path, size, expected_type):
    result = process_rows(
        {"text": [f"w1 w2 w{size - 1}"]}, tokenize=write_word_tokenizer(tmp_path / "t.json", size)
    )
    assert result.batches[0]["tokens"].equals(pa.array([[1, 2, size - 1]], pa.list_(expected_type)))


def test_row_without_text_is_rejected_and_rules_apply_to_tokens(tmp_path):
    rows = [{"txt": "w1 w2"}, {"txt": None}, {"txt": 7}, {"txt": "w1"}]
    tokenize = {"tokenizer": write_word_tokenizer(tmp_path / "t.json", 9), "column": "txt", "to": "ids"}
    result = process_rows(rows, tokenize=tokenize, columns={"ids": {"min_length": 2}})
    assert (get_kept_rows(result), get_rejected_positions(result)) == (
        [{"txt": "w1 w2", "ids": [1, 2]}],
        [2, 3, 4],
    )


def test_fingerprint_covers_the_tokenizer_content_and_not_its_path(tmp_path):
    def compute_tokenizer_fingerprint(name, size):
        return compute_fingerprint(make_settings(tokenize=write_word_tokenizer(tmp_path / name, size)))

    assert (
        compute_tokenizer_fingerprint("a.json", 5)
        == compute_tokenizer_fingerprint("b.json", 5)
        != compute_tokenizer_fingerprint("a.json", 6)
    )


def test_invalid_tokenizer_or_end_token_raises_usage_error(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(UsageError, match=r"is not a valid tokenizer\.json"):
        process_rows({"text": ["a"]}, tokenize=str(tmp_path))
    with pytest.raises(UsageError, match="Cannot read the tokenizer"):
        process_rows({"text": ["a"]}, tokenize=str(tmp_path / "missing.json"))
    with pytest.raises(UsageError, match=r'Did you mean "<\|endoftext\|>"'):
        process_rows({"text": ["a"]}, tokenize={"tokenizer": GPT2, "end_token": "<endoftext>"})


@pytest.mark.parametrize(
    ("name", "special"),
    [(GPT2, "<|endoftext|>"), ("google-t5/t5-small", "</s>"), ("google-bert/bert-base-cased", "[SEP]")],
)
def test_special_token_string_is_encoded_as_text_by_default(name, special):
    definition = load_published_definition(name)
    texts = [f"one {special} two{special}", "A plain text."]
    [control_id] = [token["id"] for token in definition["added_tokens"] if token["content"] == special]
    parsed_ids = [[*ids, control_id] for ids in encode_with_library(definition, texts)]

    def encode_texts(**settings):
        result = process_rows({"text": texts}, tokenize={"tokenizer": name, "end_token": special, **settings})
        return [row["tokens"] for row in get_kept_rows(result)]

    ids_with_token_string, plain_ids = encode_texts()
    assert plain_ids == parsed_ids[1]
    assert ids_with_token_string.count(control_id) == plain_ids.count(control_id)
    assert encode_texts(parse_special_tokens=True) == parsed_ids


def test_end_token_string_is_encoded_as_text_even_if_not_special(tmp_path):
    definition = load_published_definition(GPT2)
    [text_ids] = encode_with_library(definition, ["a<doc>b"])
    definition["added_tokens"].append(make_added_token("<doc>", id=50257))
    path = save_tokenizer(tmp_path, definition)
    result = process_rows({"text": ["a<doc>b"]}, tokenize={"tokenizer": path, "end_token": "<doc>"})
    assert get_kept_rows(result)[0]["tokens"] == [*text_ids, 50257]
