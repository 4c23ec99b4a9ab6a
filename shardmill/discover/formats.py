"""The registry of input formats, and the format and compression that a file name implies.

The entries are plain data, because the loader and the command line import this module. Each entry names its
reader, which `shardmill.tasks.readers.reading.load_reader` imports on first use.
"""

import posixpath
from dataclasses import dataclass
from typing import Literal

from shardmill.errors import DatasetError
from shardmill.storage.urls import is_http, redact_url, split_query

FormatName = str
"""The `name` of an `InputFormat`."""


@dataclass(frozen=True)
class InputFormat:
    """One file format or table format that ingestion reads.

    Attributes:
        name: The value of the `format` setting. Shard records store it, so it never changes.
        reader: Its `FormatReader` subclass, as `module:Class` relative to `shardmill.tasks.readers`.
        suffixes: The lower-case suffixes that identify its files.
        signature: A regular expression for the first 512 bytes of an uncompressed file, if there is one.
        position_unit: What a row's position counts, for messages.
        is_compressible: Whether a file may be compressed as a whole, with a suffix such as `.zst`.
        page_codec_suffixes: Suffixes that may follow one of `suffixes`, and only name an internal codec.
        is_selectable: Whether the `format` setting accepts `name`. It never accepts a table format.
        is_opt_in: Whether its files are commonly statistics or labels. Beside shards of another format,
            they are then read only on request.
        table_marker: For a table format, the relative path whose existence makes a directory a table.
            `reader` is then a `TableReader`.
        parquet_table_name: For a table format that stores Parquet files, its name in the error that
            rejects those files when they are listed without the table's log.
    """

    name: FormatName
    reader: str
    suffixes: tuple[str, ...] = ()
    signature: bytes | None = None
    position_unit: str = "row"
    is_compressible: bool = True
    page_codec_suffixes: tuple[str, ...] = ()
    is_selectable: bool = True
    is_opt_in: bool = False
    table_marker: str | None = None
    parquet_table_name: str | None = None


_CODEC_BY_SUFFIX = {
    ".zst": "zstd",
    ".zstd": "zstd",
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bzip2",
    ".xz": "xz",
}
_JSON_START = rb"(\xef\xbb\xbf)?\s*"

_REGISTRY = (
    InputFormat("jsonl", "jsonl.lines:JsonLinesReader", (".jsonl", ".ndjson"), _JSON_START + rb"\{", "line"),
    InputFormat("json", "jsonl.array:JsonArrayReader", (".json",), _JSON_START + rb"(\[\s*)?\{"),
    InputFormat("csv", "csv:CsvReader", (".csv", ".tsv"), position_unit="line", is_opt_in=True),
    InputFormat("tar", "tar.reader:TarReader", (".tar", ".tgz"), rb".{257}ustar", "sample"),
    InputFormat(
        "parquet",
        "parquet:ParquetReader",
        (".parquet", ".parq", ".pq"),
        b"PAR1",
        is_compressible=False,
        # pandas and other writers append the codec of the pages to the file name.
        page_codec_suffixes=(*_CODEC_BY_SUFFIX, ".snappy", ".sz", ".lz4", ".br", ".brotli"),
    ),
    InputFormat("arrow", "arrow:ArrowReader", (".arrow", ".arrows", ".feather", ".ipc"), rb"ARROW1|\xff{4}"),
    InputFormat("media", "media_files:MediaFilesReader", position_unit="sample"),
    InputFormat("reader", "custom:CustomReader", is_selectable=False),
    InputFormat("dataset", "dataset:DatasetReader", table_marker="versions/0000000001.json"),
    InputFormat(
        "delta", "delta.reader:DeltaReader", table_marker="_delta_log", parquet_table_name="Delta Lake"
    ),
)

