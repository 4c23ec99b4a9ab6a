"""Pickle and hash a function that workers cannot import, such as one that a notebook defines.

The pickle is never stored. It cannot serve as the digest, since it depends on line numbers and on the order
of sets. Datasets store the digest, so its value must never change.
"""

import ast
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

lazy import cloudpickle

from shardmill.format.block import compute_digest
from shardmill.tasks.config.user_code import compute_code_digest


class Closure(NamedTuple):
    """A function that is sent to the workers by value.

    Attributes:
        pickled: The function, serialised by cloudpickle.
        digest: A hash of its code, and of everything that it references.
    """

    pickled: bytes
    digest: str


def capture_function(function: Callable[..., Any]) -> tuple[str, Closure | None]:
    """Prepare a function to be sent to the workers.

    Args:
        function: Any callable.

    Returns:
        Its name as "module:function", and its closure, which is None if that name imports it.

    Raises:
        ValueError: If it can be neither imported nor pickled.
    """
    if _is_importable(function):
        return f"{function.__module__}:{function.__name__}", None

    name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
    try:
        closure = Closure(cloudpickle.dumps(function), compute_digest(_to_canonical(function, set())))
    except Exception as error:
        raise ValueError(f"it cannot be sent to the workers ({error}). Define it in a module") from None
    return f"__main__:{name}", closure


def _is_importable(value: Any) -> bool:
    module_name = getattr(value, "__module__", None) or "__main__"
    if module_name == "__main__":
        return False
    return getattr(sys.modules.get(module_name), getattr(value, "__name__", ""), None) is value


def _is_installed(value: Any) -> bool:
    file = getattr(sys.modules[value.__module__], "__file__", None)
    return not file or "-packages" in file or value.__module__.partition(".")[0] in sys.stdlib_module_names


def _to_canonical(value: Any, ancestor_ids: set[int]) -> Any:
    """Return plain values that change whenever `value` does, or anything that it references."""
    if isinstance(value, str | bytes | bool | None):
        return value
    if isinstance(value, int | float | ModuleType):
        return getattr(value, "__name__", repr(value))
    if isinstance(value, set | frozenset):
        return sorted(compute_digest(_to_canonical(item, ancestor_ids)) for item in value)
    if isinstance(value, FunctionType | type) and _is_importable(value):
        import_path = f"{value.__module__}:{value.__name__}"
        return [import_path, None if _is_installed(value) else compute_code_digest(import_path)]
    if id(value) in ancestor_ids:
        return None
    return [_to_canonical(component, ancestor_ids | {id(value)}) for component in _get_components(value)]


def _get_components(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        members = [
            (name, getattr(member, "__func__", member))
            for name, member in vars(value).items()
            if inspect.isroutine(member) or not name.startswith("_")
        ]
        return [value.__bases__, members]
    if isinstance(value, FunctionType):
        namespace = value.__globals__
        used_globals = {name: namespace[name] for name in _iter_names(value.__code__) if name in namespace}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [_normalize_code(value), used_globals, cells, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, property):
        return [value.fget]
    if not _is_importable(type(value)) and hasattr(value, "__dict__"):
        return [type(value), vars(value)]
    return [cloudpickle.dumps(value)]


def _normalize_code(function: FunctionType) -> Any:
    """Return the source without comments and formatting, or else bytecode, which varies by Python version."""
    if function.__name__ != "<lambda>":
        with suppress(OSError, SyntaxError):
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))
    return _dump_bytecode(function.__code__)


def _dump_bytecode(code: CodeType) -> list[Any]:
    constants = [
        _dump_bytecode(constant) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
    ]
    return [code.co_code, code.co_names, constants]


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)
