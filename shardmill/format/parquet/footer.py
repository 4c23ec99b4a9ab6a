"""Read a Parquet file's footer, or diagnose why the file is unreadable."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import BadShardError
from shardmill.format.content_sniffing import SNIFF_BYTES, create_wrong_format_error
from shardmill.format.types import validate_column_count
from shardmill.storage.seekable import SeekableFile

MAGIC = b"PAR1"

_TRAILER_BYTES = 8
"""The footer's length as a 32-bit integer, and `MAGIC`."""
_MAX_DEPTH = 60
"""Arrow files allow 64 levels."""
_UNSUPPORTED_TYPE_MESSAGE = re.compile(
    r"[Dd]ecimal precision|not implemented|[Uu]nsupported|Unhandled logical type"
)


@contextmanager
def convert_arrow_errors(format_name: str = "Parquet") -> Iterator[None]:
    """Attribute pyarrow's errors to the file. Storage errors have other types, and propagate.

    Args:
        format_name: The file's format, for the message.

    Raises:
        BadShardError: If pyarrow fails inside the context for any reason but memory.
    """
    try:
        yield
    except pa.ArrowMemoryError:
        raise
    except pa.ArrowNotImplementedError as error:
        raise BadShardError(
            f"pyarrow {pa.__version__} cannot read its {format_name} data ({_format_cause(error)}). "
            "Write it again with standard types and encodings."
        ) from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if "UTF8" in str(error):
            raise BadShardError("it holds text that is not UTF-8. Write that column as binary.") from None
        raise BadShardError(
            f"its {format_name} data is damaged ({_format_cause(error)}). Download or write it again."
        ) from None


def read_footer(source: SeekableFile) -> tuple[pq.FileMetaData, pa.Schema]:
    """Read and validate a footer.

    Args:
        source: The file's bytes.

    Returns:
        The metadata, and the Arrow schema as written.

    Raises:
        BadShardError: If the file is not Parquet, is truncated or corrupt, or has an unsupported schema.
    """
    with convert_arrow_errors():
        try:
            file = pq.ParquetFile(source, coerce_int96_timestamp_unit="us")
            schema = file.schema_arrow
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
            raise _diagnose_footer_error(source, error) from None
        validate_schema(schema)
        return file.metadata, schema


def validate_schema(schema: pa.Schema) -> None:
    """Check that a dataset can store a file's schema.

    Args:
        schema: The schema as written.

    Raises:
        BadShardError: If it has too many columns or nesting levels, or repeats a name.
    """
    validate_column_count(len(schema), "Combine them into a list column.")
    for field in schema:
        _validate_field(field, schema, 0)


def _validate_field(field: pa.Field, parent: pa.Schema | pa.DataType, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise BadShardError(f"a column is nested more than {_MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(parent, pa.Schema | pa.StructType) and parent.get_field_index(field.name) < 0:
        raise BadShardError(f"it has two columns named {field.name!r}. Rename one.")
    for index in range(field.type.num_fields):
        _validate_field(field.type.field(index), field.type, depth + 1)


def _diagnose_footer_error(source: SeekableFile, error: Exception) -> Exception:
    """Return a more specific error than pyarrow's, or else `error`."""
    prefix = _read_bytes(source, 0, SNIFF_BYTES)
    trailer = _read_bytes(source, source.size - _TRAILER_BYTES, _TRAILER_BYTES)
    if not prefix.startswith(MAGIC):
        return create_wrong_format_error("a Parquet file, or is truncated", prefix)
    if not trailer.endswith(MAGIC) or source.size < len(MAGIC) + _TRAILER_BYTES:
        return BadShardError("it is truncated: it has no Parquet footer. Download or write it again.")
    if not _UNSUPPORTED_TYPE_MESSAGE.search(str(error)):
        return error
    footer_size = int.from_bytes(trailer[:4], "little")
    footer = _read_bytes(source, source.size - _TRAILER_BYTES - footer_size, footer_size)
    # Only pyarrow's unpickling function parses a footer without converting its schema to Arrow.
    metadata = pa._parquet._reconstruct_filemetadata(pa.py_buffer(footer))
    columns = [metadata.schema.column(index) for index in range(metadata.num_columns)]
    candidates = [column for column in columns if _has_unusual_type(column)] or columns
    descriptions = [f'"{column.path}" ({_format_stored_type(column)})' for column in candidates[:5]]
    return BadShardError(
        f"Arrow cannot hold the type of its column {' or '.join(descriptions)}: {_format_cause(error)}. "
        "Write the column as text, bytes or a narrower number."
    )


def _has_unusual_type(column: pq.ColumnSchema) -> bool:
    is_unannotated = column.physical_type == "FIXED_LEN_BYTE_ARRAY" and column.logical_type.type == "NONE"
    return is_unannotated or (column.precision or 0) > 76


def _format_stored_type(column: pq.ColumnSchema) -> str:
    if column.logical_type.type != "NONE":
        return str(column.logical_type)
    return f"{8 * column.length}-bit values" if column.length else str(column.physical_type)


def _read_bytes(source: SeekableFile, offset: int, size: int) -> bytes:
    source.seek(offset)
    return bytes(source.read(size))


def _format_cause(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:200].rstrip(".")
