"""The live rows of one Parquet file of a Delta table, under the table's schema."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import override

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardmill.discover.shard import Shard
from shardmill.errors import BadShardError
from shardmill.format.block import compute_digest
from shardmill.format.nested import get_items, replace_fields, replace_items
from shardmill.format.parquet.footer import read_footer
from shardmill.format.types import format_type
from shardmill.storage.download import get_file_size, read_range
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.listing import stat_file
from shardmill.storage.seekable import SeekableFile
from shardmill.tasks.readers import parquet
from shardmill.tasks.readers.base import TableReader
from shardmill.tasks.readers.delta.live_rows import FIELD_ID, PHYSICAL_NAME, LiveRows, describe_field
from shardmill.tasks.readers.delta.log import DeltaTable
from shardmill.tasks.readers.rows import ReadOptions, Rows, make_columnless_batch
from shardmill.tasks.readers.shard_bytes import ShardBytes

_PARQUET_FIELD_ID = b"PARQUET:field_id"


class DeltaReader(TableReader):
    """Opens Delta tables, and reads their data files."""

    @override
    def open_table(self, access_url: str, options: StorageOptions | None) -> DeltaTable:
        return DeltaTable(access_url, options)

    @override
    def read_rows(self, shard_bytes: ShardBytes, options: ReadOptions) -> Iterator[Rows]:
        live_rows = _get_live_rows(shard_bytes.shard)
        deleted_mask = np.unpackbits(np.frombuffer(live_rows.deletion_bitmap, np.uint8)).view(bool)
        parquet_shard = Shard(_stat_data_file(shard_bytes.shard), "parquet")
        convert_batch = partial(_convert_batch, live_rows=live_rows)
        with closing(ShardBytes(parquet_shard, on_bytes=shard_bytes.on_bytes)) as parquet_bytes:
            source, parquet_file = parquet.open_file(parquet_bytes)
            shard_bytes.hashes.append(_compute_content_hash(live_rows, parquet_file.written_schema))
            for rows in parquet.read_row_groups(parquet_bytes, source, parquet_file, convert_batch):
                yield _drop_deleted_rows(rows, deleted_mask)

    @override
    def hash_shard(self, shard_bytes: ShardBytes) -> None:
        """Only the file's footer is read."""
        file = _stat_data_file(shard_bytes.shard)
        _, written_schema = read_footer(SeekableFile(get_file_size(file), partial(read_range, file)))
        shard_bytes.hashes.append(_compute_content_hash(_get_live_rows(shard_bytes.shard), written_schema))


def _get_live_rows(shard: Shard) -> LiveRows:
    assert isinstance(shard.table_entry, LiveRows)
    return shard.table_entry


def _stat_data_file(shard: Shard) -> File:
    """Return the file with its own URL and the store's change token, instead of those from the log."""
    return stat_file(shard.file.access_url, shard.file.options)


def _drop_deleted_rows(rows: Rows, file_deleted_mask: npt.NDArray[np.bool_]) -> Rows:
    """Rows beyond the end of `file_deleted_mask` are live."""
    batch = rows.batch
    first_position = rows.positions[0] if rows.read_count else 1
    deleted_mask = file_deleted_mask[first_position - 1 :][: len(batch)].copy()
    deleted_mask.resize(len(batch), refcheck=False)
    positions = (first_position + np.flatnonzero(~deleted_mask)).tolist()
    live_batch = batch.filter(~deleted_mask) if deleted_mask.any() else batch
    return replace(rows, batch=live_batch, positions=positions, read_count=len(live_batch))


def _compute_content_hash(live_rows: LiveRows, written_schema: pa.Schema) -> str:
    """Hash only the table's columns that the file has, so that adding a column converts no file again."""
    indices = _match_fields(live_rows.schema, written_schema, live_rows.mapping_mode)
    columns = [
        (index, describe_field(field))
        for field, index in zip(live_rows.schema, indices, strict=True)
        if index is not None or field.name in live_rows.partition.schema.names
    ]
    return compute_digest([live_rows.file_digest, columns])


def _convert_batch(batch: pa.RecordBatch, live_rows: LiveRows) -> pa.RecordBatch:
    """Return those of the table's columns that the file or its partition has."""
    indices = _match_fields(live_rows.schema, batch.schema, live_rows.mapping_mode)
    columns = {}
    for field, index in zip(live_rows.schema, indices, strict=True):
        if field.name in live_rows.partition.schema.names:
            columns[field.name] = pa.repeat(live_rows.partition[field.name][0], len(batch))
        elif index is not None:
            columns[field.name] = _convert_array(batch[index], field.type, live_rows.mapping_mode, field.name)
    return pa.record_batch(columns) if columns else make_columnless_batch(len(batch))


def _match_fields(
    table_fields: pa.Schema | pa.StructType, file_fields: pa.Schema | pa.StructType, mapping_mode: str
) -> list[int | None]:
    """Return the index in `file_fields` of each of `table_fields`, or None if the file lacks it."""
    if mapping_mode == "id":
        file_keys = [(field.metadata or {}).get(_PARQUET_FIELD_ID) for field in file_fields]
        if not any(file_keys):
            raise BadShardError(
                "its columns have no Parquet field ids, which delta.columnMapping.mode=id requires. "
                "Write it again."
            )
        table_keys = [field.metadata[FIELD_ID] for field in table_fields]
    else:  # Delta's names are case-insensitive.
        file_keys = [name.lower() for name in file_fields.names]
        table_keys = [_get_physical_name(field, mapping_mode).lower() for field in table_fields]
    index_by_key = {key: index for index, key in enumerate(file_keys)}
    return [index_by_key.get(key) for key in table_keys]


def _get_physical_name(field: pa.Field, mapping_mode: str) -> str:
    return str(field.metadata[PHYSICAL_NAME].decode() if mapping_mode == "name" else field.name)


def _convert_array(array: pa.Array, data_type: pa.DataType, mapping_mode: str, path: str) -> pa.Array:
    """Return a file's values under the table's `data_type`. A struct field that the file lacks is null."""
    array = getattr(array, "storage", array)
    if array.null_count == len(array):
        return pa.nulls(len(array), data_type)
    if pa.types.is_struct(data_type) and isinstance(array, pa.StructArray):
        children = []
        for field, index in zip(data_type, _match_fields(data_type, array.type, mapping_mode), strict=True):
            child = pa.nulls(len(array)) if index is None else array.field(index)
            children.append(_convert_array(child, field.type, mapping_mode, f"{path}.{field.name}"))
        return replace_fields(array, children, data_type)
    if pa.types.is_map(data_type) and isinstance(array, pa.MapArray):
        entries, entry_type = get_items(array), data_type.field(0).type
        children = [
            _convert_array(child, field.type, mapping_mode, path)
            for child, field in zip(entries.flatten(), entry_type, strict=True)
        ]
        return replace_items(array, replace_fields(entries, children, entry_type), data_type)
    if pa.types.is_list(data_type) and hasattr(array.type, "value_field"):
        items = _convert_array(get_items(array), data_type.value_type, mapping_mode, path)
        return replace_items(array, items, data_type)
    try:
        return array.cast(data_type)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError:
        raise BadShardError(
            f'its column "{path}" is {format_type(array.type)}, and does not fit the type in the '
            f"table's log, {format_type(data_type)}. Write it again."
        ) from None
