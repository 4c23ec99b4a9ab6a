"""CSV and TSV shards. A row's position is the number of its first line."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import override

import pyarrow as pa

from shardmill.discover.formats import get_file_name
from shardmill.discover.shard import Shard
from shardmill.format.csv.options import CsvOptions
from shardmill.format.csv.records import RecordBlock
from shardmill.format.csv.schemas import ColumnTypes, decode_schema, encode_schema, resolve_schemas
from shardmill.format.csv.table import ColumnClasses, CsvTable
from shardmill.table.rejects import Reject
from shardmill.tasks.readers.base import FormatReader, PrepareContext
from shardmill.tasks.readers.rows import ReadOptions, Rows
from shardmill.tasks.readers.shard_bytes import ShardBytes


class CsvReader(FormatReader):
    """Reads CSV shards under column types that all shards of a run share."""

    @override
    def read_rows(self, shard_bytes: ShardBytes, options: ReadOptions) -> Iterator[Rows]:
        """Parse under the shard's `csv_schema`, or under the types of its own cells if it has none."""
        shard = shard_bytes.shard
        if shard.csv_schema:
            schema = decode_schema(shard.csv_schema)
        else:
            [schema] = resolve_schemas([classify_shard(shard)], {})
        for parsed in _open_table(shard_bytes).read_batches(schema):
            get_raw_record = partial(_get_record, parsed.block)
            rejects = [
                Reject(*record, get_raw_record(record.line_number)) for record in parsed.invalid_records
            ]
            yield Rows(parsed.batch, parsed.line_numbers, get_raw_record, parsed.record_count, rejects)

    @override
    def prepare_shards(self, shards: Sequence[Shard], context: PrepareContext) -> Sequence[Shard]:
        """Classify the cells of all shards, and set `csv_schema` on each one that can be read."""
        established_types = context.find_established_types()
        csv_options = add_text_columns(context.settings.csv, established_types)
        shards = [replace(shard, csv_options=csv_options) for shard in shards]
        classes_by_url = context.map_shards(classify_shard, shards)
        schemas = resolve_schemas(list(classes_by_url.values()), established_types)
        schema_by_url = dict(zip(classes_by_url, map(encode_schema, schemas), strict=True))
        return [replace(shard, csv_schema=schema_by_url.get(shard.url, shard.csv_schema)) for shard in shards]


def add_text_columns(options: CsvOptions, established_types: ColumnTypes) -> CsvOptions:
    """Mark the columns that are known to be strings, so that their cells are not classified.

    Args:
        options: The `csv` setting.
        established_types: The types that the dataset and the settings impose.

    Returns:
        `options`, with those columns added to `text_columns`.
    """
    names = [name for name, data_type in established_types.items() if data_type == pa.string()]
    return replace(options, text_columns=(*options.text_columns, *names))


def classify_shard(shard: Shard) -> ColumnClasses:
    """Read a complete CSV shard in order to infer its types.

    Args:
        shard: The shard.

    Returns:
        The cell classes of each column.

    Raises:
        BadShardError: If it cannot be parsed.
    """
    with closing(ShardBytes(shard)) as shard_bytes:
        return _open_table(shard_bytes).classify_columns()


def _open_table(shard_bytes: ShardBytes) -> CsvTable:
    shard = shard_bytes.shard
    suffixes = get_file_name(shard.url).lower().split(".")[1:]
    default_delimiter = "\t" if "tsv" in suffixes else ","
    return CsvTable(shard_bytes.open().iter_remaining(), shard.csv_options, default_delimiter)


def _get_record(block: RecordBlock, line_number: int) -> bytes:
    return block.records[bisect_left(block.line_numbers, line_number)].rstrip(b"\r\n")
