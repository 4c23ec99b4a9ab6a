"""The column types that a dataset and its settings impose on new CSV files."""

from collections.abc import Iterable

from shardmill.format.columns import Columns
from shardmill.format.csv.schemas import ColumnTypes, get_parse_type, merge_schemas
from shardmill.format.root import Root
from shardmill.table.records import ShardRecord
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.config.type_names import parse_type


def find_established_types(
    settings: Settings, root: Root | None, records: Iterable[ShardRecord]
) -> ColumnTypes:
    """Collect the types under which text must be parsed. Declared types take precedence.

    Stored and declared types describe the output of a transform, so they apply only if there is none.

    Args:
        settings: The settings of the run.
        root: The root of the current version, or None for a new dataset.
        records: The records of that version.

    Returns:
        The parse type of each column that has one.
    """
    types = {} if settings.rebuild else merge_schemas(record.csv_schema for record in records)
    if settings.transform:
        return types
    if root and root.row_count and not settings.rebuild:
        types |= {
            field.name: get_parse_type(field.type) for field in Columns.from_stored(root.columns).schema
        }
    declared_types = {name: parse_type(rule.type) for name, rule in settings.columns.items() if rule.type}
    return types | {name: get_parse_type(data_type) for name, data_type in declared_types.items()}
