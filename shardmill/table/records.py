"""The sources manifest: a record of each shard in a version, from which later runs detect changes."""

from collections.abc import Sequence

import msgspec
import pyarrow as pa

from shardmill.discover.formats import FormatName
from shardmill.discover.media_files.file_sets import MediaSample
from shardmill.format.manifest import read_manifest
from shardmill.format.root import Id, Root, Segment
from shardmill.storage.store import Store
from shardmill.table.format_1 import upgrade_stored_url
from shardmill.threads import map_concurrently

SOURCES_SCHEMA = pa.schema(
    {
        "url": pa.string(),
        "size": pa.int64(),
        "stamp": pa.string(),
        "hash": pa.string(),
        "partition": pa.string(),
        "read": pa.int64(),
        "rows": pa.int64(),
        "rejected": pa.int64(),
        "dropped": pa.int64(),
        "added": pa.int64(),
        "quarantine": pa.list_(pa.string()),
        "format": pa.string(),
        "first_key": pa.string(),
        "fields": pa.list_(pa.string()),
        "samples": pa.large_string(),
        "duplicates": pa.int64(),
        "deleted": pa.int64(),
        "conversion": pa.struct(dict.fromkeys(["shape", "content", "codec"], pa.string())),
        "revision": pa.string(),
        "hashed": pa.string(),
        "hashes": pa.list_(pa.struct({"file": pa.string(), "first": pa.int64(), "rows": pa.int64()})),
        "csv_schema": pa.string(),
        "dependencies": pa.large_string(),
    }
)


class ConversionDigests(msgspec.Struct, frozen=True):
    """Digests of a shard's conversion, by which a repair verifies that it has reproduced the rows.

    Attributes:
        shape: A digest of the row counts and the column types.
        content: A digest of the blocks' checksums.
        codec: The chunks' codec, or "" if they have several.
    """

    shape: str
    content: str
    codec: str


class HashRange(msgspec.Struct, frozen=True):
    """The entries of a hash file that belong to consecutive rows.

    Attributes:
        file_id: The hash file.
        first_row: The lowest `row` of those entries.
        row_count: The number of rows.
    """

    file_id: Id = msgspec.field(name="file")
    first_row: int = msgspec.field(name="first")
    row_count: int = msgspec.field(name="rows")


class ShardRecord(msgspec.Struct, frozen=True):
    """One row of the sources manifest.

    Attributes:
        url: The shard's URL, without credentials.
        size: Its stored size in bytes, if the store reports one.
        change_token: The store's metadata that changes with the content: see `File`.
        content_hash: The hash of its bytes.
        partition: The values of the Hive directories above it, as a JSON object.
        read_count: The number of rows that were read from it.
        row_count: The number of its rows in this version.
        rejected_count: The number of quarantined rows.
        dropped_count: The number of rows that conversion dropped.
        added_count: The number of extra rows that the transform produced.
        quarantine_files: The files that hold the rejected rows.
        format: Its input format. It is None in format 1, where the URL determines it.
        first_key: With `fields`, its `ShardSignature`.
        fields: See `first_key`.
        samples: For a set of media files, a JSON list of `SampleRecord`. Only planning parses it.
        duplicate_count: The number of rows that de-duplication removed.
        deleted_count: The number of rows that deletions removed.
        conversion: None until the chunks that its conversion wrote are rewritten.
        revision: A digest of which rows have been removed since its conversion.
        hashed_column: The unique column whose values `hash_ranges` cover.
        hash_ranges: The hashes of its rows, in order. With `keep: first`, they include the duplicate and
            deleted rows.
        csv_schema: The `Shard.csv_schema` of its conversion, which a repair reuses. It is stored as base64.
        dependencies: The files read with `ShardBytes.read_dependency`: see `encode_dependencies`.
    """

    url: str
    size: int | None = None
    change_token: str = msgspec.field(default="", name="stamp")
    content_hash: str = msgspec.field(default="", name="hash")
    partition: str = "{}"
    read_count: int = msgspec.field(default=0, name="read")
    row_count: int = msgspec.field(default=0, name="rows")
    rejected_count: int = msgspec.field(default=0, name="rejected")
    dropped_count: int = msgspec.field(default=0, name="dropped")
    added_count: int = msgspec.field(default=0, name="added")
    quarantine_files: tuple[str, ...] = msgspec.field(default=(), name="quarantine")
    format: FormatName | None = None
    first_key: str = ""
    fields: tuple[str, ...] = ()
    samples: str = ""
    duplicate_count: int = msgspec.field(default=0, name="duplicates")
    deleted_count: int = msgspec.field(default=0, name="deleted")
    conversion: ConversionDigests | None = None
    revision: str = ""
    hashed_column: str | None = msgspec.field(default=None, name="hashed")
    hash_ranges: tuple[HashRange, ...] = msgspec.field(default=(), name="hashes")
    csv_schema: bytes = b""
    dependencies: str = ""

    @property
    def converted_row_count(self) -> int:
        """The number of rows that conversion wrote, before de-duplication and deletions."""
        return self.row_count + self.duplicate_count + self.deleted_count

    @property
    def is_balanced(self) -> bool:
        """Whether the counts account for every row that was read or added."""
        output_count = self.converted_row_count + self.rejected_count + self.dropped_count
        return self.read_count + self.added_count == output_count


