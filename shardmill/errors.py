"""The exceptions that shardmill raises deliberately. A message names the object, the value and the fix."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_MAX_LISTED_CHOICES = 20


class ShardmillError(Exception):
    """The base class of all shardmill errors. The command line prints it without a traceback."""


class UsageError(ShardmillError, ValueError):
    """An argument, a setting or a column name is invalid."""


class MissingExtraError(ShardmillError, ImportError):
    """A feature requires an extra that is not installed."""


class StorageError(ShardmillError):
    """A file could not be read or written, even after retries."""


class NotFoundError(StorageError):
    """A file or dataset does not exist."""


class DiskFullError(StorageError):
    """The disk has no space for a file."""


class ChangedError(StorageError):
    """A file was modified after it was listed. The argument is its URL."""

    def __str__(self) -> str:
        return f"{self.args[0]} changed while it was being read. Run again once it is complete."


class DatasetError(ShardmillError):
    """A dataset cannot be opened as requested: its format is newer, or the version is unknown or expired."""


class CorruptionError(DatasetError):
    """A stored file is missing, or does not match its checksum."""


class AmbiguousSourceError(ShardmillError):
    """Concatenating a source's files would produce rows that the user cannot have intended."""


class SchemaError(ShardmillError):
    """No single type represents all values of a column exactly."""


class BadShardError(ShardmillError):
    """A shard cannot be read completely, so none of its rows may be used. The message is the cause."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Convert a failed import into an error that gives the installation command.

    Args:
        extra: The extra that provides the modules that are imported inside the context.

    Raises:
        MissingExtraError: If a module is not installed.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed. Install it with: pip install 'shardmill[{extra}]'"
        ) from None


def validate_installed(module: str, extra: str) -> None:
    """Check that a module is installed, without importing it.

    Args:
        module: The module's name.
        extra: The extra that provides it.

    Raises:
        MissingExtraError: If `module` is not installed.
    """
    with needs_extra(extra):
        if module not in sys.modules and find_spec(module) is None:
            raise ModuleNotFoundError(name=module)


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Suggest a correction for a misspelt name.

    Args:
        name: The invalid name.
        valid_names: The names that are accepted.

    Returns:
        A sentence with the closest valid name or, if none is close, a list of the valid names.
    """
    choices = list(valid_names)
    close_matches = difflib.get_close_matches(name, choices, n=1)
    if close_matches:
        return f'Did you mean "{close_matches[0]}"?'
    listed_choices = ", ".join(choices[:_MAX_LISTED_CHOICES]) or "(none)"
    ellipsis = ", ..." if len(choices) > _MAX_LISTED_CHOICES else ""
    return f"Choose from: {listed_choices}{ellipsis}."


def validate_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Check a parameter that has a fixed set of values.

    Args:
        name: The parameter's name.
        value: Its value.
        choices: The valid values.

    Raises:
        UsageError: If `value` is not in `choices`.
    """
    if value not in choices:
        raise UsageError(f"{name} is {value!r}. Choose from: {', '.join(choices)}.")
