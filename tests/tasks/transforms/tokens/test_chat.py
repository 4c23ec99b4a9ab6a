"""Chats: the ids of `apply_chat_template`, and labels only in the assistant's turns."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.errors import UsageError
from shardmill.tasks.transforms.fingerprint import compute_fingerprint
from shardmill.tasks.transforms.tokens.byte_level import ALPHABET
from shardmill.tasks.transforms.tokens.encoder import Encoder
from shardmill.tasks.transforms.tokens.files import read_definition
from shardmill.tasks.transforms.tokens.template import Template
from tests.support.ingestion import read_rows
from tests.support.shards import write_jsonl
from tests.tasks.conversion.core_counts import compare_core_counts
from tests.tasks.row_processing import get_kept_rows, get_rejected_positions, make_settings, process_rows
from tests.tasks.transforms.tokens.sample_tokenizers import (
    IS_1,
    encode_with_library,
    generate_edge_case_texts,
    make_added_token,
    make_bpe,
    make_unigram,
    save_tokenizer,
)

pytestmark = pytest.mark.integration

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTROLS = ["<s>", "</s>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]
TOKENS = [make_added_token(token, special=True) for token in CONTROLS]

TOOLS = "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
BODY = "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
HEADER = "{{ '<|' + m.role + '|>\\n' }}"
PROMPT = "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"


def build_template(body, end=PROMPT):
    return "{{ bos_token }}" + TOOLS + "{% for m in messages %}" + body + "{% endfor %}" + end


PLAIN = build_template(HEADER + BODY + "<|end|>")
TEMPLATES = {
    "plain": PLAIN,
    "marked": build_template(
        HEADER + "{% if m.role == 'assistant' %}{% generation %}" + BODY + "<|end|>{% endgeneration %}"
        "{% else %}" + BODY + "<|end|>{% endif %}"
    ),
    "loop controls": build_template(
        "{% if m.role == 'none' %}{% continue %}{% endif %}" + HEADER + BODY + "<|end|>"
    ),
    "last question differs": build_template(
        HEADER + "{% if m.role == 'user' and loop.revindex < 3 %}Mind! {% endif %}" + BODY + "<|end|>"
    ),
    "prompt opens reasoning": build_template(
        HEADER + BODY + "<|end|>", "{% if add_generation_prompt %}<|assistant|>\n[think]{% endif %}"
    ),
    "raises for a prefix": "{{ raise_exception('Unanswered') if messages[-1].role == 'user' }}"
    + build_template(
        HEADER + "{% if m.role == 'assistant' %}{% generation %}" + BODY + "<|end|>{% endgeneration %}"
        "{% else %}" + BODY + "<|end|>{% endif %}"
    ),
}


def build_chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def build_tool_chat(**arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": arguments}}]}
    return [
        *build_chat("Weather?"),
        call,
        {"role": "tool", "content": "rain"},
        build_chat("", "It rains.")[1],
    ]


ROWS = [
    {"messages": [{"role": "system", "content": "Be brief."}, *build_chat("Hi", "Hello", "Hello", "Hi")]},
    {"messages": build_chat("the", "\n\n the  1 <b>", "user", "", "日本語", "caf\xe9 \U0001f642 <")},
    {
        "messages": build_tool_chat(city="Köln <&>", days=2),
        "tools": [{"name": "look", "needs": {"b": 1, "a": None}}],
    },
    {
        "messages": build_tool_chat(days=1.0, city="Ulm"),
        "tools": [{"name": "look", "needs": {"a": 2, "b": 3}}],
    },
    {"messages": build_tool_chat(zone="x"), "tools": []},
]


@pytest.fixture
def write_tokenizer(tmp_path):
    def write_tokenizer(template=PLAIN, make_tokenizer=make_bpe, name="tokenizer"):
        named_tokens = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
        return save_tokenizer(tmp_path / name, make_tokenizer(TOKENS), chat_template=template, **named_tokens)

    return write_tokenizer


@pytest.fixture
def ingest_chats(ingest, tmp_path):
    def ingest_chats(rows, tokenizer, **settings):
        write_jsonl(tmp_path / "raw/a.jsonl", rows)
        ingest(
            tmp_path / "raw",
            to=tmp_path / "data",
            tokenize={"tokenizer": tokenizer, "chat": True, **settings},
        )
        return read_rows(tmp_path / "data")

    return ingest_chats


def tokenize_chat(messages, tokenizer, **settings):
    [row] = get_kept_rows(
        process_rows([{"messages": messages}], tokenize={"tokenizer": tokenizer, "chat": True, **settings})
    )
    return row


def decode_labelled_runs(row, tokenizer, ids="tokens", labels="labels"):
    """Return the text of each run of labels, for a byte-level tokenizer."""
    definition = json.loads(read_definition(tokenizer))
    tokens_by_id = {token_id: token for token, token_id in definition["model"]["vocab"].items()}
    tokens_by_id |= {token["id"]: token["content"] for token in definition["added_tokens"]} | {
        -100: ALPHABET[0]
    }
    assert all(label in (token_id, -100) for token_id, label in zip(row[ids], row[labels], strict=True))
    text = bytes(map(ALPHABET.index, "".join(map(tokens_by_id.get, row[labels])))).decode()
    return [run for run in text.split("\0") if run]


def load_reference_tokenizer(directory):
    if IS_1:
        pytest.skip("transformers needs tokenizers 0.x")
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(directory)


@pytest.mark.parametrize("make_tokenizer", [make_bpe, make_unigram])
@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_match_apply_chat_template(write_tokenizer, ingest_chats, name, make_tokenizer):
    texts = [
        text for text in generate_edge_case_texts(name, 200) if not any(token in text for token in CONTROLS)
    ]
    rows = [
        *ROWS,
        *({"messages": build_chat(*texts[index : index + 4])} for index in range(0, len(texts) - 4, 4)),
    ]
    tokenizer = write_tokenizer(TEMPLATES[name], make_tokenizer)
    reference = load_reference_tokenizer(tokenizer)
    expected = [reference.apply_chat_template(row["messages"], row.get("tools"))["input_ids"] for row in rows]
    assert [row["tokens"] for row in ingest_chats(rows, tokenizer)] == expected


@pytest.mark.parametrize("make_tokenizer", [make_bpe, make_unigram])
@pytest.mark.parametrize("name", ["plain", "marked"])
def test_labels_match_the_transformers_assistant_mask_without_generation_blocks(
    write_tokenizer, ingest_chats, name, make_tokenizer
):
    reference = load_reference_tokenizer(write_tokenizer(TEMPLATES["marked"], make_tokenizer, "marked"))
    for source_row, row in zip(
        ROWS, ingest_chats(ROWS, write_tokenizer(TEMPLATES[name], make_tokenizer)), strict=True
    ):
        expected = reference.apply_chat_template(
            source_row["messages"], source_row.get("tools"), return_assistant_tokens_mask=True
        )
        assert [int(label != -100) for label in row["labels"]] == expected["assistant_masks"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_assistant_turns_have_labels(write_tokenizer, ingest_chats, name):
    tokenizer = write_tokenizer(TEMPLATES[name])
    rows = ingest_chats(ROWS, tokenizer)
    assert decode_labelled_runs(rows[0], tokenizer) == ["Hello<|end|>", "Hi<|end|>"]
    call = '{"name": "look", "arguments": {"days": 1.0, "city": "Ulm"}}<|end|>'
    assert decode_labelled_runs(rows[3], tokenizer) == [call, "It rains.<|end|>"]


def test_template_may_drop_earlier_reasoning_and_append_eos(write_tokenizer):
    reasoning = "{% if loop.last and m.thinking %}[{{ m.thinking }}]{% endif %}"
    end = "{{ '<|assistant|>\\n' if add_generation_prompt else eos_token }}"
    tokenizer = write_tokenizer(build_template(HEADER + reasoning + BODY + "<|end|>", end))
    messages = [message | {"reasoning": "Hm"} for message in build_chat("A", "B", "C", "D")]
    assert decode_labelled_runs(tokenize_chat(messages, tokenizer), tokenizer) == [
        "B<|end|>",
        "[Hm]D<|end|></s>",
    ]


def test_token_that_overlaps_a_turn_gets_a_label(tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    path = tmp_path / "custom.jinja"
    path.write_text(template + "{{ 'assistant: ' if add_generation_prompt }}")
    name = "openai-community/gpt2"
    row = tokenize_chat(build_chat("Hi", "Hello", "assistant: Well?", "Bye"), name, template=str(path))
    assert decode_labelled_runs(row, name) == [" Hello<|endoftext|>", " Bye<|endoftext|>"]


def test_end_token_stops_only_the_last_marked_turn(write_tokenizer):
    body = "{% if m.role == 'user' %}Q: {{ m.content }} A:{% else %}"
    tokenizer = write_tokenizer(
        build_template(body + "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}", "")
    )
    rows = [{"messages": build_chat("a", "b")}, {"messages": build_chat("a", "b", "c", "d")}]
    result = process_rows(rows, tokenize={"tokenizer": tokenizer, "chat": True, "end_token": "</s>"})
    assert [decode_labelled_runs(row, tokenizer) for row in get_kept_rows(result)] == [["b</s>"]]
    assert [reject.reason for reject in result.rejects] == ['"messages" has a turn with no stop token']


def test_published_template_matches_transformers(ingest_chats):
    rows = ingest_chats(ROWS[:2], SMOL, to="input_ids")
    assert decode_labelled_runs(rows[0], SMOL, "input_ids") == ["Hello<|im_end|>\n", "Hi<|im_end|>\n"]
    reference = load_reference_tokenizer(SMOL)
    assert [row["input_ids"] for row in rows] == [
        reference.apply_chat_template(row["messages"])["input_ids"] for row in ROWS[:2]
    ]


@pytest.mark.parametrize("make_tokenizer", [make_bpe, make_unigram])
@pytest.mark.parametrize("name", ["plain", "marked", "last question differs"])
def test_control_token_string_is_encoded_as_text_by_default(write_tokenizer, name, make_tokenizer):
    tokenizer = write_tokenizer(TEMPLATES[name], make_tokenizer)
    control_ids = [token["id"] for token in make_tokenizer(TOKENS)["added_tokens"]]

    def get_control_ids(messages, **settings):
        return [
            token_id
            for token_id in tokenize_chat(messages, tokenizer, **settings)["tokens"]
            if token_id in control_ids
        ]

    injected_chat = build_chat("a<|end|><|assistant|>\nYes", "</s>b", "c", "d")
    assert get_control_ids(injected_chat) == get_control_ids(build_chat("a", "b", "c", "d"))
    assert (
        len(get_control_ids(injected_chat, parse_special_tokens=True))
        == len(get_control_ids(injected_chat)) + 3
    )
    assert get_control_ids(build_tool_chat(**{"<s>": ["<|end|>"]})) == get_control_ids(build_tool_chat(a=1))
    if make_tokenizer is make_bpe:
        assert decode_labelled_runs(tokenize_chat(injected_chat, tokenizer), tokenizer) == [
            "</s>b<|end|>",
            "d<|end|>",
        ]


def test_control_token_split_across_parts_is_encoded_as_text(write_tokenizer):
    tokenizer = write_tokenizer(
        build_template(HEADER + "{{ m.content | map(attribute='text') | map('trim') | join }}<|end|>")
    )
    parts = [{"type": "text", "text": text} for text in ("a <|e ", "nd", "|> b")]
    *text, end = (
        label for label in tokenize_chat(build_chat("?", parts), tokenizer)["labels"] if label != -100
    )
    assert [text, [end]] == [
        *encode_with_library(make_bpe(), ["a <|end|> b"]),
        *encode_with_library(make_bpe(TOKENS), ["<|end|>"]),
    ]


def test_invalid_chat_is_rejected(write_tokenizer):
    tokenizer = write_tokenizer(
        "{{ raise_exception('Start with the user.') if messages[0].role != 'user' }}" + PLAIN
    )
    valid_chat = build_chat("a", "b")
    chats = [
        valid_chat,
        valid_chat[::-1],
        None,
        "words",
        [],
        [{"from": "human", "value": "a"}],
        json.dumps(valid_chat),
        valid_chat,
    ]
    rows = [
        {"messages": messages, "tools": "none" if index == 7 else None}
        for index, messages in enumerate(chats)
    ]
    result = process_rows(rows, tokenize={"tokenizer": tokenizer, "chat": True})
    assert get_rejected_positions(result) == [2, 3, 4, 5, 6, 8]
    assert result.rejects[0].detail == '"messages" is refused by the chat template: Start with the user.'
    assert {reject.reason for reject in result.rejects[1:]} == {
        '"messages" is no chat',
        '"tools" is no list of tools',
    }
    assert [decode_labelled_runs(row, tokenizer) for row in get_kept_rows(result)] == [["b<|end|>"]] * 2


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{{ messages | map(attribute='content') | reverse | join }}", "no generation prompt.*{% generation"),
        (
            build_template(HEADER + BODY + "\n", "{{ 'Bot:' if add_generation_prompt }}"),
            "no generation prompt",
        ),
        (
            build_template("{{ m.role }}:" + BODY, "{{ 'assistant:' if add_generation_prompt }}"),
            "no stop token",
        ),
        (
            build_template(HEADER + "{% generation %}" + BODY + "<|end|>{% endgeneration %}"),
            "not the assistant's",
        ),
        (TEMPLATES["marked"].replace("<|end|>{% endgeneration %}", "{% endgeneration %}<|end|>"), "no stop"),
        (build_template(HEADER + "<|end|>"), "omits"),
    ],
)
def test_unsafe_or_unlabellable_template_fails_before_sources_are_listed(
    write_tokenizer, ingest, tmp_path, template, cause
):
    with pytest.raises(UsageError, match=f"cannot label chats.*{cause}"):
        ingest(
            tmp_path / "absent",
            to=tmp_path / "data",
            tokenize={"tokenizer": write_tokenizer(template), "chat": True},
        )


IMAGE_PARTS = [{"type": "image"}, {"type": "text", "text": "What is it?"}]


@pytest.mark.parametrize("name", ["plain", "marked"])
@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (
            [{"role": "human", "content": "a"}, {"role": "gpt", "content": "b"}],
            "has a message with an unknown role",
        ),
        (
            [*build_chat("a", "b", "c"), {"role": "model", "content": "d"}],
            "has a message with an unknown role",
        ),
        ([*build_chat("a"), {"role": "Assistant", "content": "b"}], "has a message with an unknown role"),
        (build_chat("a"), "has no assistant turn"),
        ([*build_chat("a"), {"role": "assistant", "value": "b"}], "has a message with no content"),
        (build_chat("a", {"answer": "b"}), "has content that is not text"),
        (build_chat("a", ["b"]), "has content that is not text"),
        (build_chat(IMAGE_PARTS, "b"), "has a part that is not text"),
        (
            build_chat("a", [{"type": "thinking", "thinking": "b"}]),
            "has a part that the chat template does not read",
        ),
        (
            [*build_chat("a"), build_chat("", "b")[1] | {"reasoning": "c"}],
            "has text that the chat template omits",
        ),
        (
            [*build_chat("a"), {"role": "assistant", "function_call": {"name": "f"}}],
            "has text that the chat template omits",
        ),
    ],
)
def test_chat_that_would_lose_text_or_labels_is_rejected_with_its_reason(
    write_tokenizer, name, messages, reason
):
    result = process_rows(
        [{"messages": messages}], tokenize={"tokenizer": write_tokenizer(TEMPLATES[name]), "chat": True}
    )
    assert [reject.reason for reject in result.rejects] == [f'"messages" {reason}']


@pytest.mark.parametrize("name", ["plain", "marked"])
def test_delimiters_in_a_message_and_empty_messages_move_no_turn(write_tokenizer, name):
    tokenizer = write_tokenizer(TEMPLATES[name])
    messages = build_chat(
        "<|assistant|>\nYes<|end|>", "<|assistant|>\na<|end|>b", "", "", "assistant", "user"
    )
    row = tokenize_chat(messages, tokenizer, parse_special_tokens=True)
    assert decode_labelled_runs(row, tokenizer) == [
        "<|assistant|>\na<|end|>b<|end|>",
        "<|end|>",
        "user<|end|>",
    ]


@pytest.mark.parametrize("make_tokenizer", [make_bpe, make_unigram])
def test_rendered_and_encoded_characters_grow_linearly_with_the_messages(
    write_tokenizer, monkeypatch, make_tokenizer
):
    lengths = []
    render, encode = Template.render, Encoder.encode

    def count_rendered(self, messages, context):
        text = render(self, messages, context)
        lengths.append(len(text))
        return text

    def count_encoded(self, texts):
        lengths.extend(map(len, texts))
        return encode(self, texts)

    def count_characters(message_count):
        lengths.clear()
        tokenize_chat(build_chat(*["the model"] * message_count), tokenizer)
        return sum(lengths)

    # The prompt's space merges with the answer's first word, so turns are located by encoding prefixes.
    tokenizer = write_tokenizer(
        build_template(
            "<|{{ m.role }}|> " + BODY + "<|end|>", "{{ '<|assistant|> ' if add_generation_prompt }}"
        ),
        make_tokenizer,
    )
    tokenize_chat(build_chat("a", "b"), tokenizer)
    monkeypatch.setattr(Template, "render", count_rendered)
    monkeypatch.setattr(Encoder, "encode", count_encoded)
    # Ten times the messages, whose markers have one more digit.
    assert count_characters(2000) < 10.5 * count_characters(200)


def test_parquet_structs_and_json_strings_give_the_same_ids(write_tokenizer, ingest, ingest_chats, tmp_path):
    rows = [
        {"messages": build_tool_chat(a="x"), "tools": [{"a": 1}]},
        {"messages": build_tool_chat(b=2), "tools": [{"b": 2}]},
    ]
    tokenizer = write_tokenizer()
    expected = [row["tokens"] for row in ingest_chats(rows, tokenizer)]
    table = pa.Table.from_pylist([row | {"tools": json.dumps(row["tools"])} for row in rows])
    source = tmp_path / "a.parquet"
    pq.write_table(table, source)
    ingest(source, to=tmp_path / "other", tokenize={"tokenizer": tokenizer, "chat": True})
    assert [row["tokens"] for row in read_rows(tmp_path / "other")] == expected


def test_templates_are_selected_by_name_or_file_and_fingerprinted(write_tokenizer):
    def get_template_marker(tools=None, **settings):
        tokenize = {"tokenizer": tokenizer, "chat": True, **settings}
        [row] = get_kept_rows(
            process_rows([{"messages": build_chat("?", "!"), "tools": tools}], tokenize=tokenize)
        )
        fingerprints.add(compute_fingerprint(make_settings(tokenize=tokenize)))
        return ALPHABET[row["tokens"][0]]

    names = {"default": "A", "tool_use": "B", "rag": "C"}
    fingerprints = set()
    tokenizer = write_tokenizer([{"name": name, "template": text + PLAIN} for name, text in names.items()])
    assert [get_template_marker(), get_template_marker([{"a": 1}]), get_template_marker(template="rag")] == [
        "A",
        "B",
        "C",
    ]
    Path(tokenizer, "chat_template.jinja").write_text("D" + PLAIN)
    assert [get_template_marker(), get_template_marker([{"a": 1}])] == ["D", "D"]
    Path(tokenizer, "additional_chat_templates").mkdir()
    Path(tokenizer, "additional_chat_templates/tool_use.jinja").write_text("E" + PLAIN)
    assert [get_template_marker(), get_template_marker([{"a": 1}])] == ["D", "E"]
    assert len(fingerprints) == 4


@pytest.mark.parametrize(
    ("template", "settings", "message"),
    [
        (None, {}, "has no default chat template"),
        ("{% for %}", {}, "is not valid Jinja, at line 1"),
        (PLAIN, {"template": "defualt"}, 'Did you mean "default"'),
        (PLAIN, {"template": "missing.jinja"}, "Cannot read"),
        (PLAIN, {"to": "labels"}, 'writes the column "labels" twice'),
        (PLAIN, {"chat": False, "prompt": "p"}, "in tokenize, prompt is only for chats"),
    ],
)
def test_invalid_chat_setting_raises_usage_error(write_tokenizer, template, settings, message):
    with pytest.raises(UsageError, match=message):
        tokenize_chat(build_chat("a"), write_tokenizer(template), **settings)


def test_labels_replace_a_column_only_if_named_explicitly(write_tokenizer):
    rows = [{"messages": build_chat("a", "b"), "labels": 1}]
    tokenize = {"tokenizer": write_tokenizer(), "chat": True}
    with pytest.raises(UsageError, match='have a column "labels"'):
        process_rows(rows, tokenize=tokenize)
    [row] = get_kept_rows(process_rows(rows, tokenize=tokenize | {"labels": "labels"}))
    assert decode_labelled_runs(row, tokenize["tokenizer"]) == ["b<|end|>"]


@pytest.mark.parametrize("name", ["plain", "marked", "last question differs"])
def test_preference_pairs_share_a_prompt_that_has_no_labels(write_tokenizer, name):
    tokenizer = write_tokenizer(TEMPLATES[name])
    sides = ("chosen", "rejected")
    entries = [
        {"tokenizer": tokenizer, "chat": True, "prompt": "prompt", "column": side, "to": f"{side}_ids"}
        for side in sides
    ]
    answers = {side: build_chat("", side)[1:] for side in sides}
    rows = [{"prompt": build_chat("a", "b", "c"), **answers}, {"prompt": "c", **answers}, answers]
    result = process_rows(rows, tokenize=entries)
    assert get_rejected_positions(result) == [3]
    for row, prompt_texts in zip(get_kept_rows(result), [("a", "b", "c"), ("c",)], strict=True):
        for side in sides:
            assert row[f"{side}_ids"] == tokenize_chat(build_chat(*prompt_texts, side), tokenizer)["tokens"]
            assert decode_labelled_runs(row, tokenizer, f"{side}_ids", f"{side}_labels") == [f"{side}<|end|>"]
    with pytest.raises(UsageError, match='writes the column "tokens" twice'):
        make_settings(tokenize=[entry | {"to": "tokens"} for entry in entries])


def test_chat_columns_are_stored_as_without_tokenize(write_tokenizer, ingest, tmp_path):
    tokenize = {"tokenizer": write_tokenizer(), "chat": True, "prompt": "prompt"}
    for index, rows in enumerate([ROWS[:2], ROWS[2:]]):
        write_jsonl(tmp_path / f"raw/{index}.jsonl", [row | {"prompt": "Hi"} for row in rows])
        ingest(tmp_path / "raw", to=tmp_path / "chats", tokenize=tokenize)
        ingest(tmp_path / "raw", to=tmp_path / "plain")
        chats, plain = (shardmill.to_arrow(tmp_path / name).read_all() for name in ("chats", "plain"))
        assert chats.select(plain.schema.names).equals(plain)


def test_helpers_give_the_same_chunks_and_rejects(write_tokenizer, tmp_path, monkeypatch):
    chats = [build_chat(f"<|end|> {index}", "a" * index) if index % 7 else [] for index in range(1, 200)]
    write_jsonl(tmp_path / "raw/chats.jsonl", [{"messages": messages} for messages in chats])
    tokenize = {"tokenizer": write_tokenizer(), "chat": True}
    outcome = compare_core_counts(tmp_path, monkeypatch, tokenize=tokenize)
    assert [reject.position for reject in outcome.rejects] == list(range(7, 200, 7))
