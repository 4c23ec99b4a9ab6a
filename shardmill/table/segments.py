"""Apply changes to a version's segments, and rewrite only the affected ones.

A loader makes two requests for each segment, so their number is kept low: the last two are merged while they
are small, or of similar size. Sizes then decrease geometrically, and a block's manifest row is rewritten a
logarithmic number of times. `MAX_SEGMENT_SIZE` bounds the cost of replacing one source.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.format.block import compute_digest
from shardmill.format.manifest import CHUNK_TABLE_SCHEMA, Manifest, parse_columns
from shardmill.format.root import Segment
from shardmill.format.types import format_type
from shardmill.storage.store import Store
from shardmill.table.chunk_entries import ChunkEntry, list_chunk_entries, read_chunk_table
from shardmill.table.format_1 import upgrade_stored_url
from shardmill.table.records import Catalog, ConversionDigests, ShardRecord, build_record_table, parse_records

# A segment's size is the number of its blocks and sources.
SMALL_SEGMENT_SIZE = 2048
MAX_SEGMENT_SIZE = 250_000
_MAX_MERGE_RATIO = 4


@dataclass(frozen=True, slots=True)
class StoredShard:
    """A shard as the manifests describe it.

    Attributes:
        record: Its row of the sources manifest.
        chunks: The chunks that are recorded under its URL.
    """

    record: ShardRecord
    chunks: tuple[ChunkEntry, ...] = ()

    @property
    def size(self) -> int:
        """Its contribution to a segment's size."""
        return 1 + sum(chunk.block_count for chunk in self.chunks)

    @property
    def conversion(self) -> ConversionDigests:
        """The digests of its conversion: computed from `chunks`, unless those have been rewritten."""
        record = self.record
        if record.conversion:
            return record.conversion
        counts = record.read_count, record.row_count, record.rejected_count, record.dropped_count
        chunks = read_chunk_table(self.chunks)
        types = []
        for columns in map(parse_columns, chunks["columns"].to_pylist()):
            type_names = [(column.name, format_type(column.type)) for column in columns.schema]
            types.append((type_names, columns.element_specs, sorted(columns.wide_paths)))
        checksums = pc.struct_field(pc.list_flatten(chunks["blocks"]), "checksum").to_pylist()
        codecs = set(chunks["codec"].to_pylist())
        return ConversionDigests(
            shape=compute_digest([counts, types]),
            content=compute_digest(checksums),
            codec=codecs.pop() if len(codecs) == 1 else "",
        )


ShardGroup = dict[str, StoredShard]
"""Consecutive shards by shard key, whose rows are all in the chunks of the first, in order.

Only compaction makes shards share a chunk. A shard without rows belongs to the preceding group.
"""


def group_shards(shards: Iterable[tuple[str, StoredShard]]) -> list[ShardGroup]:
    """Return the groups of some consecutive shards.

    Args:
        shards: (shard key, shard) pairs, in row order.
    """
    groups: list[ShardGroup] = []
    for shard_key, shard in shards:
        if shard.chunks or not groups:
            groups.append({})
        groups[-1][shard_key] = shard
    return groups


def list_chunks(shards: Iterable[StoredShard]) -> list[ChunkEntry]:
    """Return the chunks of some shards.

    Args:
        shards: The shards, whose order is kept.
    """
    return [chunk for shard in shards for chunk in shard.chunks]


def get_group_chunks(group: ShardGroup) -> tuple[ChunkEntry, ...]:
    """Return a group's chunks, in row order.

    Args:
        group: A group with at least one shard.
    """
    return next(iter(group.values())).chunks


@dataclass
class ChangeSet:
    """Changes to a version's shards. A *shard key* is the URL under which that version records a shard.

    Attributes:
        new_shards: Each replaces the shard with its key at the same position, or else is appended.
        updated_records: New records for shards whose rows do not change.
        removed_keys: The shards to remove.
    """

    new_shards: dict[str, StoredShard] = field(default_factory=dict)
    updated_records: dict[str, ShardRecord] = field(default_factory=dict)
    removed_keys: set[str] = field(default_factory=set)

    @property
    def urls(self) -> set[str]:
        """The URLs of the affected shards, both before and after the changes."""
        urls = {*self.new_shards, *self.updated_records, *self.removed_keys}
        urls.update(record.url for record in self.updated_records.values())
        urls.update(shard.record.url for shard in self.new_shards.values())
        return urls


