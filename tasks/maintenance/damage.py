"""Compare stored files with their manifests.

One checksum covers each byte of a chunk: that of its block, or that of the *frame*, which is the bytes before
the first block and after the last.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.errors import CorruptionError, NotFoundError
from shardmill.format.block import compute_checksum
from shardmill.format.chunk import get_chunk_path, get_outline_path
from shardmill.format.fetch import ChunkRow, get_chunk_extents
from shardmill.format.manifest import Manifest, get_manifest_path, list_page_types, read_manifest
from shardmill.format.root import Segment
from shardmill.storage.store import Store
from shardmill.storage.urls import redact_url
from shardmill.table.hash_files import get_hash_file_name, read_hashes
from shardmill.table.records import parse_records

_INCONSISTENT_CAUSE = "is inconsistent with the other manifests"


@dataclass(frozen=True)
class Damage:
    """A problem with one file.

    Attributes:
        file: The file's path in the dataset.
        cause: The problem, as a predicate whose subject is the file.
        source: The shard that the file's rows came from, if there is one.
    """

    file: str
    cause: str
    source: str | None = None

    def __str__(self) -> str:
        return f"{self.file} {self.cause}." + (f" Its source is {self.source}" if self.source else "")


def check_manifests(store: Store, segment: Segment) -> tuple[Manifest | None, list[Damage]]:
    """Check a segment's manifests against the root and against each other.

    Args:
        store: The dataset's store.
        segment: The root's entry for the segment.

    Returns:
        The manifests, or None if they are unreadable, and the damage.
    """
    try:
        manifest = Manifest.read(store, segment)
    except CorruptionError, pa.ArrowException, ValueError:
        consequence = f"so {segment.chunk_count:,} chunks could not be checked"
        causes = dict(
            _iter_unreadable_manifests(store, segment, [*segment.checksums, *list_page_types(segment)])
        )
        if not causes:
            causes = {"blocks-0": _INCONSISTENT_CAUSE}
        return None, [
            Damage(get_manifest_path(segment, manifest_type), f"{cause}, {consequence}")
            for manifest_type, cause in causes.items()
        ]
    return manifest, [
        *_check_segment_counts(segment, manifest),
        *_check_shard_counts(segment, manifest),
        *_check_quarantine_files(store, manifest),
    ]


def check_optional_manifests(
    store: Store, segment: Segment, manifest: Manifest
) -> tuple[list[Damage], list[Damage]]:
    """Compare a segment's optional manifests with those that they repeat.

    Args:
        store: The dataset's store.
        segment: The root's entry for the segment.
        manifest: Its required manifests.

    Returns:
        Those that are missing or corrupt, which readers ignore, and those that are readable but wrong.
    """
    causes = dict(_iter_unreadable_manifests(store, segment, segment.optional_checksums))
    unreadable = [Damage(get_manifest_path(segment, name), cause) for name, cause in causes.items()]
    inconsistent = []
    for manifest_type, expected in manifest.build_optional_tables().items():
        is_readable = manifest_type in segment.optional_checksums and manifest_type not in causes
        if is_readable and not read_manifest(store, segment, manifest_type).equals(expected):
            inconsistent.append(Damage(get_manifest_path(segment, manifest_type), _INCONSISTENT_CAUSE))
    return unreadable, inconsistent


def check_chunks(store: Store, chunks: list[ChunkRow]) -> list[Damage]:
    """Read and check chunks and their outlines, on a worker.

    Args:
        store: The dataset's store.
        chunks: Their manifest rows.

    Returns:
        The first problem of each damaged file.
    """
    damage = []
    for chunk in chunks:
        field_prefixes = {get_chunk_path(chunk["id"]): ""}
        if chunk["outline_schema"] is not None:
            field_prefixes[get_outline_path(chunk["id"])] = "outline_"
        for path, field_prefix in field_prefixes.items():
            cause = _check_chunk_file(store, path, chunk, field_prefix)
            if cause:
                damage.append(Damage(path, cause, redact_url(chunk["source"])))
    return damage


def check_hash_file(file_id: str, store: Store) -> str | None:
    """Read and check a hash file, on a worker.

    Args:
        file_id: The file's id.
        store: The dataset's store.

    Returns:
        The problem, or None if the file is intact.
    """
    try:
        store.stat(get_hash_file_name(file_id))
        read_hashes(store, file_id)
    except NotFoundError:
        return "is missing"
    except CorruptionError:
        return "does not match its checksum"
    return None


def _iter_unreadable_manifests(
    store: Store, segment: Segment, manifest_types: Iterable[str]
) -> Iterator[tuple[str, str]]:
    for manifest_type in manifest_types:
        try:
            store.stat(get_manifest_path(segment, manifest_type))
            read_manifest(store, segment, manifest_type)
        except NotFoundError:
            yield manifest_type, "is missing"
        except CorruptionError:
            yield manifest_type, "does not match its checksum"


def _check_segment_counts(segment: Segment, manifest: Manifest) -> Iterator[Damage]:
    """Compare the root with the manifests. The rows of blocks are counted when the chunks are read."""
    chunks = manifest.chunks
    counts = {
        "sources": (manifest.sources.num_rows, segment.source_count),
        "chunks": (chunks.num_rows, segment.chunk_count),
        "blocks": (pc.sum(pc.list_value_length(chunks["blocks"]), min_count=0).as_py(), segment.block_count),
        "rows": (pc.sum(chunks["rows"], min_count=0).as_py(), segment.row_count),
        "size": (pc.sum(chunks["size"], min_count=0).as_py(), segment.size),
    }
    for name, (actual, expected) in counts.items():
        if actual != expected:
            path = get_manifest_path(segment, "sources" if name == "sources" else "chunks")
            yield Damage(path, f"gives {name} as {actual:,}, but the root says {expected:,}")


def _check_shard_counts(segment: Segment, manifest: Manifest) -> Iterator[Damage]:
    """Compare the shard records with the chunks."""
    chunks = manifest.chunks
    stored_counts: Counter[str] = Counter()
    for source, row_count in zip(chunks["source"].to_pylist(), chunks["rows"].to_pylist(), strict=True):
        stored_counts[redact_url(source)] += row_count
    path = get_manifest_path(segment, "sources")
    records = parse_records(manifest.sources)
    # A group's chunks are listed under its first shard, and the other shards follow that one.
    group_starts = [
        index for index, record in enumerate(records) if index == 0 or record.url in stored_counts
    ]
    for start, stop in pairwise([*group_starts, len(records)]):
        url = records[start].url
        expected = sum(record.row_count for record in records[start:stop])
        actual = stored_counts.pop(url, 0)
        if actual != expected:
            yield Damage(path, f"says {expected:,} rows were written, but chunks hold {actual:,}", url)
    for record in records:
        if not record.is_balanced:
            cause = f"does not account for all {record.read_count:,} rows that were read"
            yield Damage(path, cause, record.url)
    for source in stored_counts:
        yield Damage(path, f"does not list {source}, which has chunks")


def _check_quarantine_files(store: Store, manifest: Manifest) -> Iterator[Damage]:
    for record in parse_records(manifest.sources):
        for path in record.quarantine_files:
            try:
                store.stat(path)
            except NotFoundError:
                yield Damage(path, "is missing, with the rejected rows that it held", record.url)


def _check_chunk_file(store: Store, path: str, chunk: ChunkRow, field_prefix: str) -> str | None:
    """Return the first problem of a chunk or an outline, whose fields in `chunk` have `field_prefix`."""
    try:
        data = pa.py_buffer(store.read(path))
    except NotFoundError:
        return "is missing"
    expected_size = chunk[f"{field_prefix}size"]
    if len(data) != expected_size:
        return f"has {len(data):,} bytes instead of {expected_size:,}"
    extents = get_chunk_extents(chunk, in_outline=bool(field_prefix))
    for block_index, (extent, block) in enumerate(zip(extents, chunk["blocks"], strict=True)):
        block_data = data[extent.offset : extent.offset + extent.size]
        if not extent.matches(block_data):
            return f"does not match its checksum in block {block_index}"
        row_count = extent.decode(block_data, extent.schema.names[:1]).num_rows
        if row_count != block["rows"]:
            return f"has {row_count:,} rows in block {block_index} instead of {block['rows']:,}"
    frame = b"".join((data[: extents[0].offset], data[extents[-1].offset + extents[-1].size :]))
    if compute_checksum(frame) != chunk[f"{field_prefix}checksum"]:
        return "does not match its checksum in the header or footer"
    row_count = sum(block["rows"] for block in chunk["blocks"])
    if row_count != chunk["rows"]:
        return f"has {row_count:,} rows instead of {chunk['rows']:,}"
    return None
