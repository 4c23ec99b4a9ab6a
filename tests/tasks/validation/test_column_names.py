"""A setting that names an absent column is an error."""

import pytest

from shardmill.errors import UsageError
from shardmill.format.columns import Columns
from shardmill.tasks.conversion.batch_processor import BatchProcessor
from shardmill.tasks.validation.column_names import validate_column_names
from tests.tasks.row_processing import (
    make_batch,
    make_rows,
    make_settings,
)


def test_column_in_only_some_shards_is_accepted():
    row_settings = make_settings(columns={"score": {"min": 0}, "meta.a": "int8"}, keep=["text", "score"])
    processor = BatchProcessor(row_settings)
    processor(make_rows([{"text": "a", "meta": {"a": 1}}, {"text": "b", "meta": 3}]))
    with pytest.raises(UsageError, match='columns names the column "score"'):
        validate_column_names(row_settings, processor.seen_names)
    validate_column_names(
        row_settings, processor.seen_names, existing=Columns.from_batch(make_batch([{"text": "a"}]))
    )
    processor(make_rows([{"score": 1}]))
    validate_column_names(row_settings, processor.seen_names)


@pytest.mark.parametrize(
    "overrides",
    [{"columns": {"txet": "string"}}, {"keep": "txet"}, {"unique": "txet"}, {"allow": {"txet": "nulls"}}],
)
def test_misspelt_column_error_suggests_the_closest_name(overrides):
    row_settings = make_settings(**overrides)
    processor = BatchProcessor(row_settings)
    processor(make_rows([{"text": "a", "id": 1}]))
    with pytest.raises(UsageError, match='Did you mean "text"'):
        validate_column_names(row_settings, processor.seen_names)