FORMATS = {input_format.name: input_format for input_format in _REGISTRY}
TABLE_FORMATS = tuple(input_format for input_format in _REGISTRY if input_format.table_marker)
"""In the order in which their markers are tried."""
SELECTABLE_FORMATS = tuple(
    input_format.name
    for input_format in _REGISTRY
    if input_format.is_selectable and not input_format.table_marker
)
"""The values of the `format` setting."""
FORMAT_BY_SUFFIX = {suffix: input_format for input_format in _REGISTRY for suffix in input_format.suffixes}
_TABLE_FORMAT_NAMES = frozenset(input_format.name for input_format in TABLE_FORMATS)
_OPT_IN_FORMAT_NAMES = frozenset(input_format.name for input_format in _REGISTRY if input_format.is_opt_in)

NamedFormat = Literal[*SELECTABLE_FORMATS]  # type: ignore[valid-type]
"""`SELECTABLE_FORMATS` as a type, from which pydantic derives validation and the JSON schema."""

IMAGE_EXTENSIONS = frozenset({"jpg", "jpeg", "jfif", "png", "webp", "avif", "gif", "bmp", "tif", "tiff"})
_UNCOMPRESSED_AUDIO = {"wav", "w64", "rf64", "aif", "aiff", "aifc", "au", "caf", "sph"}
_COMPRESSED_AUDIO = {"flac", "mp2", "mp3", "opus", "ogg", "oga", "aac", "m4a", "m4b", "mka", "weba"}
_VIDEO = {"mp4", "mov", "m4v", "3gp", "webm", "mkv", "avi"}
MEDIA_EXTENSIONS = IMAGE_EXTENSIONS | _UNCOMPRESSED_AUDIO | _COMPRESSED_AUDIO | _VIDEO
"""The extensions of the files that each become a sample under the format "media"."""


def get_format(name: FormatName) -> InputFormat:
    """Return the registry's entry for a format.

    Args:
        name: The name of the format, as a shard or its record has it.

    Returns:
        The entry.

    Raises:
        DatasetError: If there is none, because a later release recorded `name`.
    """
    if name not in FORMATS:
        raise DatasetError(f"This release cannot read sources with format={name!r}. Upgrade shardmill.")
    return FORMATS[name]


def is_table_format(name: FormatName | None) -> bool:
    """Check whether a log or an index lists the live shards of a format.

    Args:
        name: The name of a format, or None.

    Returns:
        Whether it is one of `TABLE_FORMATS`.
    """
    return name in _TABLE_FORMAT_NAMES


def is_opt_in_format(name: FormatName | None) -> bool:
    """Check whether files of a format need a request to be read beside other shards.

    Args:
        name: The name of a format, or None.

    Returns:
        Its `InputFormat.is_opt_in`, or False if it has no entry.
    """
    return name in _OPT_IN_FORMAT_NAMES


def is_media_file(url: str) -> bool:
    """Return whether a file has an image, audio or video extension.

    Args:
        url: The file's URL or name.
    """
    return url[url.rfind(".") + 1 :].lower() in MEDIA_EXTENSIONS


def get_file_name(url: str) -> str:
    """Extract the name of a file.

    Args:
        url: A path or URL.

    Returns:
        Its last path component, without a query or credentials.
    """
    public_url = redact_url(url) if is_http(url) else url
    return posixpath.basename(split_query(public_url)[0])


def detect_format(url: str) -> FormatName | None:
    """Detect a file's format from its name, in any letter case.

    Args:
        url: The file's path or URL. A codec's suffix may follow that of the format.

    Returns:
        The name of the format, or None if no format has the suffix.
    """
    stem, suffix = posixpath.splitext(get_file_name(url).lower())
    if suffix in FORMAT_BY_SUFFIX:
        return FORMAT_BY_SUFFIX[suffix].name
    inner_format = FORMAT_BY_SUFFIX.get(posixpath.splitext(stem)[1])
    if inner_format is None:
        return None
    is_compressed = inner_format.is_compressible and suffix in _CODEC_BY_SUFFIX
    return inner_format.name if is_compressed or suffix in inner_format.page_codec_suffixes else None


def detect_codec(url: str) -> str | None:
    """Detect a file's compression from its last suffix.

    Args:
        url: A path or URL.

    Returns:
        The name of the codec, or None.
    """
    suffix = posixpath.splitext(get_file_name(url).lower())[1]
    return "gzip" if suffix == ".tgz" else _CODEC_BY_SUFFIX.get(suffix)
