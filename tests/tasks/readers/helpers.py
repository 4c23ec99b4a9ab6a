"""Read shards as ingestion and the loader do together: each batch is conformed to the merged schema."""

import json
import math
from dataclasses import dataclass

import pyarrow as pa

from shardmill.discover.formats import detect_format
from shardmill.discover.shard import Shard
from shardmill.format.columns import Columns
from shardmill.format.types import format_type
from shardmill.format.values import conform_batch, to_rows
from shardmill.storage.listing import stat_file
from shardmill.tasks.readers.reading import load_reader, read_shard
from shardmill.tasks.readers.rows import ReadOptions
from shardmill.tasks.readers.shard_bytes import ShardBytes, sum_hashes


@dataclass
class ReadResult:
    batches: list
    positions: list
    rejects: list

    @property
    def schema(self):
        return Columns.merge([Columns.from_batch(batch) for batch in self.batches]).schema

    @property
    def types(self):
        return {field.name: format_type(field.type) for field in self.schema}

    @property
    def table(self):
        schema = self.schema
        return pa.Table.from_batches([conform_batch(batch, schema) for batch in self.batches], schema)

    @property
    def rows(self):
        schema = self.schema
        return [row for batch in self.batches for row in to_rows(conform_batch(batch, schema))]

    @property
    def reject_reasons(self):
        return [(reject.position, reject.reason) for reject in self.rejects]


def make_shard(path, partitions=None):
    return Shard(stat_file(str(path)), detect_format(str(path)), json.dumps(partitions or {}))


def iter_rows(shard, **options):
    return read_shard(ShardBytes(shard), ReadOptions(**options))


def read_in_spans(shard, target_bytes):
    """Return the batches and the content hash, reading each span as a separate worker would."""
    spans = load_reader(shard.format).split_shard(shard, target_bytes)
    span_bytes = [ShardBytes(shard, span.row_groups) for span in spans] or [ShardBytes(shard)]
    batches = [rows for shard_bytes in span_bytes for rows in read_shard(shard_bytes, ReadOptions())]
    return batches, sum_hashes(shard_bytes.content_hash for shard_bytes in span_bytes)


def read_shards(*shards, partitions=None, **options):
    result = ReadResult([], [], [])
    for shard_or_path in shards:
        shard = shard_or_path if isinstance(shard_or_path, Shard) else make_shard(shard_or_path, partitions)
        for rows in iter_rows(shard, **options):
            rows.batch.validate(full=True)
            assert rows.read_count == rows.batch.num_rows + len(rows.rejects)
            assert len(rows.positions) == rows.batch.num_rows
            if rows.batch.num_rows:
                result.batches.append(rows.batch)
            result.positions += rows.positions
            result.rejects += rows.rejects
    return result


def is_equivalent(actual, expected):
    """Compare values, allowing two normalizations: None for an absent field, and a float for an integer."""
    if isinstance(expected, dict):
        return (
            isinstance(actual, dict)
            and actual.keys() >= expected.keys()
            and all(is_equivalent(value, expected.get(key)) for key, value in actual.items())
        )
    if isinstance(expected, list | tuple):
        return (
            type(actual) is type(expected)
            and len(actual) == len(expected)
            and all(map(is_equivalent, actual, expected, strict=False))
        )
    if isinstance(expected, float):
        return isinstance(actual, float) and (
            repr(actual) == repr(expected) or math.isnan(actual) & math.isnan(expected)
        )
    return actual == expected and (
        type(actual) is type(expected) or (type(actual), type(expected)) == (float, int)
    )
