"""Manifests: the Parquet files that list a version's sources, chunks, blocks and statistics.

A version's rows are those of its segments, in order. Each segment has separate manifests, so an append
rewrites little. They are split by access pattern: a loader reads `chunks` and `counts` when it opens the
dataset, a page of `blocks` when it first fetches from that page, and `statistics` only to filter or pack.
A large segment also has optional manifests: `lengths` repeats what packing needs from `statistics`, and
`blocks` repeats all pages in one file.
"""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardmill.errors import CorruptionError, NotFoundError
from shardmill.format.block import compute_checksum
from shardmill.format.columns import Columns, StoredColumns
from shardmill.format.root import Segment
from shardmill.format.statistics import STATISTIC_TYPE, extract_item_counts
from shardmill.format.types import is_list
from shardmill.offsets import compute_prefix_sums
from shardmill.storage.store import Store
from shardmill.threads import map_concurrently

PAGE_BLOCKS = 4096

_MIN_BLOCKS_FOR_OPTIONAL_MANIFESTS = 4096
_MAX_PENDING_READS = 32

_COUNT_FIELDS = {"rows": pa.int32(), "weight": pa.uint32()}
_RANGE_FIELDS = {"offset": pa.int64(), "size": pa.int64(), "checksum": pa.uint64()}
_EXTENT_FIELDS = _RANGE_FIELDS | {f"outline_{name}": data_type for name, data_type in _RANGE_FIELDS.items()}
_DELTA_ENCODED_TYPES = ("counts", "lengths", "blocks")
"""They have only integers, for which a dictionary is larger, and slower to parse."""
_DICTIONARY_COLUMNS = ["source", "codec", "columns", "outline_schema"]
"""The columns of `chunks` that have few distinct values."""

CHUNK_TABLE_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "source": pa.string(),
        "rows": pa.int64(),
        "size": pa.int64(),
        "checksum": pa.uint64(),  # Of the bytes before the first block and after the last.
        "codec": pa.string(),
        "columns": pa.string(),  # `StoredColumns`, as JSON.
        "outline_schema": pa.binary(),  # Null if the chunk has no outline.
        "outline_size": pa.int64(),
        "outline_checksum": pa.uint64(),
        "blocks": pa.list_(pa.struct(_COUNT_FIELDS | _EXTENT_FIELDS)),
        "statistics": pa.list_(STATISTIC_TYPE),
    }
)
"""Chunks in a writer's memory. The two list columns are stored in separate manifests."""


