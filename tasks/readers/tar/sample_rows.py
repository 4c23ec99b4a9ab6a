"""Convert samples to rows, with the column `__key__` and one column for each field.

A field's last extension selects its decoder. A field without a decoder is stored as bytes.
"""

import gzip
import io
import re
import tarfile
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa

from shardmill.format.types import MAX_COLUMNS, validate_column_count
from shardmill.table.rejects import Reject
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.decode import InvalidValueError, decode_json, decode_text
from shardmill.tasks.readers.inference import ColumnBuilder, collect_column_names, compute_offsets
from shardmill.tasks.readers.rows import ReadOptions, Rows, make_columnless_batch
from shardmill.tasks.readers.tar.key_split import KeySplitValidator
from shardmill.tasks.readers.tar.members import FILE
from shardmill.tasks.readers.tar.samples import KEY_COLUMN, KEY_SPLIT_ADVICE, Sample

FieldDecoder = Callable[[bytes | memoryview], Any]

_FIXED_NAMES_ADVICE = "Give the fields fixed names in a row transform."
_INTEGER = re.compile(rb"\s*[-+]?\d{1,100}\s*")
_GZIP_READ_BYTES = 2**16


def _decode_class_index(data: bytes | memoryview) -> int:
    text = bytes(data).removeprefix(BOM_UTF8)
    if not _INTEGER.fullmatch(text):
        detail = f"expected an integer, got {text[:40]!r}. Use the extension .txt for a text label."
        raise InvalidValueError("cls is no integer", detail)
    return int(text)


_DECODERS: dict[str, FieldDecoder] = {"cls": _decode_class_index, "json": decode_json, "txt": decode_text}


def convert_samples(
    samples: Iterable[Sample], options: ReadOptions, validator: KeySplitValidator | None = None
) -> Iterator[Rows]:
    """Decode and batch samples.

    Args:
        samples: All samples of one shard. Their fields are decoded in place.
        options: The reader's options.
        validator: Checks the field names, if the user has not set `key_split`.

    Yields:
        Batches of rows, whose positions are sample numbers. A sample with an invalid field is rejected.

    Raises:
        BadShardError: If `validator` fails, or the fields exceed a limit on their number or size.
    """
    schema = pa.schema([(KEY_COLUMN, pa.string())])
    position = 1
    for sample_batch in _decode_in_batches(samples):
        if validator:
            validator.add_samples(sample_batch)
        rows = _build_rows(sample_batch, position, schema, options)
        schema = rows.batch.schema
        position += len(sample_batch)
        yield rows
    if validator:
        validator.finish()


