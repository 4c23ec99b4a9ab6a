"""Read WebDataset tar shards."""

from collections.abc import Iterator
from dataclasses import replace
from typing import override

from shardmill.tasks.readers.base import FormatReader
from shardmill.tasks.readers.rows import ReadOptions, Rows, create_empty_rows
from shardmill.tasks.readers.shard_bytes import ShardBytes
from shardmill.tasks.readers.tar.key_split import KeySplitValidator
from shardmill.tasks.readers.tar.sample_rows import convert_samples
from shardmill.tasks.readers.tar.samples import group_members


class TarReader(FormatReader):
    """Reads one row for each sample, and reports the members that belong to no sample."""

    @override
    def read_rows(self, shard_bytes: ShardBytes, options: ReadOptions) -> Iterator[Rows]:
        skipped_names: list[str] = []
        samples = group_members(shard_bytes, options.key_split == "last", skipped_names)
        validator = KeySplitValidator() if options.key_split is None else None
        for rows in convert_samples(samples, options, validator):
            yield replace(rows, skipped_members=skipped_names.copy())
            skipped_names.clear()
        if skipped_names:
            yield replace(create_empty_rows(options), skipped_members=skipped_names)