@dataclass(frozen=True)
class Manifest:
    """The content of all manifests of one segment.

    Attributes:
        sources: A row for each source, in row order.
        chunks: A row of `CHUNK_TABLE_SCHEMA` for each chunk, in row order.
    """

    sources: pa.Table
    chunks: pa.Table

    def write(self, store: Store) -> Segment:
        """Store the manifests under a new segment id.

        Args:
            store: The dataset's store.

        Returns:
            The segment, for a root.
        """
        blocks = self._flatten_blocks()
        flat_chunks = self.chunks.drop_columns(["blocks", "statistics"])
        tables = {
            "sources": self.sources,
            "chunks": flat_chunks.append_column("blocks", pc.list_value_length(self.chunks["blocks"])),
            "counts": blocks.select(list(_COUNT_FIELDS)),
            "statistics": self.chunks.select(["statistics"]),
        }
        optional_tables = self.build_optional_tables()
        files = {
            manifest_type: _encode_table(table, manifest_type in _DELTA_ENCODED_TYPES)
            for manifest_type, table in (tables | optional_tables).items()
        }
        checksums = {manifest_type: _compute_hex_checksum(data) for manifest_type, data in files.items()}
        segment = Segment(
            id=uuid.uuid4().hex,
            source_count=self.sources.num_rows,
            chunk_count=self.chunks.num_rows,
            block_count=blocks.num_rows,
            row_count=pc.sum(self.chunks["rows"], min_count=0).as_py(),
            size=pc.sum(self.chunks["size"], min_count=0).as_py(),
            checksums={manifest_type: checksums[manifest_type] for manifest_type in tables},
            optional_checksums={manifest_type: checksums[manifest_type] for manifest_type in optional_tables},
        )
        extents = blocks.select(list(_EXTENT_FIELDS))
        for page_index, page_type in enumerate(list_page_types(segment)):
            files[page_type] = _encode_table(extents.slice(page_index * PAGE_BLOCKS, PAGE_BLOCKS))

        def write_file(manifest_type: str) -> None:
            store.write(get_manifest_path(segment, manifest_type), [files[manifest_type]])

        list(map_concurrently(write_file, files))
        return segment

    @classmethod
    def read(cls, store: Store, segment: Segment) -> Manifest:
        """Invert `write`.

        Args:
            store: The dataset's store.
            segment: A segment of one of its roots.

        Returns:
            The verified manifests.

        Raises:
            CorruptionError: If a manifest is missing or corrupt.
        """
        manifest_types = ["sources", "chunks", "counts", "statistics", *list_page_types(segment)]
        requests = [(segment, manifest_type) for manifest_type in manifest_types]
        sources, chunks, counts, statistics, *pages = read_manifests(store, requests)
        extents = pa.concat_tables(pages) if pages else pa.schema(_EXTENT_FIELDS).empty_table()
        block_fields = [column.combine_chunks() for column in (*counts.columns, *extents.columns)]
        blocks = pa.StructArray.from_arrays(block_fields, list(_COUNT_FIELDS | _EXTENT_FIELDS))
        offsets = compute_prefix_sums(chunks["blocks"].to_numpy()).astype(np.int32)
        chunks = chunks.drop_columns("blocks")
        chunks = chunks.append_column("blocks", pa.ListArray.from_arrays(offsets, blocks))
        chunks = chunks.append_column("statistics", statistics["statistics"])
        return cls(sources, chunks.cast(CHUNK_TABLE_SCHEMA))

    def build_optional_tables(self) -> dict[str, pa.Table]:
        """Derive the optional manifests.

        Returns:
            The table of each, by manifest type. A small segment has none.
        """
        blocks = self._flatten_blocks()
        if blocks.num_rows < _MIN_BLOCKS_FOR_OPTIONAL_MANIFESTS:
            return {}
        tables = {}
        lengths = self._build_lengths()
        if lengths is not None:
            tables["lengths"] = lengths
        if blocks.num_rows > PAGE_BLOCKS:
            tables["blocks"] = blocks.select(list(_EXTENT_FIELDS))
        return tables

    def _flatten_blocks(self) -> pa.Table:
        return pa.Table.from_struct_array(pc.list_flatten(self.chunks["blocks"]))

    def _build_lengths(self) -> pa.Table | None:
        """Return the item count of each list column in each block, or None if there is no list column."""
        schemas = (parse_columns(text).schema for text in self.chunks["columns"].unique().to_pylist())
        names = sorted({field.name for schema in schemas for field in schema if is_list(field.type)})
        if not names:
            return None
        chunk_starts = compute_prefix_sums(pc.list_value_length(self.chunks["blocks"]).to_numpy())
        return pa.table(list(extract_item_counts(self.chunks["statistics"], chunk_starts, names)), names)


def build_chunk_table(records: Sequence[dict[str, Any]]) -> pa.Table:
    """Build the `chunks` of a `Manifest`.

    Args:
        records: Rows from `ChunkBuilder.finish`.

    Returns:
        A table of `CHUNK_TABLE_SCHEMA`.
    """
    return pa.Table.from_pylist(list(records), CHUNK_TABLE_SCHEMA)


def parse_columns(encoded_columns: str) -> Columns:
    """Decode a chunk's columns.

    Args:
        encoded_columns: The JSON text in the `columns` column of `chunks`.

    Returns:
        The chunk's columns.
    """
    return Columns.from_stored(msgspec.json.decode(encoded_columns, type=StoredColumns))


def list_page_types(segment: Segment) -> list[str]:
    """List the pages of the `blocks` manifest.

    Args:
        segment: A segment.

    Returns:
        The manifest type of each page: "blocks-0", "blocks-1" and so on.
    """
    page_count = (segment.block_count + PAGE_BLOCKS - 1) // PAGE_BLOCKS
    return [f"blocks-{page_index}" for page_index in range(page_count)]


def get_manifest_path(segment: Segment, manifest_type: str) -> str:
    """Locate a manifest.

    Args:
        segment: Its segment.
        manifest_type: "sources", "chunks", "counts", "statistics", an optional type, or a page type.

    Returns:
        Its path, relative to the dataset.
    """
    return f"manifests/{segment.id}.{manifest_type}.parquet"


