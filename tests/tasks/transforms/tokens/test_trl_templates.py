"""Every chat template that TRL ships: the ids of transformers, and the labels of TRL's marked copy."""

import json
import re
from contextlib import suppress
from datetime import date
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest
from jinja2 import TemplateError

from shardmill.tasks.transforms.tokens.byte_level import ALPHABET
from shardmill.tasks.transforms.tokens.chat import ChatOptions, ChatRenderer, encode_chats
from shardmill.tasks.transforms.tokens.files import read_definition
from shardmill.tasks.transforms.tokens.template import InvalidChatError
from shardmill.tasks.transforms.tokens.template_files import read_templates
from tests.support.effort import IS_FULL
from tests.tasks.transforms.tokens.sample_tokenizers import (
    IS_1,
    make_added_token,
    make_byte_level_step,
    make_definition,
    save_tokenizer,
)

pytestmark = pytest.mark.integration

if IS_1 or find_spec("trl") is None:
    pytest.skip("needs trl, and transformers, which needs tokenizers 0.x", allow_module_level=True)

TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {path.stem: path.read_text() for path in sorted(TEMPLATE_DIRECTORY.glob("*.jinja"))}
SPECIAL_TOKEN = re.compile(
    r'<[|\uff5c][\w\u2581"]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|</s>|\[/?[A-Z_]{4,}\]|</?assistant>|<[be]os>'
)

NON_THINKING_TEMPLATES = {"laguna", "laguna_v2", "minicpmv4_7", "qwen3_5_nothink"}
"""Their generation prompt closes the reasoning. TRL renders a message's reasoning without labels, but it is
the assistant's text, so it gets labels here."""
PREFILL_MARKING_TEMPLATES = {"lfm2_2_5_v3", "lfm3"}
"""Their own `{% generation %}` blocks include the `<think>` of the generation prompt, and TRL's do not."""


