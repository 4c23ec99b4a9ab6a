"""Every public function and class of the package documents its arguments, result and errors."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)
EXEMPT_DECORATORS = re.compile(r"property|override|overload|setter|command|group|validator|serializer")
"""Properties, overrides and hooks. A command's docstring is its help, and click documents its options."""
EMPTY_RESULTS = ("None", "NoReturn", "Never", "Iterator[None]", "Generator[None]")


def raises_error(node):
    """Return whether the body of `node` constructs and raises an error, outside nested functions."""
    return any(
        (isinstance(child, ast.Raise) and isinstance(child.exc, ast.Call)) or raises_error(child)
        for child in ast.iter_child_nodes(node)
        if not isinstance(child, FUNCTION_NODES)
    )


def iter_missing_sections(function, docstring):
    for argument in ast.iter_child_nodes(function.args):
        if not isinstance(argument, ast.arg) or re.fullmatch(r"self|cls|_.*", argument.arg):
            continue
        if not re.search(rf"\b{argument.arg}(, \w+)*:", docstring):
            yield argument.arg
    has_result = function.returns and ast.unparse(function.returns) not in EMPTY_RESULTS
    if has_result and not re.search(r"^(Return|Yield)s?\b", docstring, re.MULTILINE):
        yield "Returns"
    if raises_error(function) and "Raises:" not in docstring:
        yield "Raises"


def iter_omissions(parent):
    """Yield the name of each public definition in a module or class, with each thing that it omits."""
    for node in parent.body:
        if not isinstance(node, (ast.ClassDef, *FUNCTION_NODES)):
            continue
        docstring = ast.get_docstring(node) or ""
        if node.name == "__init__":
            docstring += ast.get_docstring(parent) or ""
        elif node.name.startswith("_"):
            continue
        if any(EXEMPT_DECORATORS.search(ast.unparse(decorator)) for decorator in node.decorator_list):
            continue
        if not docstring:
            yield node.name, "docstring"
        if isinstance(node, ast.ClassDef):
            yield from iter_omissions(node)
        elif docstring:
            yield from ((node.name, section) for section in iter_missing_sections(node, docstring))


@pytest.mark.parametrize("package", ["flows", "loaders", "shardmill", "tasks"])
def test_public_definitions_are_documented(package):
    paths = sorted((ROOT / package).rglob("*.py"))
    assert paths
    omissions = [
        (str(path.relative_to(ROOT)), *omission)
        for path in paths
        for omission in iter_omissions(ast.parse(path.read_text()))
    ]
    assert omissions == []


def test_each_type_of_omission_is_reported():
    module = ast.parse('class A:\n def f(self, x) -> int:\n  "Do it."\n  if x: raise ValueError(x)')
    assert list(iter_omissions(module)) == [("A", "docstring"), ("f", "x"), ("f", "Returns"), ("f", "Raises")]
