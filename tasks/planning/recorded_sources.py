"""Locate recorded shards in order to convert them again: for a repair, or to restore dropped duplicates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from shardmill.discover.dependencies import refresh_dependencies
from shardmill.discover.formats import detect_format, is_table_format
from shardmill.discover.media_files.file_sets import create_file_set
from shardmill.discover.shard import Shard, get_table_url
from shardmill.errors import DatasetError, NotFoundError
from shardmill.format.csv.options import CsvOptions
from shardmill.phrases import format_count, format_list
from shardmill.storage.file import StorageOptions
from shardmill.storage.listing import find_file
from shardmill.table.records import ShardRecord, parse_samples
from shardmill.tasks.planning.compare import HashShards
from shardmill.tasks.planning.file_sets import restore_samples
from shardmill.tasks.planning.tables import open_tables
from shardmill.threads import map_concurrently


class RecordedSources:
    """Turns records into shards.

    The URLs come from the dataset and not from the user, so a file is returned only if its hash matches.

    Args:
        hash_shards: Computes content hashes.
        options: The storage options of the sources.
        listed: The shards of the current run by URL. Their access URLs may have signatures.
        csv_options: The `csv` setting.
    """

    def __init__(
        self,
        hash_shards: HashShards,
        options: StorageOptions | None,
        listed: Mapping[str, Shard] = {},
        csv_options: CsvOptions | None = None,
    ) -> None:
        self._hash_shards = hash_shards
        self._options = options
        self._listed_shards = listed
        self._csv_options = csv_options or CsvOptions()
        self._get_table_shards = cache(self._list_table_shards)

    def locate_all(self, records: Sequence[ShardRecord]) -> dict[str, Shard]:
        """Locate the shard of every record.

        Args:
            records: The records.

        Returns:
            The shards by URL.

        Raises:
            NotFoundError: If a shard does not exist.
            DatasetError: If a shard, or a file that it depends on, has other content.
        """
        shards = list(map_concurrently(self._find_shard, records))
        missing_urls = [record.url for record, shard in zip(records, shards, strict=True) if shard is None]
        if missing_urls:
            raise NotFoundError(
                f"{format_count(len(missing_urls), 'source')} cannot be found: "
                f"{format_list(sorted(missing_urls))}. Restore the files, or remove their rows with: "
                "shardmill ingest --prune"
            )
        unchanged_shards = self._select_unchanged(records, shards)
        changed_urls = [record.url for record in records if record.url not in unchanged_shards]
        if changed_urls:
            raise DatasetError(
                f"{format_list(changed_urls)} has changed since it was ingested, or a file that it refers to "
                "has. Restore the old content, or replace the rows with: shardmill ingest"
            )
        return unchanged_shards

    def locate_unchanged(self, records: Sequence[ShardRecord]) -> dict[str, Shard]:
        """Locate the shards that exist with their recorded content.

        Args:
            records: The records.

        Returns:
            Those shards by URL.
        """

        def find_shard(record: ShardRecord) -> Shard | None:
            try:
                return self._find_shard(record)
            except NotFoundError:
                return None

        return self._select_unchanged(records, list(map_concurrently(find_shard, records)))

    def _select_unchanged(
        self, records: Sequence[ShardRecord], shards: Sequence[Shard | None]
    ) -> dict[str, Shard]:
        candidates = [
            (record, shard)
            for record, shard in zip(records, shards, strict=True)
            if shard and shard.file.size == record.size
        ]
        hash_by_url = self._hash_shards([shard for _, shard in candidates])
        unchanged_shards = {}
        for record, shard in candidates:
            if hash_by_url.get(record.url) != record.content_hash:
                continue
            if refresh_dependencies(shard.file, record.dependencies) is not None:
                unchanged_shards[record.url] = replace(
                    shard, csv_options=self._csv_options, csv_schema=record.csv_schema
                )
        return unchanged_shards

    def _find_shard(self, record: ShardRecord) -> Shard | None:
        if record.samples:
            sample_records = parse_samples(record)
            samples = restore_samples(sample_records, self._options, self._csv_options, record.csv_schema)
            return create_file_set(record.url, samples, self._options)
        if record.url in self._listed_shards:
            return replace(self._listed_shards[record.url], partition=record.partition)
        if is_table_format(record.format):
            return self._get_table_shards(get_table_url(record.url)).get(record.url)
        file = find_file(record.url, self._options)
        format_name = record.format or detect_format(record.url)
        if file is None or file.is_directory or format_name is None:
            return None
        return Shard(file, format_name, record.partition)

    def _list_table_shards(self, table_url: str) -> dict[str, Shard]:
        table = open_tables([table_url], self._options).get(table_url)
        return {shard.url: shard for shard in table.list_shards()} if table else {}
