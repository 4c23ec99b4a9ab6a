"""Every engine gives the ids of `tokenizers`.

To verify a new release of gigatoken, run this file with SHARDMILL_REPEAT_COUNT=50000.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from shardmill.tasks.conversion.batch_processor import BatchProcessor
from shardmill.tasks.progress import Observer
from shardmill.tasks.transforms.tokens import byte_level
from shardmill.tasks.transforms.tokens.byte_level import ALPHABET, PATTERNS, ByteLevelEngine
from shardmill.tasks.transforms.tokens.files import read_definition
from shardmill.tasks.transforms.tokens.reference import ReferenceEngine
from tests.support.effort import get_repeat_count
from tests.support.ingestion import read_rows
from tests.support.shards import write_jsonl
from tests.tasks.row_processing import make_rows, make_settings
from tests.tasks.transforms.tokens.sample_tokenizers import (
    IS_1,
    encode_with_library,
    generate_edge_case_texts,
    make_added_token,
    make_bpe,
    make_split_pre_tokenizer,
    make_unigram,
    make_word_piece,
    save_tokenizer,
)

pytestmark = pytest.mark.integration

TEXT_COUNT = get_repeat_count(600, 4000)
SPECIAL = [make_added_token(token, special=True) for token in ("<unk>", "<s>", "</s>")]
PLAIN = [*SPECIAL, make_added_token("<|end|>", special=True, normalized=True), make_added_token("<doc>")]
SPACES = [make_added_token(" " * size, normalized=True) for size in (2, 3, 4)]
IRREGULAR = [
    make_added_token("<mask>", lstrip=True),
    make_added_token("<tail>", rstrip=True),
    make_added_token("word", single_word=True),
]
OVERLAPPING = [
    make_added_token("the ", normalized=True),
    make_added_token(" the"),
    make_added_token("42"),
    make_added_token("n't", normalized=True),
]
DIGITS = make_split_pre_tokenizer({"type": "Digits", "individual_digits": True})
POST_PROCESSOR = {"type": "RobertaProcessing", "cls": ["<s>", 5], "sep": ["</s>", 6], "trim_offsets": True}

GIGATOKEN_DEFINITIONS = {
    "gpt2": lambda: make_bpe(PLAIN),
    "digits": lambda: make_bpe(PLAIN, without=ALPHABET[4], pre_tokenizer=DIGITS),
    "nfc": lambda: make_bpe(PLAIN + SPACES, normalizer={"type": "NFC"}),
    "irregular": lambda: make_bpe(
        PLAIN + IRREGULAR, post_processor=POST_PROCESSOR | {"add_prefix_space": False}
    ),
    "overlapping": lambda: make_bpe(PLAIN + OVERLAPPING + SPACES, pre_tokenizer=DIGITS),
    "whole words": lambda: make_bpe(
        PLAIN, model={"ignore_merges": True}, pre_tokenizer=make_split_pre_tokenizer(PATTERNS["llama3"])
    ),
    **{
        name: lambda name=name: make_bpe(PLAIN, pre_tokenizer=make_split_pre_tokenizer(PATTERNS[name]))
        for name in PATTERNS
    },
}
UNSUPPORTED_DEFINITIONS = {
    "another pattern": lambda: make_bpe(PLAIN, pre_tokenizer=make_split_pre_tokenizer(r"\p{L}{1,3}")),
    "lower case": lambda: make_bpe(PLAIN, normalizer={"type": "Lowercase"}),
    "word piece": lambda: make_word_piece(SPECIAL),
    "unigram": lambda: make_unigram(SPECIAL),
}
PUBLISHED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]

requires_tokenizers_0 = pytest.mark.skipif(IS_1, reason="tokenizers 1.x works alone")


def encode_texts(texts, tokenizer, use_second_engine=True, **settings):
    processor = BatchProcessor(
        make_settings(tokenize={"tokenizer": tokenizer, **settings}), use_second_engine=use_second_engine
    )
    [batch] = processor(make_rows({"text": texts})).batches
    return batch["tokens"].to_pylist()


def find_mismatched_texts(texts, actual_rows, expected_rows):
    rows = zip(texts, actual_rows, expected_rows, strict=True)
    return sorted((text for text, actual, expected in rows if actual != expected), key=len)


@pytest.fixture
def reference_texts(monkeypatch):
    """Every text that `tokenizers` encodes."""
    recorded_texts = []
    encode = ReferenceEngine.encode

    def record_and_encode(self, texts, **options):
        recorded_texts.extend(texts)
        return encode(self, texts, **options)

    monkeypatch.setattr(ReferenceEngine, "encode", record_and_encode)
    return recorded_texts


@pytest.mark.parametrize("name", [*GIGATOKEN_DEFINITIONS, *UNSUPPORTED_DEFINITIONS, *PUBLISHED])
def test_edge_case_texts_match_the_library(tmp_path, name):
    tokenizer = (
        name
        if name in PUBLISHED
        else save_tokenizer(tmp_path, (GIGATOKEN_DEFINITIONS | UNSUPPORTED_DEFINITIONS)[name]())
    )
    definition = json.loads(read_definition(tokenizer))
    texts = generate_edge_case_texts(name, TEXT_COUNT)
    texts += [" ".join(texts[start : start + 200]) for start in range(0, len(texts), 200)]
    texts += [atom * 2000 + end for atom in (" ", "\n", " \n", "1", "a", "日") for end in ("", "1", "a")]
    for parse in (True, False):
        if name == "unigram" and not parse:  # The library would find these in the model's own vocabulary.
            texts = [text for text in texts if not any(token["content"] in text for token in SPECIAL)]
        expected = encode_with_library(definition, texts, parse)
        for use_second_engine in (True, False):
            actual = encode_texts(texts, tokenizer, use_second_engine, parse_special_tokens=parse)
            assert find_mismatched_texts(texts, actual, expected)[:3] == []


@requires_tokenizers_0
@pytest.mark.parametrize("name", [*GIGATOKEN_DEFINITIONS, *PUBLISHED])
def test_library_encodes_only_samples_and_segments_with_unsupported_characters(
    tmp_path, name, reference_texts
):
    tokenizer = name if name in PUBLISHED else save_tokenizer(tmp_path, GIGATOKEN_DEFINITIONS[name]())
    ordinary_text = "In 2024 a caf\xe9 of 40 m\xb2 sold \U0001f642 for less.\n" * 2000
    texts = [ordinary_text] * 20
    if name not in ("irregular", "overlapping"):  # Their added tokens prevent splitting a text.
        texts.append(f"{ordinary_text}\x04\u088f{ordinary_text}")
    encode_texts(texts, tokenizer)
    assert 2000 < sum(map(len, reference_texts)) < 10_000


@pytest.mark.parametrize("make_tokenizer", [make_bpe, make_word_piece, make_unigram])
def test_text_never_produces_a_special_token_or_the_end_token(tmp_path, make_tokenizer):
    definition = make_tokenizer([*SPECIAL[1:], make_added_token("<doc>")])
    if make_tokenizer is make_word_piece:
        definition |= {"pre_tokenizer": {"type": "WhitespaceSplit"}, "post_processor": None}
    control_ids = [token["id"] for token in definition["added_tokens"]]
    [ids] = encode_texts(["a <s> b </s> <doc> c"], save_tokenizer(tmp_path, definition), end_token="<doc>")
    assert [token_id for token_id in ids if token_id in control_ids] == [ids[-1]] == control_ids[-1:]


def test_merges_never_produce_a_special_token(tmp_path):
    definition = make_bpe()
    token, token_id = next(
        item for item in definition["model"]["vocab"].items() if item[0][1:].isalpha() and item[0].isascii()
    )
    assert encode_with_library(definition, [token]) == [[token_id]]
    tokenizer = save_tokenizer(tmp_path, make_bpe([make_added_token(token, special=True)]))
    assert token_id not in encode_texts([token], tokenizer)[0]


def test_ids_are_unchanged_without_gigatoken_and_after_its_reload(tmp_path, monkeypatch):
    texts = generate_edge_case_texts(1, 50)
    expected = encode_with_library(make_bpe(), texts)
    monkeypatch.setattr(byte_level, "_RELOAD_INTERVAL_TOKENS", 10)
    assert encode_texts(texts, save_tokenizer(tmp_path / "a", make_bpe())) == expected
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    assert encode_texts(texts, save_tokenizer(tmp_path / "b", make_bpe())) == expected


def test_threads_can_share_a_tokenizer(tmp_path):
    tokenizer = save_tokenizer(tmp_path, GIGATOKEN_DEFINITIONS["digits"]())
    groups = [generate_edge_case_texts(seed, 300) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda texts: encode_texts(texts, tokenizer), groups))
    assert actual == [
        encode_with_library(GIGATOKEN_DEFINITIONS["digits"](), texts, parse=False) for texts in groups
    ]


@pytest.mark.skipif(not IS_1, reason="tokenizers 0.x reads the variable itself")
def test_library_uses_the_worker_thread_count(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "3")
    encode_texts(["a"], save_tokenizer(tmp_path, make_bpe()))
    assert tokenizers.get_max_threads() == 3


@requires_tokenizers_0
def test_engine_mismatch_reconverts_every_source_with_the_library(ingest, tmp_path, monkeypatch):
    """The first source's wrong ids lie outside its sample. It is the larger, so it is converted first."""
    sources = {"a": ["fine " * 3000, "the wrong one"], "b": ["the wrong one"]}
    for name, texts in sources.items():
        write_jsonl(tmp_path / f"raw/{name}.jsonl", [{"text": text} for text in texts])
    encode = ByteLevelEngine.encode
    warnings = []
    observer = Observer()
    observer.warn = warnings.append
    monkeypatch.setattr(
        ByteLevelEngine,
        "encode",
        lambda self, texts, non_ascii: encode(
            self, [text.replace("wrong", "other") for text in texts], non_ascii
        ),
    )
    tokenizer = save_tokenizer(tmp_path / "tokenizer", make_bpe())
    ingest(tmp_path / "raw", to=tmp_path / "data", tokenize=tokenizer, observer=observer)
    rows = read_rows(tmp_path / "data")
    assert [row["tokens"] for row in rows] == encode_with_library(make_bpe(), [*sources["a"], *sources["b"]])
    assert ["gigatoken and tokenizers give different ids" in warning for warning in warnings] == [True]
