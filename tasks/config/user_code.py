"""Import a user's function, and hash the code and the files that it depends on.

Its code is its module and the user's other modules that this imports. Comments, formatting and a script's
`__main__` block are excluded. Datasets store these digests, so their values must never change.
"""

import ast
import hashlib
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

from shardmill.errors import UsageError, format_suggestion
from shardmill.format.block import compute_digest

_import_lock = threading.Lock()
_imported_sources: dict[str, dict[str, str]] = {}
"""For each module that was imported, the result of `_collect_sources` at that time."""


def load_function(import_path: str) -> Callable[..., Any]:
    """Import a function. Modules that have changed are imported again, since a worker may outlive an edit.

    Args:
        import_path: "module:function". The module may be in the working directory.

    Returns:
        The function.

    Raises:
        UsageError: If importing the module fails, or it has no such function.
    """
    module_name, _, function_name = import_path.partition(":")
    with _import_lock:
        try:
            sources = _collect_sources(module_name)
            if _imported_sources.get(module_name, sources) != sources:
                _invalidate_modules(sources)
            module = importlib.import_module(module_name)
        except Exception as error:
            raise UsageError(
                f'Cannot import the function "{import_path}" in {os.getcwd()}: '
                f"{type(error).__name__}: {error}. "
                "Its module must be in the working directory or be installed, on every worker too."
            ) from None
        _imported_sources[module_name] = sources
    function = getattr(module, function_name, None)
    if not callable(function):
        callable_names = [name for name, value in vars(module).items() if callable(value)]
        suggestion = format_suggestion(function_name, callable_names)
        raise UsageError(f'The module "{module_name}" has no function "{function_name}". {suggestion}')
    return function  # type: ignore[no-any-return]


def compute_code_digest(import_path: str) -> str:
    """Hash the code of an importable function.

    Args:
        import_path: "module:function".

    Returns:
        A hexadecimal digest.

    Raises:
        UsageError: If the function cannot be imported.
    """
    load_function(import_path)
    sources = _collect_sources(import_path.partition(":")[0])
    return xxhash.xxh3_128_hexdigest(repr(sorted(sources.items())).encode())


def compute_file_digest(path: str) -> str:
    """Hash a file's content, or the names and contents of a directory's files, except hidden ones.

    Args:
        path: A local file or directory.

    Returns:
        A hexadecimal digest.

    Raises:
        UsageError: If a file cannot be read.
    """
    root = Path(path).expanduser()
    entries = []
    try:
        files = sorted(root.rglob("*")) if root.is_dir() else [root]
        for file in files:
            parts = file.relative_to(root).parts
            if file.is_dir() or any(part.startswith((".", "__pycache__")) for part in parts):
                continue
            status = file.stat()
            entries.append([parts, _hash_content(file.absolute(), status.st_size, status.st_ctime_ns)])
    except OSError as error:
        raise UsageError(
            f"Cannot read {error.filename} in {os.getcwd()}, on which the transform depends: "
            f"{error.strerror}. It must exist at that path on every worker too."
        ) from None
    return compute_digest(entries)


@lru_cache(4096)
def _hash_content(file: Path, *change_token: int) -> str:
    """Cached, because each task checks the fingerprint, and the file may be a large model."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _invalidate_modules(module_names: Iterable[str]) -> None:
    for name in module_names:
        # Python reuses bytecode whose source has the same size and the same mtime, to the second.
        bytecode_path = getattr(sys.modules.pop(name, None), "__cached__", None)
        if bytecode_path:
            Path(bytecode_path).unlink(missing_ok=True)


def _collect_sources(module_name: str) -> dict[str, str]:
    """Return the normalised source of a module, and of the user's modules that it imports, by name."""
    import_root = _find_import_root(module_name)
    if import_root is None:
        return {}
    is_installed = import_root.name.endswith("-packages") or import_root == Path(os.__file__).parent
    sources: dict[str, str] = {}
    pending_names = [module_name]
    while pending_names:
        name = pending_names.pop()
        top_level_name = name.partition(".")[0]
        is_same_package = top_level_name == module_name.partition(".")[0]
        is_user_module = is_same_package or not (is_installed or top_level_name == "shardmill")
        stem = import_root.joinpath(*name.split("."))
        file = next(filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py"))), None)
        if is_user_module and file and name not in sources:
            package = name if file.stem == "__init__" else name.rpartition(".")[0]
            sources[name], imported_names = _parse_module(file.read_bytes(), file, package)
            pending_names += imported_names
    return sources


def _find_import_root(module_name: str) -> Path | None:
    """Return the directory that holds the module's top-level package, or None if it has no Python source."""
    if module_name == "__main__":
        raise ImportError("workers cannot import __main__, so name the script's file instead")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(module_name)
    if spec is None or not (spec.origin or "").endswith(".py"):
        return None
    depth = module_name.count(".") + bool(spec.submodule_search_locations)
    return Path(str(spec.origin)).parents[depth]


@lru_cache(1024)
def _parse_module(source: bytes, file: Path, package: str) -> tuple[str, list[str]]:
    """Return the module's normalised source, and the names of the modules that it may import."""
    tree = ast.parse(source, file)
    tree.body = [node for node in tree.body if not _is_main_block(node)]
    return ast.unparse(tree), list(_iter_imported_names(tree, package))


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def _iter_imported_names(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield origin
            yield from (f"{origin}.{alias.name}" for alias in node.names)
