"""How the columns of two versions differ, and which differences would break a training job."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import yaml

from shardmill.errors import SchemaError
from shardmill.format.columns import Columns, ElementSpec
from shardmill.format.types import JSON, format_type, is_list, is_number, iter_leaves
from shardmill.tasks.config.row_settings import Allowance
from shardmill.tasks.validation.casts import is_object_list, is_untyped

AllowedChanges = Mapping[str, Collection[Allowance]]
"""The value of the `allow` setting."""


@dataclass(frozen=True)
class ColumnChange:
    """One difference between two versions of a column.

    Attributes:
        column: The column's name.
        change_type: What has changed.
        description: The text that follows the name in a message.
        allowances: Any one of these permits the change. If there is none, the change is always permitted.
    """

    column: str
    change_type: Literal["new", "first values", "new fields", "type", "element spec"]
    description: str
    allowances: tuple[Allowance, ...] = ()

    def __str__(self) -> str:
        return f'"{self.column}" {self.description}.'


def find_schema_changes(old: Columns, new: Columns) -> list[ColumnChange]:
    """Compare two sets of columns.

    Args:
        old: The columns of a version.
        new: The union of `old` and the columns of further rows.

    Returns:
        The differences, in the order of the columns of `new`.
    """
    changes: list[ColumnChange] = []
    for field in new.schema:
        if field.name in old.element_specs:
            changes += _iter_column_changes(field.name, old, new)
        else:
            changes.append(ColumnChange(field.name, "new", f"is new, as {format_type(field.type)}"))
    return changes


def validate_schema_changes(changes: Iterable[ColumnChange], allowed: AllowedChanges) -> None:
    """Check that each change is harmless or explicitly allowed.

    Args:
        changes: The result of `find_schema_changes`.
        allowed: The `allow` setting.

    Raises:
        SchemaError: For the first change that is neither.
    """
    for change in changes:
        if change.allowances and set(change.allowances).isdisjoint(allowed.get(change.column, ())):
            raise SchemaError(
                f"{change} That could break a training job, so nothing is published. "
                f"{format_allow_hint(change.column, change.allowances, allowed)}"
            )


def format_allow_hint(column: str, allowances: Iterable[Allowance], allowed: AllowedChanges) -> str:
    """Tell the user how to permit a change.

    Args:
        column: The column that would change.
        allowances: The allowances to add for it.
        allowed: The current `allow` setting.

    Returns:
        A sentence that ends in the complete new `allow` line, ready to be pasted.
    """
    setting = {name: list(current) for name, current in allowed.items()}
    setting[column] = list(dict.fromkeys([*setting.get(column, ()), *allowances]))
    line = yaml.safe_dump(setting, default_flow_style=True, allow_unicode=True, width=2**30).strip()
    return f"To accept it, set in the config file: allow: {line}"


def is_compatible_change(old: pa.DataType, new: pa.DataType, element_spec: ElementSpec) -> bool:
    """Determine whether a training job would receive a column's existing values unchanged.

    Args:
        old: The column's current type.
        new: Its new type.
        element_spec: Its current shape in a batch.

    Returns:
        Whether `new` only adds fields and types the untyped parts. Objects that batches hold in a Python list
        may also become JSON, since that gives the same list.
    """
    if old == new or is_untyped(old):
        return True
    if is_object_list(old) and (new == JSON or is_object_list(new)):
        return True
    if pa.types.is_struct(old) and pa.types.is_struct(new):
        field_specs = element_spec if isinstance(element_spec, dict) else {}
        return all(
            field.name in new.names
            and is_compatible_change(field.type, new.field(field.name).type, field_specs.get(field.name))
            for field in old
        )
    if pa.types.is_struct(old):
        return new == JSON and element_spec is None
    if pa.types.is_map(old) and pa.types.is_map(new):
        return old.key_type == new.key_type and is_compatible_change(old.item_type, new.item_type, None)
    if not (is_list(old) and is_list(new)):
        return False
    has_same_size = getattr(old, "list_size", None) == getattr(new, "list_size", None)
    return has_same_size and is_compatible_change(old.value_type, new.value_type, None)


def relax_list_sizes(data_type: pa.DataType) -> pa.DataType:
    """Remove the size constraints from a type.

    Args:
        data_type: Any type.

    Returns:
        The type with a variable-length list in place of each fixed-size list.
    """
    if pa.types.is_struct(data_type):
        return pa.struct({field.name: relax_list_sizes(field.type) for field in data_type})
    if pa.types.is_map(data_type):
        return pa.map_(data_type.key_type, relax_list_sizes(data_type.item_type))
    return pa.list_(relax_list_sizes(data_type.value_type)) if is_list(data_type) else data_type


def _iter_column_changes(name: str, old: Columns, new: Columns) -> Iterator[ColumnChange]:
    old_type = old.schema.field(name).type
    new_type = new.schema.field(name).type
    old_spec = old.element_specs[name]
    if old_type != new_type:
        yield _classify_type_change(name, old_type, new_type, old_spec)
    for allowances in dict.fromkeys(_iter_spec_allowances(old_spec, new.element_specs[name], new_type)):
        cause = "nulls or other lengths" if "ragged" in allowances else "nulls"
        description = f"gains {cause}, so batches hold it as a plain list"
        yield ColumnChange(name, "element spec", description, allowances)


def _classify_type_change(
    name: str, old_type: pa.DataType, new_type: pa.DataType, old_spec: ElementSpec
) -> ColumnChange:
    if is_untyped(old_type):
        return ColumnChange(name, "first values", f"has its first values, as {format_type(new_type)}")
    description = f"changes from {format_type(old_type)} to {format_type(new_type)}"
    if is_compatible_change(old_type, new_type, old_spec):
        return ColumnChange(name, "new fields", description)
    if is_compatible_change(relax_list_sizes(old_type), relax_list_sizes(new_type), old_spec):
        return ColumnChange(name, "type", description, ("ragged", "type"))
    return ColumnChange(name, "type", description, ("type",))


def _iter_spec_allowances(
    old: ElementSpec, new: ElementSpec, data_type: pa.DataType
) -> Iterator[tuple[Allowance, ...]]:
    """Yield the possible causes of each lost element spec, unless the new `data_type` cannot have one."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old:
            if name in new:
                yield from _iter_spec_allowances(old[name], new[name], data_type.field(name).type)
    elif isinstance(old, dict) and pa.types.is_struct(data_type):
        yield ("nulls",)
    elif isinstance(old, list) and old != new and all(is_number(leaf) for _, leaf in iter_leaves(data_type)):
        yield ("nulls", "ragged") if old else ("nulls",)