class SampleRecord(msgspec.Struct, array_like=True, gc=False):
    """The record of one sample in a set of media files.

    Attributes:
        stem: The URL prefix that the sample's files share.
        suffixes: The rest of each file's URL.
        size: The total size of the files in bytes.
        change_token: Changes when one of the files does.
        content_hash: The hash of the sample's content.
        partition: The values of the Hive directories above it, as a JSON object.
        metadata: The URL of the metadata file that describes it, if there is one.
    """

    stem: str
    suffixes: list[str] = msgspec.field(name="endings")
    size: int
    change_token: str = msgspec.field(name="stamp")
    content_hash: str = msgspec.field(name="hash")
    partition: str
    metadata: str

    @classmethod
    def from_sample(cls, sample: MediaSample, content_hash: str) -> SampleRecord:
        """Return the record of a sample.

        Args:
            sample: The sample as it is listed.
            content_hash: The hash of its content.
        """
        return cls(
            sample.stem,
            sample.suffixes,
            sample.size,
            sample.change_token,
            content_hash,
            sample.partition,
            sample.metadata_url,
        )

    @property
    def url(self) -> str:
        """The URL of the sample's first file."""
        return self.stem + self.suffixes[0]


def encode_samples(samples: Sequence[SampleRecord]) -> str:
    """Return the value of `ShardRecord.samples`.

    Args:
        samples: The records of one set of media files.
    """
    return msgspec.json.encode(samples).decode()


def parse_samples(record: ShardRecord) -> list[SampleRecord]:
    """Return the samples of a set of media files.

    Args:
        record: The record of that set.
    """
    return msgspec.json.decode(record.samples, type=list[SampleRecord])


def build_record_table(records: Sequence[ShardRecord]) -> pa.Table:
    """Return a sources manifest, which has `SOURCES_SCHEMA`.

    Args:
        records: Its rows, in order.
    """
    return pa.Table.from_pylist(msgspec.to_builtins(list(records)), SOURCES_SCHEMA)


def parse_records(table: pa.Table) -> list[ShardRecord]:
    """Return the records of a sources manifest.

    Args:
        table: The manifest. Missing columns get their defaults.
    """
    rows = [row | {"url": upgrade_stored_url(row["url"])} for row in table.to_pylist()]
    return msgspec.convert(rows, list[ShardRecord])


class Catalog:
    """Reads and caches the records of a dataset's segments, most of which its versions share.

    Args:
        store: The dataset's store, which the attribute `store` also holds.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._records_by_segment_id: dict[str, list[ShardRecord]] = {}

    def read_segment_records(self, segment: Segment) -> list[ShardRecord]:
        """Return a segment's records, in row order.

        Args:
            segment: A segment of any version of the dataset.
        """
        if segment.id not in self._records_by_segment_id:
            table = read_manifest(self.store, segment, "sources")
            self._records_by_segment_id[segment.id] = parse_records(table)
        return self._records_by_segment_id[segment.id]

    def read_version_records(self, root: Root | None) -> dict[str, ShardRecord]:
        """Return a version's records by URL, in row order.

        Args:
            root: The version's root, or None for an empty result.
        """
        record_lists = map_concurrently(self.read_segment_records, root.segments if root else [])
        return {record.url: record for records in record_lists for record in records}
