"""Run rows through a `BatchProcessor`, as a conversion does."""

import json

import pyarrow as pa

from shardmill.format.columns import Columns
from shardmill.format.values import to_rows
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.conversion.batch_processor import BatchProcessor
from shardmill.tasks.readers.inference import build_batch
from shardmill.tasks.readers.rows import Rows


def make_settings(**settings):
    return Settings.parse({"sources": "raw", "dataset": "data", **settings})


def make_batch(data):
    """Build a batch from a dict of columns, or from a list of rows with the types that a reader infers."""
    return build_batch(data) if isinstance(data, list) else pa.record_batch(data)


def make_rows(data):
    batch = make_batch(data)
    return Rows(
        batch, range(1, batch.num_rows + 1), lambda position: json.dumps(position).encode(), batch.num_rows
    )


def process_rows(data, existing=None, **settings):
    """Process `data` as an append to the rows in `existing`, and check that the row counts add up."""
    columns = None if existing is None else Columns.from_batch(make_batch(existing))
    result = BatchProcessor(make_settings(**settings), columns)(make_rows(data))
    for batch in result.batches:
        batch.validate(full=True)
    kept_count = len(get_kept_rows(result))
    assert result.read_count + result.added_count == kept_count + len(result.rejects) + result.dropped_count
    assert all(json.loads(reject.raw) == reject.position for reject in result.rejects)
    return result


def get_kept_rows(result):
    return [row for batch in result.batches for row in to_rows(batch)]


def get_rejected_positions(result):
    return [reject.position for reject in result.rejects]
