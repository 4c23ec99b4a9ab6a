"""Read a tokenizer's chat templates, and the special tokens that they reference by name."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from shardmill.errors import UsageError, format_suggestion
from shardmill.tasks.transforms.tokens.files import read_file, read_sibling_file

_DEFAULT_NAME = "default"
_TOOL_USE_NAME = "tool_use"


class Templates(NamedTuple):
    """The chat templates of one `tokenize` entry. The order of the fields is part of `digest`.

    Attributes:
        plain: The source of the template for chats without tools.
        for_tools: The source of the template for chats with tools.
        tokens: The special tokens, by variable name, such as `bos_token`.
    """

    plain: str
    for_tools: str
    tokens: dict[str, str]

    @property
    def digest(self) -> str:
        """A hash of all fields, for the fingerprint."""
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode(self, order="sorted"))


def read_templates(tokenizer: str, template: str | None) -> Templates:
    """Select the templates as transformers does.

    Args:
        tokenizer: The tokenizer's path, or its repository on the Hub.
        template: The name of one of its templates, the path of a .jinja file, or None for the default.

    Returns:
        The templates.

    Raises:
        UsageError: If the template does not exist, or a file is invalid.
    """
    config = _read_json(tokenizer, "tokenizer_config.json")
    tokens = _get_named_tokens(config)
    if "added_tokens_decoder" not in config:  # An older layout, in which this file takes precedence.
        tokens |= _get_named_tokens(_read_json(tokenizer, "special_tokens_map.json"))
    if template and template.endswith(".jinja"):
        source = _decode_template(template, read_file(Path(template).expanduser()))
        return Templates(source, source, tokens)
    plain_name = template or _DEFAULT_NAME
    tools_name = template or _TOOL_USE_NAME
    sources = _read_template_files(tokenizer, [plain_name, tools_name])
    if _DEFAULT_NAME not in sources:
        sources = _get_config_templates(config) | sources
    if template and template not in sources:
        suggestion = format_suggestion(template, {*sources, _DEFAULT_NAME})
        raise UsageError(f'{tokenizer} has no chat template "{template}". {suggestion}')
    if plain_name not in sources:
        choices = "".join(f"{name}, or " for name in sources)
        raise UsageError(
            f"{tokenizer} has no default chat template. Use the tokenizer of an instruction-tuned model, or "
            f"set template to {choices}the path of a .jinja file."
        )
    return Templates(sources[plain_name], sources.get(tools_name, sources[plain_name]), tokens)


def _get_config_templates(config: dict[str, Any]) -> dict[str, str]:
    templates = config.get("chat_template") or {}
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {_DEFAULT_NAME: templates} if isinstance(templates, str) else templates


def _read_template_files(tokenizer: str, names: list[str]) -> dict[str, str]:
    """Return the source of each of `names` that has a file of its own."""
    sources = {}
    for name in dict.fromkeys(names):
        file = "chat_template.jinja" if name == _DEFAULT_NAME else f"additional_chat_templates/{name}.jinja"
        data = read_sibling_file(tokenizer, file)
        if data is not None:
            sources[name] = _decode_template(f"{file} of {tokenizer}", data)
    return sources


def _decode_template(origin: str, data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise UsageError(f"The chat template {origin} is not valid UTF-8.") from None


def _read_json(tokenizer: str, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(read_sibling_file(tokenizer, name) or b"{}"))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name} of {tokenizer} is not a JSON object: {error}.") from None


def _get_named_tokens(config: dict[str, Any]) -> dict[str, str]:
    entries = {name: token for name, token in config.items() if name.endswith("_token")}
    if isinstance(config.get("extra_special_tokens"), dict):
        entries |= config["extra_special_tokens"]
    tokens = {}
    for name, token in entries.items():
        text = token.get("content") if isinstance(token, dict) else token
        if isinstance(text, str):
            tokens[name] = text
    return tokens
