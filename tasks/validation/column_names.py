"""Detect a misspelt column name in the settings."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardmill.errors import UsageError, format_suggestion
from shardmill.format.columns import Columns, match_column_names
from shardmill.format.types import JSON
from shardmill.tasks.config.row_settings import RowSettings
from shardmill.tasks.validation.fields import iter_field_names, resolve_field_path


class _Reference(NamedTuple):
    setting: str
    column: str


def get_referenced_columns(settings: RowSettings) -> set[str]:
    """Collect the names that `validate_column_names` may check.

    Args:
        settings: The settings of a run.

    Returns:
        Every dotted column name in `settings`.
    """
    references = [*_iter_run_references(settings), *_iter_fingerprinted_references(settings)]
    return {reference.column for reference in references}


def validate_column_names(
    settings: RowSettings, seen_names: Iterable[str], existing: Columns | None = None
) -> None:
    """Check that each column that `settings` names occurs in the run's rows or in the dataset.

    Args:
        settings: The settings of the run.
        seen_names: The dotted names of the columns and fields in the run's rows.
        existing: The dataset's columns. If it has any, the run that created it has already checked the
            fingerprinted settings.

    Raises:
        UsageError: If a name occurs in neither.
    """
    known_names = set(seen_names)
    json_columns = []
    references = list(_iter_run_references(settings))
    if existing and existing.element_specs:
        known_names.update(iter_field_names(existing.schema))
        json_columns = [field.name for field in existing.schema if field.type == JSON]
    else:
        references += _iter_fingerprinted_references(settings)
    if not known_names:
        return
    candidates = sorted(known_names)
    for setting, name in references:
        is_known = bool(match_column_names(name, candidates)) if setting == "resize" else name in known_names
        if not is_known and resolve_field_path(name, json_columns) is None:
            suggestion = format_suggestion(name, candidates)
            raise UsageError(f'{setting} names the column "{name}", which no row has. {suggestion}')


def _iter_fingerprinted_references(settings: RowSettings) -> Iterator[_Reference]:
    for entry in settings.tokenize:
        explicit_tools = entry.to_stored().get("tools")  # The default column of tools is optional.
        for name in filter(None, (entry.column, entry.prompt, explicit_tools)):
            yield _Reference("tokenize", name)
    for setting in ("resize", "columns", "keep"):
        for name in getattr(settings, setting):
            yield _Reference(setting, name)


def _iter_run_references(settings: RowSettings) -> Iterator[_Reference]:
    """Yield the references of the settings that may differ between the runs on one dataset."""
    if settings.unique:
        yield _Reference("unique", settings.unique.column)
    for name in settings.allow:
        yield _Reference("allow", name)