def list_manifest_paths(segment: Segment) -> list[str]:
    """Locate all manifests of a segment.

    Args:
        segment: A segment.

    Returns:
        Their paths, relative to the dataset.
    """
    manifest_types = (*_get_checksums(segment), *list_page_types(segment))
    return [get_manifest_path(segment, manifest_type) for manifest_type in manifest_types]


def read_manifest(
    store: Store, segment: Segment, manifest_type: str, columns: Sequence[str] | None = None
) -> pa.Table:
    """Read and verify one manifest.

    Args:
        store: The dataset's store.
        segment: The manifest's segment.
        manifest_type: See `get_manifest_path`.
        columns: The columns to read. Defaults to all.

    Returns:
        The table. The columns of `chunks` that have few distinct values are dictionary-encoded.

    Raises:
        CorruptionError: If the manifest is missing or corrupt.
    """
    data = _fetch_manifest(store, segment, manifest_type)
    return _parse_manifest(store, segment, manifest_type, data, columns)


def read_manifests(
    store: Store,
    requests: Sequence[tuple[Segment, str]],
    columns_by_type: Mapping[str, Sequence[str]] | None = None,
) -> Iterator[pa.Table]:
    """Fetch manifests concurrently. The calling thread parses them, since Arrow retains memory per thread.

    Args:
        store: The dataset's store.
        requests: The segment and type of each manifest.
        columns_by_type: The columns to read, for some manifest types. Defaults to all.

    Yields:
        The table for each request, as `read_manifest` returns it.

    Raises:
        CorruptionError: If a manifest is missing or corrupt.
    """
    contents = map_concurrently(
        lambda request: _fetch_manifest(store, *request), requests, max_pending=_MAX_PENDING_READS
    )
    for (segment, manifest_type), data in zip(requests, contents, strict=True):
        yield _parse_manifest(store, segment, manifest_type, data, (columns_by_type or {}).get(manifest_type))


def create_corruption_error(
    store: Store, path: str, problem: str = "does not match its checksum"
) -> CorruptionError:
    """Describe a corrupt or missing file.

    Args:
        store: The dataset's store.
        path: The file's path, relative to the dataset.
        problem: The predicate of the message, such as "is missing".

    Returns:
        An error that names the file and the command that diagnoses it.
    """
    return CorruptionError(f"{store.get_url(path)} {problem}. Run: shardmill verify {store.url}")


def _get_checksums(segment: Segment) -> dict[str, str]:
    return segment.optional_checksums | segment.checksums


def _fetch_manifest(store: Store, segment: Segment, manifest_type: str) -> bytes:
    path = get_manifest_path(segment, manifest_type)
    try:
        data = store.read(path)
    except NotFoundError:
        raise create_corruption_error(store, path, "is missing") from None
    # Pages are too numerous to list in the root. Parquet's page checksums protect them.
    checksums = _get_checksums(segment)
    if manifest_type in checksums and _compute_hex_checksum(data) != checksums[manifest_type]:
        raise create_corruption_error(store, path)
    return data


def _parse_manifest(
    store: Store, segment: Segment, manifest_type: str, data: bytes, columns: Sequence[str] | None
) -> pa.Table:
    path = get_manifest_path(segment, manifest_type)
    is_chunks = manifest_type == "chunks"
    try:
        file = pq.ParquetFile(
            pa.BufferReader(data),
            read_dictionary=_DICTIONARY_COLUMNS if is_chunks else None,
            page_checksum_verification=True,
        )
        table = file.read(columns, use_threads=False)
    except pa.ArrowException, OSError:
        raise create_corruption_error(store, path) from None
    if is_chunks and not _are_valid_ids(table["id"]):
        raise create_corruption_error(store, path, "has a chunk id that is not 32 hex digits")
    return table


def _are_valid_ids(ids: pa.ChunkedArray) -> bool:
    """It is equivalent to matching `ID_PATTERN`, and four times as fast."""
    has_valid_length = pc.equal(pc.binary_length(ids), 32)
    is_hexadecimal = pc.equal(pc.ascii_ltrim(ids, "0123456789abcdef"), "")
    return bool(pc.all(pc.and_(has_valid_length, is_hexadecimal), min_count=0).as_py())


def _compute_hex_checksum(data: bytes | pa.Buffer) -> str:
    return f"{compute_checksum(data):016x}"


def _encode_table(table: pa.Table, is_delta_encoded: bool = False) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    options = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"} if is_delta_encoded else {}
    pq.write_table(
        table, sink, compression="zstd", write_page_checksum=True, write_statistics=False, **options
    )
    return sink.getvalue()
