"""A chat template in Jinja's sandbox, with the options and functions that transformers gives one.

A template may come from anyone, so it reaches nothing but the chat.
"""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, ClassVar, NoReturn, override

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardmill.errors import ShardmillError, UsageError
from shardmill.tasks.transforms.tokens.escaping import join_alternatives

Message = dict[str, Any]

GENERATION_START, GENERATION_END = "shardmill_generation_start", "shardmill_generation_end"
"""The variables that are written around each `{% generation %}` block. Undefined, they render as nothing."""

PROMPT_BOUNDARY = "shardmill_prompt_boundary"
"""The variable that is written around each branch whose condition combines `add_generation_prompt` with
something else, so that it may also run in the middle of a chat."""

DATE_FUNCTION = "strftime_now"

_SEARCH_METHODS = {"split", "rsplit", "partition", "rpartition", "startswith", "endswith", "replace"}


class InvalidChatError(ShardmillError):
    """A chat cannot be rendered or labelled. The arguments are a violation's reason, and its detail."""


class Template:
    """A compiled template, and what its syntax tree tells about it.

    Args:
        origin: The tokenizer's name, for error messages.
        source: The Jinja source.

    Attributes:
        has_generation: Whether it has `{% generation %}` blocks.
        reads_date: Whether it calls `strftime_now`.
        constants: Its string constants.
        markup: Captures the tags that it searches text for, such as `</think>`. None if there are none.

    Raises:
        UsageError: If `source` has a syntax error.
    """

    def __init__(self, origin: str, source: str) -> None:
        environment = _create_environment()
        try:
            tree = environment.parse(source)
            names = {name.name for name in tree.find_all(nodes.Name)}
            self.has_generation = GENERATION_START in names
            self.reads_date = DATE_FUNCTION in names
            self.constants = frozenset(_iter_strings(tree))
            self.markup = _find_markup(tree)
            _mark_prompt_branches(tree)
            self._template = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise UsageError(
                f"The chat template of {origin} is not valid Jinja, at line {error.lineno}: {error.message} "
                "Correct it, or set template to the path of another."
            ) from None
        self._template.globals = dict(self._template.globals)  # Each rendering copies them; a chain is slow.

    def render(self, messages: list[Message], context: Mapping[str, Any]) -> str:
        """Render a chat.

        Args:
            messages: The chat.
            context: The other variables, such as `tools`.

        Returns:
            The text.

        Raises:
            InvalidChatError: If the template raises.
        """
        defaults = {"messages": messages, "documents": None, "tools": None, "add_generation_prompt": False}
        try:
            text = self._template.render({**defaults, **context})
            text.encode()  # A template can write half of a surrogate pair.
        except MemoryError:
            raise
        except Exception as error:  # A template can raise anything.
            cause = str(error).strip().rstrip(".")
            raise InvalidChatError("is refused by the chat template", f"{cause:.300}.") from None
        return text


compile_template = lru_cache(8)(Template)


def _mark_prompt_branches(tree: nodes.Template) -> None:
    for branch in list(tree.find_all(nodes.If)):
        if any(name.name == "add_generation_prompt" for name in branch.test.find_all(nodes.Name)):
            branch.body = [_build_output(PROMPT_BOUNDARY), *branch.body, _build_output(PROMPT_BOUNDARY)]


def _build_output(variable: str) -> nodes.Output:
    return nodes.Output([nodes.Name(variable, "load")])


def _find_markup(tree: nodes.Template) -> re.Pattern[str] | None:
    assigned = {
        assignment.target.name: assignment.node
        for assignment in tree.find_all(nodes.Assign)
        if isinstance(assignment.target, nodes.Name)
    }
    operands = (
        assigned.get(operand.name) if isinstance(operand, nodes.Name) else operand
        for operand in _iter_search_operands(tree)
    )
    texts = (str(operand.value).strip() for operand in operands if isinstance(operand, nodes.Const))
    tags = {text for text in texts if re.search(r"\W", text)}  # A plain word is a key's name.
    return re.compile(f"({join_alternatives(tags)})") if tags else None


def _iter_search_operands(tree: nodes.Template) -> Iterator[nodes.Expr]:
    for comparison in tree.find_all(nodes.Compare):
        if comparison.ops[0].op in ("in", "notin"):
            yield comparison.expr
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCH_METHODS:
            yield from call.args[:1]
    for applied_filter in tree.find_all(nodes.Filter):
        if applied_filter.name == "replace":
            yield from applied_filter.args[:1]


def _iter_strings(tree: nodes.Template) -> Iterator[str]:
    return (constant.value for constant in tree.find_all(nodes.Const) if isinstance(constant.value, str))


class _Sandbox(ImmutableSandboxedEnvironment):
    """Caches Jinja's attribute check, which depends only on the type, and takes a third of the time."""

    _safety_cache: ClassVar[dict[tuple[type, str], bool]] = {}

    @override
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr
        if key not in self._safety_cache:
            self._safety_cache[key] = super().is_safe_attribute(obj, attr, value)
        return self._safety_cache[key]


def _create_environment() -> _Sandbox:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationExtension, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_template_error
    return environment


class _GenerationExtension(Extension):
    tags = {"generation"}  # noqa: RUF012

    @override
    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return [_build_output(GENERATION_START), nodes.Scope(body), _build_output(GENERATION_END)]


def _raise_template_error(reason: str) -> NoReturn:
    raise TemplateError(reason)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts the keys, and escapes for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
