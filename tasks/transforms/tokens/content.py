"""Validate a chat's messages, and convert their content to the form that a template reads."""

from collections.abc import Mapping
from typing import Any

from shardmill.tasks.transforms.tokens.probe_chats import (
    ANSWER,
    CALLS,
    QUESTION,
    RESULT,
    SYSTEM,
    render_probe,
)
from shardmill.tasks.transforms.tokens.template import InvalidChatError, Message, Template

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
CALL_KEYS = ("tool_calls", "function_call", "function_calls")

_BASE_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    **dict.fromkeys(("tool", "ipython", "function", "environment", "observation"), "tool"),
}
"""The standard roles, each with the role whose content has the same form."""

_PROBE_CHATS = {
    "system": [[SYSTEM, QUESTION]],
    "user": [[QUESTION, ANSWER]],
    "assistant": [[QUESTION, ANSWER]],
    "tool": [[QUESTION, call, RESULT, ANSWER] for call in CALLS],
}
_UNREAD_VALUE = "ProbeUnread"
"""The value of an extra key in a part. It is rendered only by a template that prints the list itself."""


class ContentConverter:
    """Adapts messages to a template, which may read `content` only as a string, or only as a list of parts.

    Args:
        template: The chat template.
        context: Its variables other than `messages` and `tools`.
    """

    def __init__(self, template: Template, context: Mapping[str, Any]) -> None:
        self._string_roles, self._part_roles = (
            {role for role in _PROBE_CHATS if _is_content_rendered(template, context, role, as_parts)}
            for as_parts in (False, True)
        )
        # Without `{% generation %}`, nothing tells whether another role, such as "model", is the assistant.
        self._custom_roles = template.constants if template.has_generation else frozenset()

    def convert_message(self, message: Message) -> Message:
        """Validate a message, and convert its content.

        Args:
            message: An object with a string as its `role`.

        Returns:
            A copy without nulls, and with its reasoning under both of the usual keys.

        Raises:
            InvalidChatError: If its role is unknown, or its content is absent or is not text.
        """
        role = message["role"]
        if role not in _BASE_ROLES and role not in self._custom_roles:
            raise InvalidChatError(
                "has a message with an unknown role",
                f"expected system, user, assistant or tool, got {role!r:.100}. Rename it in a transform.",
            )
        fields = {key: value for key, value in message.items() if value is not None}
        if "content" in fields:
            fields["content"] = self._convert_content(fields["content"], _BASE_ROLES.get(role, "tool"))
        elif fields.keys().isdisjoint((*CALL_KEYS, *REASONING_KEYS, "tools", "tool_responses")):
            raise InvalidChatError(
                "has a message with no content", f"its keys are {list(fields)!s:.200}. Add it in a transform."
            )
        for key in REASONING_KEYS:
            if key in fields:
                return {"thinking": fields[key]} | fields | {"reasoning_content": fields[key]}
        return fields

    def _convert_content(self, content: Any, role: str) -> Any:
        if isinstance(content, str):
            if role in self._part_roles and role not in self._string_roles:
                return [{"type": "text", "text": content}]
            return content
        if role == "tool" and not is_part_list(content):
            return content  # A function's result can be any JSON value.
        _validate_parts(content)
        if role in self._part_roles:
            return content
        if any(part["type"] != "text" for part in content):
            raise InvalidChatError(
                "has a part that the chat template does not read",
                'move the part of type "thinking" to the message\'s reasoning_content in a transform.',
            )
        return "".join(part["text"] for part in content)


def is_part_list(content: Any) -> bool:
    """Classify a message's content.

    Args:
        content: Any JSON value.

    Returns:
        Whether it is a list of typed parts, as opposed to the JSON value of a tool's result.
    """
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


def _is_part(value: Any) -> bool:
    part_types = ("text", "thinking", "image", "image_url", "audio", "input_audio", "video", "video_url")
    return isinstance(value, dict) and value.get("type") in part_types


def _validate_parts(content: Any) -> None:
    parts: list[Any] = content if isinstance(content, list) else [None]
    for part in parts:
        part_type = part.get("type") if isinstance(part, dict) else None
        if part_type in ("text", "thinking") and isinstance(part.get(part_type), str):
            continue
        if part_type in (None, "text", "thinking"):
            raise InvalidChatError(
                "has content that is not text",
                'expected a string, or a list of parts such as {"type": "text", "text": "Hello"}.',
            )
        raise InvalidChatError(
            "has a part that is not text",
            f"only the model's processor knows the tokens of a part of type {part_type!r:.100}. "
            "Ingest such chats without tokenize, and apply the processor in the loader's transform.",
        )


def _is_content_rendered(template: Template, context: Mapping[str, Any], role: str, as_parts: bool) -> bool:
    """Return whether the content of `role` is rendered in this form, with the other roles in either."""
    for chat in _PROBE_CHATS[role]:
        [expected] = (message["content"] for message in chat if message["role"] == role)
        for others_as_parts in (False, True):
            messages = [
                _with_form(message, as_parts if message["role"] == role else others_as_parts)
                for message in chat
            ]
            text = render_probe(template, messages, context)
            if expected in text and _UNREAD_VALUE not in text:
                return True
    return False


def _with_form(message: Message, as_parts: bool) -> Message:
    if not as_parts or not message.get("content"):
        return message
    return message | {"content": [{"type": "text", "text": message["content"], "unread": _UNREAD_VALUE}]}
