"""The strings that open and close the assistant's turn, as a template renders them in the probe chats.

At inference, a model is given the generation prompt and writes until a stop token. So those two delimit its
turn in any chat.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

from shardmill.tasks.transforms.tokens.escaping import join_alternatives
from shardmill.tasks.transforms.tokens.probe_chats import (
    ANSWER,
    ARGUMENT,
    CALLS,
    NEXT_ANSWER,
    NEXT_QUESTION,
    QUESTION,
    RESULT,
    SYSTEM,
)
from shardmill.tasks.transforms.tokens.template import PROMPT_BOUNDARY, Message

_LEXEME = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)
"""A tag, a word or another character. `<think>` and `<tool_call>` then have no common prefix."""

_SEPARATOR = "\0"


class RenderProbe(Protocol):
    """Renders a probe chat with the given template variables. It returns "" if the template raises."""

    def __call__(self, messages: list[Message], **variables: Any) -> str: ...


class Delimiters(NamedTuple):
    """What a template writes around the assistant's turns.

    Attributes:
        headers: The part of a generation prompt that precedes every turn.
        prompts: A header, with what the generation prompt goes on to write for the model, such as `<think>`.
        closings: A stop token, with the newlines or the end-of-sequence token that follow it.
        final_stop_tokens: If the stop token is the next message's role marker: the one that the last turn
            lacks, by whether it calls a tool.
    """

    headers: re.Pattern[str]
    prompts: re.Pattern[str]
    closings: re.Pattern[str]
    final_stop_tokens: dict[bool, str]


def derive_delimiters(
    render: RenderProbe, added_tokens: re.Pattern[str], markup: re.Pattern[str] | None, eos_token: str
) -> Delimiters:
    """Read a template's delimiters from its renderings of the probe chats.

    Args:
        render: Renders a chat with the template, or returns "" if the template raises.
        added_tokens: Matches the tokenizer's added tokens.
        markup: Matches the tags that the template looks for in a message's text.
        eos_token: The end-of-sequence token, or "".

    Returns:
        The delimiters. A pattern matches nothing if the template has none of that type.
    """
    call = next((call for call in CALLS if ARGUMENT in render([QUESTION, call])), CALLS[0])
    histories = [[QUESTION], [QUESTION, call, RESULT]]
    prompts = [_derive_prompt(render, history, added_tokens) for history in histories]
    headers = [
        _derive_header(render, history, prompt, call, markup)
        for history, prompt in zip(histories, prompts, strict=True)
    ]
    closings, final_stop_tokens = _derive_closings(render, call, prompts[0], added_tokens, eos_token)
    prompts += [*headers, *_iter_prompt_variants(render, prompts[0], headers[0])]
    header_pattern, prompt_pattern, closing_pattern = (
        re.compile(join_alternatives({text for text in texts if text.strip()}))
        for texts in (headers, prompts, closings)
    )
    return Delimiters(header_pattern, prompt_pattern, closing_pattern, final_stop_tokens)


def _derive_prompt(render: RenderProbe, history: list[Message], added_tokens: re.Pattern[str]) -> str:
    """Return the generation prompt that follows `history`."""
    plain_tail, prompted_tail = (
        _get_text_after(render(history, add_generation_prompt=is_prompted), history[-1]["content"])
        for is_prompted in (False, True)
    )
    if prompted_tail != plain_tail:
        return prompted_tail.removeprefix(_get_common_prefix([plain_tail, prompted_tail]))
    # The template ignores add_generation_prompt. It either writes the prompt regardless, after the token that
    # ends the message, or has none, as in Mistral, where `[/INST]` is the model's cue.
    token = added_tokens.search(plain_tail)
    if token is None:
        return plain_tail
    remainder = plain_tail[token.end() :]
    return remainder if added_tokens.search(remainder) else plain_tail[token.start() :]


def _derive_header(
    render: RenderProbe, history: list[Message], prompt: str, call: Message, markup: re.Pattern[str] | None
) -> str:
    """Return the prefix of `prompt` that the template writes before every type of turn after `history`."""
    prompted_tail = _get_text_after(render(history, add_generation_prompt=True), history[-1]["content"])
    reasoned_answer = ANSWER | {"reasoning_content": "ProbeReasoning"}
    continuations = [[ANSWER], [reasoned_answer], [call], [ANSWER, NEXT_QUESTION, NEXT_ANSWER]]
    tails = [_get_text_after(render(history + turns), history[-1]["content"]) for turns in continuations]
    prompt_start = len(prompted_tail) - len(prompt)
    prefixes = (_get_common_prefix([prompted_tail, tail])[prompt_start:] for tail in tails)
    header = min(filter(str.strip, prefixes), key=len, default="")
    if header == prompt or markup is None:
        return header
    # The prompt's prefill of the message, from a tag such as `<think>` on, matches completely or not at all.
    return markup.split(header)[0] or header


def _iter_prompt_variants(render: RenderProbe, prompt: str, header: str) -> Iterator[str]:
    """Yield the other forms that the generation prompt has in front of an answer."""
    if prompt.endswith("\n"):  # A tokenizer merges further newlines into the prompt's last token.
        yield from re.findall(rf"{re.escape(prompt)}\n+", render([QUESTION, ANSWER]))
    # The branch that writes the prompt may run before earlier turns too, with another result.
    rendering = render([QUESTION, ANSWER, NEXT_QUESTION, NEXT_ANSWER], **{PROMPT_BOUNDARY: _SEPARATOR})
    for branch_output in rendering.split(_SEPARATOR)[1::2]:
        if header and branch_output.startswith(header) and NEXT_ANSWER["content"] not in branch_output:
            yield branch_output


def _derive_closings(
    render: RenderProbe, call: Message, prompt: str, added_tokens: re.Pattern[str], eos_token: str
) -> tuple[set[str], dict[bool, str]]:
    """Return the values of `Delimiters.closings` and `Delimiters.final_stop_tokens`."""

    def get_tail(messages: list[Message], text: str) -> str:
        # The separator keeps the newlines that follow the template's eos_token out of the closing.
        rendering = render(messages, eos_token=eos_token + _SEPARATOR)
        return _get_text_after(rendering, text).removesuffix(prompt)

    answer_tails = [
        get_tail([QUESTION, ANSWER, message, NEXT_ANSWER], ANSWER["content"]).partition(message["content"])[0]
        for message in (NEXT_QUESTION, SYSTEM)
    ]
    final_answer_tail = get_tail([QUESTION, ANSWER], ANSWER["content"])
    # With two calls, the token that ends each call is not taken for the one that ends the turn.
    double_call = call | {"tool_calls": call["tool_calls"] * 2}
    call = double_call if render([QUESTION, double_call]) else call
    call_tail = get_tail([QUESTION, call, RESULT, ANSWER], ARGUMENT).partition(RESULT["content"])[0]
    final_call_tail = get_tail([QUESTION, call], ARGUMENT)
    if added_tokens.search(final_answer_tail):
        tail_pairs = [answer_tails[0], final_answer_tail], [call_tail, final_call_tail]
        return {text for tails in tail_pairs for text in _iter_closings(tails, added_tokens, eos_token)}, {}
    # As in GLM, the role marker of the next message stops the model.
    tails = [*answer_tails, call_tail.removeprefix(final_call_tail)]
    matches = [added_tokens.match(tail.lstrip()) for tail in tails]
    user_marker, system_marker, tool_marker = (match[0] if match else "" for match in matches)
    return {user_marker, system_marker, tool_marker}, {False: user_marker, True: tool_marker}


def _iter_closings(tails: Sequence[str], added_tokens: re.Pattern[str], eos_token: str) -> Iterator[str]:
    """Yield the closing in each of a turn's two tails: before another message, and at the chat's end."""
    common_length = len(_get_common_prefix(tails))
    for tail in tails:
        tokens = list(added_tokens.finditer(tail))
        common_tokens = [token for token in tokens if token.end() <= common_length] or tokens[:1]
        if common_tokens:
            stop_token = common_tokens[-1]
            suffix = tail[stop_token.end() :]
            remainder = suffix.lstrip("\n").removeprefix(eos_token)
            yield stop_token[0] + suffix.removesuffix(remainder)


def _get_text_after(rendering: str, text: str) -> str:
    return rendering.rpartition(text)[2] if text in rendering else ""


def _get_common_prefix(texts: Sequence[str]) -> str:
    columns = zip(*map(_LEXEME.findall, texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))
