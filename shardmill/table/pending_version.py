"""The next version of a dataset, before it is committed."""

from collections.abc import Collection, Iterator, Mapping

from shardmill.format.root import Root, Segment
from shardmill.table.chunk_entries import ChunkEntry
from shardmill.table.records import Catalog, ShardRecord
from shardmill.table.segments import (
    ChangeSet,
    ShardGroup,
    StoredShard,
    apply_changes,
    group_shards,
    list_chunks,
    read_shards,
    write_changes,
)


class PendingVersion:
    """A base version with uncommitted changes. A segment's chunks are read only on demand.

    Shards are identified by shard key, as in `ChangeSet`.

    Args:
        catalog: Reads the dataset's records.
        root: The base version, or None for a new dataset.
        changes: The initial changes, which are copied.

    Attributes:
        store: The dataset's store.
        base_records: The base version's records by shard key, in row order.
        changes: All changes so far.
    """

    def __init__(self, catalog: Catalog, root: Root | None, changes: ChangeSet) -> None:
        self.store = catalog.store
        self.base_records = catalog.read_version_records(root)
        self.changes = ChangeSet(
            dict(changes.new_shards), dict(changes.updated_records), set(changes.removed_keys)
        )
        self._catalog = catalog
        self._segments = root.segments if root else []
        self._shards_by_segment_id: dict[str, list[StoredShard]] = {}

    @property
    def records(self) -> dict[str, ShardRecord]:
        """The records after the changes, by shard key, in row order."""
        changes = self.changes
        new_records = {shard_key: shard.record for shard_key, shard in changes.new_shards.items()}
        records = self.base_records | changes.updated_records | new_records
        for shard_key in changes.removed_keys - new_records.keys():
            records.pop(shard_key, None)
        return records

    def read_shard_groups(self, shard_keys: Collection[str], *, from_base: bool = False) -> list[ShardGroup]:
        """Read the groups that contain some shards.

        Args:
            shard_keys: The shards.
            from_base: Whether to ignore the changes.

        Returns:
            The groups, in row order.
        """
        changes = ChangeSet() if from_base else self.changes
        groups: list[ShardGroup] = []
        for segment in self._segments:
            if any(record.url in shard_keys for record in self._catalog.read_segment_records(segment)):
                groups += group_shards(apply_changes(self._read_cached_shards(segment), changes))
        for shard_key, shard in changes.new_shards.items():
            if shard_key not in self.base_records:
                groups.append({shard_key: shard})
        return [group for group in groups if any(shard_key in shard_keys for shard_key in group)]

    def iter_segment_groups(self) -> Iterator[list[ShardGroup]]:
        """Yield the groups of each segment of the base version, with one segment in memory at a time."""
        for segment in self._segments:
            yield group_shards((shard.record.url, shard) for shard in read_shards(self.store, segment))

    def iter_retained_chunks(self) -> Iterator[list[ChunkEntry]]:
        """Yield the base version's chunks that are neither replaced nor removed, a segment at a time."""
        changed_keys = {*self.changes.new_shards, *self.changes.removed_keys}
        for segment in self._segments:
            shards = read_shards(self.store, segment)
            yield list_chunks(shard for shard in shards if shard.record.url not in changed_keys)

    def put_shards(self, shards: Mapping[str, StoredShard]) -> None:
        """Append shards, or replace existing ones.

        Args:
            shards: The new shards, by shard key.
        """
        self.changes.new_shards |= shards

    def update_record(self, shard_key: str, record: ShardRecord) -> None:
        """Replace a shard's record, and keep its rows.

        Args:
            shard_key: Identifies the shard.
            record: Its new record.
        """
        new_shards = self.changes.new_shards
        if shard_key in new_shards:
            new_shards[shard_key] = StoredShard(record, new_shards[shard_key].chunks)
        else:
            self.changes.updated_records[shard_key] = record

    def write_segments(self) -> list[Segment]:
        """Write the manifests that the changes require.

        Returns:
            All segments of the new version.
        """
        return write_changes(self._catalog, self._segments, self.changes)

    def _read_cached_shards(self, segment: Segment) -> list[StoredShard]:
        if segment.id not in self._shards_by_segment_id:
            self._shards_by_segment_id[segment.id] = read_shards(self.store, segment)
        return self._shards_by_segment_id[segment.id]
