"""Small tokenizers, trained here because `tokenizers` 1.x has no trainers, and edge-case texts."""

import json
import math
import random
import re
import string
from collections import Counter
from functools import cache
from itertools import pairwise

import tokenizers

from shardmill.tasks.transforms.tokens.byte_level import ALPHABET

IS_1 = hasattr(tokenizers.Tokenizer, "compile")

_WORDS = """
the of and in model Token HTTPServer camelCase don't I'LL we'Ve it's 'd x'\u017f user assistant
0 7 42 2024 3.14 1,000 \xb2 \xbd \u0663\u0664 \u2167 \u3007 \U0001d7d8 \U00011de0
. , ! ? ' " - _ / // ( ) < > | <| |> == ## \u2581 \u2026 \u2019 \xab
caf\xe9 cafe\u0301 \u212b \u0130 \xdf \u01c5 \u02b0 \ufb01 \u0301 \u0323\u0307 \u1112\u1161\u11ab
日本語 。 한국 привет سلام हिन्दी ไทย \U0001f642 \U0001f469\u200d\U0001f52c \U0001fae8
\u088f \ua7ce \U000323b0 \U00010d50 \u1acf \ue000 \ufffd \uffff \U0010ffff \ufeff \u200b \xad
<s> </s> <unk> <|end|> <doc> <mask> <tail> word
"""
ATOMS = [
    *_WORDS.split(),
    *"\0\x04\x1b\x1c\x1f\x7f\x85\xa0\u1680\u180e\u2003\u2028\u3000\t\x0b\x0c\r\n\n\n      ",
    *["\r\n", "\n\n", "  ", "    ", " \n", " a", " the"],
]


def generate_edge_case_texts(seed, count, atoms=ATOMS):
    rng = random.Random(seed)

    def draw_atom():
        if rng.random() < 0.02:
            return chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)]))
        return rng.choice(atoms) * rng.choices([1, 2, 3, rng.randrange(70), 300], [800, 60, 30, 15, 1])[0]

    return ["".join(draw_atom() for _ in range(rng.choice([0, 1, 2, 3, 5, 10, 40]))) for _ in range(count)]


def make_added_token(content, **flags):
    default_flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return {"content": content, **default_flags, **flags}


def make_byte_level_step(regex=True):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": regex}


def make_split_pre_tokenizer(step):
    if isinstance(step, dict):
        return {"type": "Sequence", "pretokenizers": [step, make_byte_level_step()]}
    split = {"type": "Split", "pattern": {"Regex": step}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, make_byte_level_step(regex=False)]}


def make_definition(model, tokens=(), **parts):
    vocabulary = model["vocab"]
    if isinstance(vocabulary, dict):
        ids = dict(vocabulary)
    else:
        ids = {subword: index for index, (subword, _) in enumerate(vocabulary)}
    tokens = [{"id": ids.setdefault(token["content"], len(ids)), **token} for token in tokens]
    defaults = dict.fromkeys(
        ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    )
    return {"version": "1.0", **defaults, "added_tokens": tokens, "model": model, **parts}


def _generate_training_texts():
    return generate_edge_case_texts(
        0, 150, [atom for atom in ATOMS if "\x04" not in atom and not re.fullmatch("<.+>", atom)]
    )


@cache
def _train_merges():
    """Trained on unsplit text, so that a word that is split at the wrong offset gives other ids."""
    words = [[ALPHABET[byte] for byte in text.encode()[:60]] for text in _generate_training_texts()]
    merges = {}
    for _ in range(12):  # Many pairs in each round, which is quick and good enough.
        counts = Counter(pair for word in words for pair in pairwise(word) if ALPHABET[4] not in pair)
        for (left, right), _ in counts.most_common(70):
            merges.setdefault(left + right, [left, right])
        words = [_apply_merges(word, merges) for word in words]
    return merges


def _apply_merges(word, merges):
    merged = []
    for subword in word:
        if merged and merges.get(merged[-1] + subword) == [merged[-1], subword]:
            merged[-1] += subword
        else:
            merged.append(subword)
    return merged


def make_bpe(tokens=(), without="", model=None, **parts):
    subwords = [*(character for character in ALPHABET if character not in without), *_train_merges()]
    vocabulary = {subword: index for index, subword in enumerate(subwords)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": list(_train_merges().values()), **(model or {})}
    return make_definition(model, tokens, **{"pre_tokenizer": make_byte_level_step(), **parts})


def _count_subwords(space):
    text = space.join(_generate_training_texts()).replace(" ", space)
    counts = Counter(text[index : index + size] for size in (1, 2, 3) for index in range(len(text) - size))
    return [(subword, count) for subword, count in counts.most_common(900) if subword.isprintable()]


def make_word_piece(tokens=()):
    subwords = [subword for subword, _ in _count_subwords(" ") if " " not in subword]
    subwords = dict.fromkeys(["<unk>", "<s>", "</s>", *subwords, *(f"##{subword}" for subword in subwords)])
    model = {
        "type": "WordPiece",
        "vocab": {subword: index for index, subword in enumerate(subwords)},
        "unk_token": "<unk>",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    normalizer_options = {
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": None,
        "lowercase": True,
    }
    return make_definition(
        model,
        tokens,
        normalizer={"type": "BertNormalizer", **normalizer_options},
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor={"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]},
    )


def make_unigram(tokens=()):
    counts = dict.fromkeys(f"{string.printable}\xf6", 1) | dict(_count_subwords("\u2581"))
    scored = [[subword, math.log(count / 1e5)] for subword, count in counts.items()]
    model = {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0.0], ["<s>", 0.0], ["</s>", 0.0], *scored]}
    metaspace = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "first", "split": True}
    return make_definition(model, tokens, normalizer={"type": "NFKC"}, pre_tokenizer=metaspace)


def save_tokenizer(directory, definition, **config):
    directory.mkdir(exist_ok=True)
    (directory / "tokenizer.json").write_text(json.dumps(definition))
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return str(directory)


def encode_with_library(definition, texts, parse=True):
    """Return the ids from `tokenizers`, through its public interface."""
    model = tokenizers.Tokenizer.from_str(json.dumps(definition))
    if IS_1:
        return [
            encoding.ids for encoding in model.compile().encode_batch(texts, encode_special_tokens=not parse)
        ]
    model.encode_special_tokens = not parse
    return [encoding.ids for encoding in model.encode_batch_fast(texts)]