def build_chat(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": content} for index, content in enumerate(contents)]


def build_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def build_reasoned_chat(question, reasoning, answer):
    return [*build_chat(question), {"role": "assistant", "content": answer, "reasoning_content": reasoning}]


def build_tool_chat(*metals, encode_arguments=dict):
    """Return a question, a message with a call for each metal, their results, and an answer."""
    calls = []
    results = []
    for index, metal in enumerate(metals):
        call_id = f"call{index:05}"
        function = {"name": "get_price", "arguments": encode_arguments({"metal": metal, "kilos": 2})}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append(
            {"role": "tool", "name": "get_price", "tool_call_id": call_id, "content": f"{index} EUR"}
        )
    question, answer = build_chat("What does it cost?", "Very little.")
    return [question, {"role": "assistant", "content": "", "tool_calls": calls}, *results, answer]


PROPERTIES = {
    "metal": {"type": "string", "description": "Its name."},
    "kilos": {"type": "integer", "description": "Its mass."},
}
FUNCTION = {
    "name": "get_price",
    "description": "Prices a metal.",
    "parameters": {"type": "object", "properties": PROPERTIES, "required": ["metal"]},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
CHATS = {
    "one turn": build_chat("Name a metal.", "Copper."),
    "system": [
        {"role": "system", "content": "Be brief."},
        *build_chat("An empty table?", "<table></table>", "Name a metal.", "Copper."),
    ],
    "unanswered": build_chat("Name a metal.", "Copper.", "Thanks."),
    "parts": build_chat(build_parts("Name a metal."), build_parts("Copper.", "Or zinc.")),
    "reasoning tags": build_chat("Add 2 and 3.", "<think>\nCount up.\n</think>\n\nFive."),
    "reasoning field": [
        *build_reasoned_chat("Add 2 and 3.", "Earlier thought.", "Five."),
        *build_reasoned_chat("And 1?", "Count up.", "Six."),
    ],
    "tool call": build_tool_chat("Tungsten")[:2],
    "tool result": build_tool_chat("Tungsten"),
    "parallel calls": [*build_tool_chat("Tungsten", "Cobalt"), *build_chat("Why?", "It is common.")],
    "JSON arguments": build_tool_chat("Tungsten", "Cobalt", encode_arguments=json.dumps),
}
ASSISTANT_TEXTS = re.compile(
    r"Copper\.|Or zinc\.|<table></table>|Count up\.|Five\.|Six\.|Tungsten|Cobalt|Very little\.|It is common\."
)
OTHER_TEXTS = re.compile(
    r"Name a metal\.|Be brief\.|An empty table\?|Thanks\."
    r"|Add 2 and 3\.|And 1\?|What does it cost\?|\d EUR|Why\?"
)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A tokenizer with one id for each byte and for each special token of any template."""
    from transformers import PreTrainedTokenizerFast

    tokens = sorted({*SPECIAL_TOKEN.findall("".join(TEMPLATES.values())), "<bos>", "<eos>"})
    model = {"type": "BPE", "vocab": {byte: index for index, byte in enumerate(ALPHABET)}, "merges": []}
    definition = make_definition(
        model,
        [make_added_token(token, special=True) for token in tokens],
        pre_tokenizer=make_byte_level_step(),
        decoder=make_byte_level_step(),
    )
    directory = save_tokenizer(
        tmp_path_factory.mktemp("tokenizer"), definition, bos_token="<bos>", eos_token="<eos>"
    )
    return PreTrainedTokenizerFast.from_pretrained(directory)


def create_renderer(reference, template_name):
    directory = reference.name_or_path
    templates = read_templates(directory, str(TEMPLATE_DIRECTORY / f"{template_name}.jinja"))
    options = ChatOptions(date.today(), has_end_token=False)
    return ChatRenderer(
        directory, read_definition(directory), templates, options, frozenset(), use_second_engine=False
    )


def decode_labelled_runs(reference, ids, mask):
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [reference.decode([token for token, _ in run]) for is_labelled, run in runs if is_labelled]


def find_texts(text):
    return {*ASSISTANT_TEXTS.findall(text), *OTHER_TEXTS.findall(text)}


def convert_content(content, as_parts):
    if isinstance(content, str):
        return build_parts(content) if as_parts else content
    return content if as_parts else "".join(part["text"] for part in content)


def render_completely(reference, template, messages, tools):
    """Return the first form of `messages` that transformers renders with all its texts, and that text."""
    forms = (
        [message | {"content": convert_content(message["content"], as_parts)} for message in messages]
        for as_parts in (False, True)
    )
    for form in (messages, *forms):
        with suppress(TemplateError, TypeError):
            text = reference.apply_chat_template(form, tools, chat_template=template, tokenize=False)
            if find_texts(text) == find_texts(json.dumps(messages)) and not re.search(
                """['"]text['"]:""", text
            ):
                return form, text
    return None, None


def compare_chat(reference, renderer, template_name, chat_name):
    """Check one chat against transformers and TRL, and return the outcome."""
    template = TEMPLATES[template_name]
    messages = CHATS[chat_name]
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    form, expected_text = render_completely(reference, template, messages, tools)
    if form is None:
        with pytest.raises(InvalidChatError) as raised:
            renderer.render(messages, tools, 0)
        return f"rejected: {raised.value.args[0]}"
    [(ids, labels)] = encode_chats([renderer.render(messages, tools, 0)])
    ids = ids.tolist()
    mask = (labels != -100).astype(int).tolist()
    if template_name.startswith("glm") and "endgeneration" not in template and chat_name != "unanswered":
        expected_text += "<|observation|>" if chat_name == "tool call" else "<|user|>"  # The stop token.
    assert ids == reference.encode(expected_text, add_special_tokens=False)
    runs = decode_labelled_runs(reference, ids, mask)
    assert find_texts("".join(runs)) == set(ASSISTANT_TEXTS.findall(expected_text)) or (
        template_name.removesuffix("_training") in NON_THINKING_TEMPLATES and "endgeneration" in template
    )
    assert all(re.search(rf"(?:{SPECIAL_TOKEN.pattern})\n?\Z", run) for run in runs)
    marked_template = TEMPLATES.get(f"{template_name}_training", template)
    if "endgeneration" not in marked_template:
        return "labelled: TRL has no marked copy"
    expected = reference.apply_chat_template(
        form, tools, chat_template=marked_template, return_assistant_tokens_mask=True
    )
    if expected["input_ids"] != ids:
        return "labelled: TRL's marked copy renders another text"
    if mask != expected["assistant_masks"] and template_name in NON_THINKING_TEMPLATES:
        assert chat_name.startswith("reasoning")
        assert all(actual >= trl for actual, trl in zip(mask, expected["assistant_masks"], strict=True))
        return "labelled: TRL leaves out the reasoning"
    outcome = "equal"
    if template_name in PREFILL_MARKING_TEMPLATES and mask != expected["assistant_masks"]:
        outcome = "labelled: as the template's own marks, which TRL replaces"
        expected = reference.apply_chat_template(
            form, tools, chat_template=template, return_assistant_tokens_mask=True
        )
    assert runs == decode_labelled_runs(reference, ids, expected["assistant_masks"])
    assert mask == expected["assistant_masks"]
    return outcome


@pytest.mark.parametrize("template_name", TEMPLATES)
def test_chats_match_transformers_and_trl_unless_the_template_loses_text(
    reference, template_name, record_property
):
    renderer = create_renderer(reference, template_name)
    # A marked copy is also the reference for its original, so by default it gets fewer chats.
    is_brief = template_name.endswith("_training") and not IS_FULL
    for chat_name in ("system", "parallel calls") if is_brief else CHATS:
        record_property(chat_name, compare_chat(reference, renderer, template_name, chat_name))


@pytest.mark.parametrize(
    ("template_name", "chat_name", "expected_runs"),
    [
        ("qwen3", "parts", ["<think>\n\n</think>\n\nCopper.Or zinc.<|im_end|>\n"]),
        ("llama3_1", "parts", ["Copper.Or zinc.<|eot_id|>"]),
        ("llama3_1_v2", "one turn", ["Copper.<|eot_id|>"]),
        ("glm4moe", "unanswered", ["\n<think></think>\nCopper.<|user|>"]),
        ("qwen3_thinking_2507", "system", ["<table></table><|im_end|>\n", "</think>\n\nCopper.<|im_end|>\n"]),
        ("olmo3_instruct", "system", ["<table></table><|im_end|>\n", "Copper.<eos>"]),
        (
            "gemma4_v9",
            "tool result",
            [
                '<|tool_call>call:get_price{kilos:2,metal:<|"|>Tungsten<|"|>}<tool_call|><|tool_response>',
                "Very little.<turn|>\n",
            ],
        ),
    ],
)
def test_labelled_text(reference, template_name, chat_name, expected_runs):
    [(ids, labels)] = encode_chats(
        [create_renderer(reference, template_name).render(CHATS[chat_name], None, 0)]
    )
    assert decode_labelled_runs(reference, ids.tolist(), labels != -100) == expected_runs


def test_stripped_reasoning_of_the_last_answer_is_rejected_with_advice(reference):
    with pytest.raises(InvalidChatError, match=r"omits.*Count up.*Set template"):
        create_renderer(reference, "deepseek_r1_distill").render(CHATS["reasoning tags"], None, 0)
