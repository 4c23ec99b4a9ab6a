"""Keep libraries from importing optional modules that shardmill does not need."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder

lazy import pyarrow as pa


def disable_pandas_detection() -> None:
    """Keep pyarrow from importing pandas, which would take a third of this process's start-up time.

    pyarrow tries that import once, when it builds its first array. It no longer recognizes pandas objects
    after a failure, so call this only in a process that runs no user's code.
    """
    with hide_modules(["pandas"]):
        pa.array([0])


@contextmanager
def hide_modules(names: Collection[str]) -> Iterator[None]:
    """Treat modules as not installed, unless they are already imported.

    Args:
        names: The names of top-level modules.
    """
    finder = _ModuleHider(names)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _ModuleHider(MetaPathFinder):
    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in self._names:
            raise ModuleNotFoundError(f"{name} is hidden from this process.", name=name)
