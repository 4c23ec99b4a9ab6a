"""Fixed chats whose renderings show what a template writes around a message of each role."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from shardmill.tasks.transforms.tokens.template import InvalidChatError, Message, Template

# Each text is one word that no template contains, so a search of the rendering finds its exact position.
SYSTEM: Message = {"role": "system", "content": "ProbeSystem"}
QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
ANSWER: Message = {"role": "assistant", "content": "ProbeAnswer"}
NEXT_QUESTION: Message = {"role": "user", "content": "ProbeFollowUp"}
NEXT_ANSWER: Message = {"role": "assistant", "content": "ProbeConclusion"}
FUNCTION_NAME = "probe_function"
ARGUMENT = "ProbeArgument"
_CALL_ID = "probe0001"  # Mistral requires nine characters.
RESULT: Message = {"role": "tool", "name": FUNCTION_NAME, "tool_call_id": _CALL_ID, "content": "ProbeResult"}

_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "The query."}},
    "required": ["query"],
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": FUNCTION_NAME, "description": "Runs a query.", "parameters": _PARAMETERS},
    }
]


def _build_call(arguments: Any, **fields: Any) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": FUNCTION_NAME, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


CALLS = [
    _build_call(arguments, **fields)
    for arguments in ({"query": ARGUMENT}, f'{{"query": "{ARGUMENT}"}}')
    for fields in ({"content": ""}, {})
]
"""One tool call in each form: a template takes `arguments` as an object or as JSON, with `content` or not."""


def iter_probe_variants(messages: list[Message]) -> Iterator[tuple[list[Message], list[Any] | None]]:
    """Extend a probe chat for templates that require tools or a system message.

    Args:
        messages: The chat.

    Yields:
        Messages and tools, starting with `messages` alone.
    """
    for prefix in ([], [SYSTEM]):
        for tools in (None, _TOOLS):
            yield [*prefix, *messages], tools


def render_probe(template: Template, messages: list[Message], context: Mapping[str, Any]) -> str:
    """Render the first variant of a probe chat that a template accepts.

    Args:
        template: The chat template.
        messages: The chat.
        context: The template's other variables.

    Returns:
        The rendering, or "" if the template raises for every variant.
    """
    for variant, tools in iter_probe_variants(messages):
        with suppress(InvalidChatError):
            return template.render(variant, {**context, "tools": tools})
    return ""
