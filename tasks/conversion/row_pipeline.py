"""The steps that follow the user's transform, in their order.

They are: resizing, the media rules, tokenising, the other rules, `keep` and, on append, the check against the
existing columns. Each takes a batch, records its violations, and returns the same rows.
"""

from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa

from shardmill.format.columns import Columns
from shardmill.format.types import JSON
from shardmill.format.values import to_values
from shardmill.tasks.config.row_settings import RowSettings
from shardmill.tasks.validation.casts import infer_array
from shardmill.tasks.validation.column_names import get_referenced_columns
from shardmill.tasks.validation.compatibility import SchemaCompatibilityCheck
from shardmill.tasks.validation.fields import get_field, iter_field_names, with_column
from shardmill.tasks.validation.rules import ColumnRuleCheck
from shardmill.tasks.validation.violations import Violations
lazy from shardmill.tasks.transforms.resize import resize_images
lazy from shardmill.tasks.transforms.tokenize import TokenizeStep
lazy from shardmill.tasks.validation.media import MediaCheck

Step = Callable[[pa.RecordBatch, Violations], pa.RecordBatch]


class RowPipeline:
    """Runs the steps on the batches of one shard.

    Args:
        settings: The settings of the run.
        existing_columns: The columns of the dataset that the rows are appended to, if any.
        flat_tensors: Whether that dataset stores tensors as format 1 did.
        use_second_engine: Whether gigatoken may be used.

    Attributes:
        seen_names: The dotted names of the columns and fields so far, if the settings name any column.
        columns_to_infer: The JSON columns that `narrow_json_columns` tries to narrow in the next batch.
    """

    def __init__(
        self,
        settings: RowSettings,
        existing_columns: Columns | None,
        flat_tensors: bool,
        use_second_engine: bool,
    ) -> None:
        self.seen_names: set[str] = set()
        self._kept_columns = settings.keep
        self._referenced_columns = get_referenced_columns(settings)
        self._typed_columns = {name for name, rule in settings.columns.items() if rule.type}
        self.columns_to_infer: set[str] = set()
        if existing_columns:
            self._typed_columns.update(existing_columns.element_specs)
        self._steps = list(self._iter_steps(settings, use_second_engine))
        if existing_columns:
            self._steps.append(SchemaCompatibilityCheck(existing_columns, settings.allow, flat_tensors))

    def run_steps(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, Violations]:
        """Run every step.

        Args:
            batch: The rows.

        Returns:
            The same rows in the same order, including the invalid ones, and the violations.

        Raises:
            UsageError: If a setting cannot be applied to these columns.
        """
        violations = Violations()
        if batch.num_rows:
            for step in self._steps:
                batch = step(batch, violations)
        return batch, violations

    def narrow_json_columns(self, batch: pa.RecordBatch, has_rejects: bool) -> pa.RecordBatch:
        """Infer a column's type again where only rejected rows made it JSON.

        A reader keeps a column as JSON to the end of its shard, so this continues in later batches.

        Args:
            batch: The accepted rows of a batch.
            has_rejects: Whether other rows of that batch were rejected.

        Returns:
            The same rows.
        """
        if not self._steps:
            return batch
        json_columns = {field.name for field in batch.schema if field.type == JSON}
        if has_rejects:
            self.columns_to_infer |= json_columns - self._typed_columns
        for name in json_columns & self.columns_to_infer:
            array = infer_array(to_values(batch[name]))
            if array.type == JSON or pa.types.is_struct(array.type):
                self.columns_to_infer.remove(name)
            else:
                batch = with_column(batch, name, array)
        return batch

    def _iter_steps(self, settings: RowSettings, use_second_engine: bool) -> Iterator[Step]:
        if settings.resize:
            yield partial(resize_images, settings.resize)
        if any(rule.media_type for rule in settings.columns.values()):
            yield MediaCheck(settings.columns)
        if settings.tokenize:
            yield TokenizeStep(settings, self._typed_columns, use_second_engine)
        if self._referenced_columns:
            yield self._record_names
        for name, rule in settings.columns.items():
            yield ColumnRuleCheck(name, rule)
        if settings.keep:
            yield self._select_columns

    def _record_names(self, batch: pa.RecordBatch, _: Violations) -> pa.RecordBatch:
        self.seen_names.update(iter_field_names(batch.schema))
        for name in self._referenced_columns - self.seen_names:  # A schema omits the keys inside JSON.
            if get_field(batch, name).null_count < batch.num_rows:
                self.seen_names.add(name)
        return batch

    def _select_columns(self, batch: pa.RecordBatch, _: Violations) -> pa.RecordBatch:
        return pa.RecordBatch.from_pydict({name: get_field(batch, name) for name in self._kept_columns})