def _decode_in_batches(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    batch_bytes = 0
    field_names: set[str] = set()
    for sample in samples:
        _decode_fields(sample)
        batch.append(sample)
        batch_bytes += sample.size
        field_names.update(sample.fields)
        if batch_bytes >= limits.BATCH_BYTES or len(batch) * len(field_names) >= limits.BATCH_CELLS:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch


def _decode_fields(sample: Sample) -> None:
    """Replace each field's content with its decoded value, or record the first error."""
    for field, content in sample.fields.items():
        decoder = _find_decoder(field)
        if decoder is None or sample.error:
            continue
        try:
            if field.endswith(".gz"):
                content = _decompress_gzip(content, limits.MAX_LINE_BYTES - sample.size)
                sample.size += len(content)
            sample.fields[field] = decoder(content)
        except InvalidValueError as error:
            name = f"{sample.key.decode()}.{field}"
            sample.error = InvalidValueError(error.reason, f"in {name!r}, {error.detail}")


@lru_cache(maxsize=MAX_COLUMNS)
def _find_decoder(field: str) -> FieldDecoder | None:
    return _DECODERS.get(field.removesuffix(".gz").rpartition(".")[2])


def _decompress_gzip(data: bytes | memoryview, max_bytes: int) -> bytes:
    buffers = []
    total_bytes = 0
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            for buffer in iter(partial(file.read1, _GZIP_READ_BYTES), b""):
                total_bytes += len(buffer)
                if total_bytes > max_bytes:
                    subject = "a sample's gzipped text"
                    raise limits.create_size_error(subject, limits.MAX_LINE_BYTES, "Split it.")
                buffers.append(buffer)
    except (OSError, EOFError, zlib.error) as error:
        detail = f"the gzip data is corrupt ({error}). Write it again."
        raise InvalidValueError("damaged gzip", detail) from None
    return b"".join(buffers)


def _build_rows(
    samples: list[Sample], first_position: int, previous_schema: pa.Schema, options: ReadOptions
) -> Rows:
    def get_raw_record(position: int) -> bytes:
        return _encode_as_tar(samples[position - first_position])

    positions: list[int] = []
    rejects: list[Reject] = []
    row_values: list[dict[str, Any]] = []
    for position, sample in enumerate(samples, first_position):
        if sample.error:
            rejects.append(sample.error.to_reject(position, get_raw_record(position)))
        else:
            positions.append(position)
            row_values.append(
                {KEY_COLUMN: sample.key.decode(), **sample.fields, **(sample.extra_values or {})}
            )
    rows = Rows(make_columnless_batch(len(row_values)), positions, get_raw_record, len(samples), rejects)
    if options.as_values:
        return replace(rows, values=list(map(_copy_views, row_values)))
    extra_names = {KEY_COLUMN}.union(*(sample.extra_values for sample in samples if sample.extra_values))
    return replace(rows, batch=_build_batch(row_values, extra_names, previous_schema, options))


def _build_batch(
    rows: list[dict[str, Any]], extra_names: set[str], previous_schema: pa.Schema, options: ReadOptions
) -> pa.RecordBatch:
    """Build the columns. `extra_names` are those that come from no member, and so are never raw bytes."""
    previous_types = dict(zip(previous_schema.names, previous_schema.types, strict=True))
    names = list(dict.fromkeys([*previous_types, *collect_column_names(rows)]))
    if options.key_split:  # An explicit choice applies however sparse the columns are.
        validate_column_count(len(names), _FIXED_NAMES_ADVICE)
    else:
        limits.validate_field_count(rows, len(names), f"{_FIXED_NAMES_ADVICE} {KEY_SPLIT_ADVICE}")
    builder = ColumnBuilder(is_parsed_json=True, json_names=options.json_names)
    columns = []
    for name in names:
        values = [row.get(name) for row in rows]
        was_inferred = previous_types.get(name, pa.binary()) != pa.binary()
        if name in extra_names or _find_decoder(name) or was_inferred:
            columns.append(builder.build_column(values, previous_types.get(name, pa.null()), name))
        else:
            columns.append(_build_binary_array(values))
    return pa.RecordBatch.from_arrays(columns, names=names)


def _copy_views(row: dict[str, Any]) -> dict[str, Any]:
    return {name: bytes(value) if isinstance(value, memoryview) else value for name, value in row.items()}


def _build_binary_array(values: list[Any]) -> pa.Array:
    contents = [b"" if value is None else value for value in values]
    validity = pa.array([value is not None for value in values], pa.bool_())
    offsets = compute_offsets(contents)
    buffers = [validity.buffers()[1], offsets.buffers()[1], pa.py_buffer(b"".join(contents))]
    return pa.Array.from_buffers(pa.binary(), len(values), buffers)


def _encode_as_tar(sample: Sample) -> bytes:
    """Return the sample's original members as a standard tar archive."""
    blocks = []
    for member in sample.members:
        header = tarfile.TarInfo(member.name.decode(errors="surrogateescape"))
        if member.type_flag == FILE:
            header.size = len(member.content)
        else:
            header.type = bytes([member.type_flag])
            header.linkname = str(member.content, "utf-8", "surrogateescape")
        blocks += [header.tobuf(), member.content[: header.size], bytes(-header.size % tarfile.BLOCKSIZE)]
    return b"".join([*blocks, bytes(2 * tarfile.BLOCKSIZE)])