def should_merge(previous_size: int, last_size: int) -> bool:
    """Return whether to merge the last two segments.

    Args:
        previous_size: The size of the earlier one.
        last_size: The size of the last one.
    """
    if previous_size + last_size > MAX_SEGMENT_SIZE:
        return False
    return previous_size <= max(SMALL_SEGMENT_SIZE, _MAX_MERGE_RATIO * last_size)


def write_changes(catalog: Catalog, segments: Sequence[Segment], changes: ChangeSet) -> list[Segment]:
    """Write new manifests for the segments that change.

    Args:
        catalog: Reads the dataset's records.
        segments: The base version's segments.
        changes: The changes to them.

    Returns:
        All segments of the new version.
    """
    store = catalog.store
    changed_urls = changes.urls
    appended_shards = dict(changes.new_shards)
    new_segments: list[Segment] = []
    for segment in segments:
        segment_urls = [record.url for record in catalog.read_segment_records(segment)]
        if changed_urls.isdisjoint(segment_urls):
            new_segments.append(segment)
            continue
        shards = [shard for _, shard in apply_changes(read_shards(store, segment), changes)]
        new_segments += _write_segments(store, shards)
        for url in segment_urls:
            appended_shards.pop(url, None)
    tail = list(appended_shards.values())
    tail_size = sum(shard.size for shard in tail)
    while tail and new_segments and should_merge(_get_segment_size(new_segments[-1]), tail_size):
        segment = new_segments.pop()
        tail_size += _get_segment_size(segment)
        tail = read_shards(store, segment) + tail
    return new_segments + _write_segments(store, tail)


def apply_changes(shards: Iterable[StoredShard], changes: ChangeSet) -> Iterator[tuple[str, StoredShard]]:
    """Yield the shard key and the new value of each shard that is not removed.

    Args:
        shards: Shards of the base version.
        changes: The changes. Appended shards are ignored.
    """
    for shard in shards:
        shard_key = shard.record.url
        if shard_key in changes.new_shards:
            yield shard_key, changes.new_shards[shard_key]
        elif shard_key in changes.updated_records:
            yield shard_key, StoredShard(changes.updated_records[shard_key], shard.chunks)
        elif shard_key not in changes.removed_keys:
            yield shard_key, shard


def read_shards(store: Store, segment: Segment) -> list[StoredShard]:
    """Return a segment's shards, in row order. This reads all of its manifests.

    Args:
        store: The dataset's store.
        segment: The segment.

    Raises:
        CorruptionError: If a manifest is missing or corrupt.
    """
    manifest = Manifest.read(store, segment)
    urls = list(map(upgrade_stored_url, manifest.chunks["source"].to_pylist()))
    entries = list_chunk_entries(_with_sources(manifest.chunks, urls))
    chunks_by_url = {url: tuple(chunks) for url, chunks in groupby(entries, attrgetter("source"))}
    records = parse_records(manifest.sources)
    return [StoredShard(record, chunks_by_url.get(record.url, ())) for record in records]


def _with_sources(chunks: pa.Table, urls: list[str]) -> pa.Table:
    return chunks.set_column(
        CHUNK_TABLE_SCHEMA.get_field_index("source"), "source", pa.array(urls, pa.string())
    )


def _get_segment_size(segment: Segment) -> int:
    return segment.block_count + segment.source_count


def _write_segments(store: Store, shards: list[StoredShard]) -> list[Segment]:
    segments = []
    for segment_shards in _partition_by_size(shards):
        sources = build_record_table([shard.record for shard in segment_shards])
        chunks = read_chunk_table(list_chunks(segment_shards))
        urls = [shard.record.url for shard in segment_shards for _ in shard.chunks]
        segments.append(Manifest(sources, _with_sources(chunks, urls)).write(store))
    return segments


def _partition_by_size(shards: list[StoredShard]) -> Iterator[list[StoredShard]]:
    """Yield lists of up to `MAX_SEGMENT_SIZE`. A group is never split, even if it is larger."""
    partition: list[StoredShard] = []
    partition_size = 0
    for group in group_shards((shard.record.url, shard) for shard in shards):
        group_size = sum(shard.size for shard in group.values())
        if partition and partition_size + group_size > MAX_SEGMENT_SIZE:
            yield partition
            partition = []
            partition_size = 0
        partition += group.values()
        partition_size += group_size
    if partition:
        yield partition
