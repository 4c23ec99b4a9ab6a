"""Create the samples of grouped files, with their keys, classes, partition values and metadata."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import msgspec

from shardmill.discover.media_files.file_sets import MediaSample, MetadataRow
from shardmill.discover.media_files.grouping import MediaDirectory, StemBatch
from shardmill.discover.packed_list import PackedList
from shardmill.discover.shard import parse_hive_partition
from shardmill.errors import AmbiguousSourceError
from shardmill.phrases import format_count, format_list
from shardmill.storage.file import File

_logger = logging.getLogger("shardmill")


@dataclass(frozen=True, slots=True)
class SampleSpecs:
    """All that a task needs to create consecutive samples of one directory.

    Attributes:
        directory_url: The directory.
        key_prefix: Its path below the source, which precedes the stem in each key.
        values: The class and the Hive partitions, which all of its samples share.
        stems: The stem and the files of each sample.
        metadata_rows: The row of each sample that has one. It is empty if there is no metadata.
        metadata_tables: The tables that contain those rows.
    """

    directory_url: str
    key_prefix: str
    values: dict[str, Any]
    stems: StemBatch
    metadata_rows: PackedList[MetadataRow | None]
    metadata_tables: list[File]

    def create_samples(self) -> Iterator[tuple[MediaSample, list[File]]]:
        """Yield each sample with its files."""
        values = {"__key__": ""} | self.values
        for (stem, files), row in zip(self.stems, self.metadata_rows or repeat(None), strict=False):
            values["__key__"] = self.key_prefix + stem
            partition = msgspec.json.encode(values).decode()
            yield MediaSample.from_files(f"{self.directory_url}/{stem}", files, partition, row), files


def create_sample_specs(
    directories: Sequence[MediaDirectory], classes: list[str], metadata_rows: dict[str, MetadataRow]
) -> list[SampleSpecs]:
    """Assign the class indices and the metadata rows, which depend on all directories.

    Args:
        directories: The result of `group_files`.
        classes: The class names by index. New names are appended, unless the samples have explicit labels.
        metadata_rows: The metadata by file URL. Assigned rows are removed, and the others cause a warning.

    Returns:
        The specifications of all samples, in path order.

    Raises:
        AmbiguousSourceError: If several metadata rows describe the files of one sample.
    """
    labels: set[str] = set()
    if not _has_explicit_labels(directories, metadata_rows):
        labels.update(filter(None, (directory.label for directory in directories if directory.sample_count)))
    classes += sorted(labels.difference(classes))
    class_indices = {label: index for index, label in enumerate(classes) if label in labels}

    table_by_url = {file.url: file for directory in directories for file in directory.metadata_tables}
    specs = []
    for directory in directories:
        values: dict[str, Any] = {}
        if directory.label in class_indices:
            values |= {"cls": class_indices[directory.label], "label": directory.label}
        values |= json.loads(parse_hive_partition(f"{directory.url}/name", directory.source_url))
        key_prefix = "".join(f"{name}/" for name in directory.relative_parts)
        for stems in directory.stem_batches:
            rows = [_pop_metadata_row(metadata_rows, files) for _, files in stems] if metadata_rows else []
            tables = [table_by_url[url] for url in sorted({row.table_url for row in rows if row})]
            specs.append(SampleSpecs(directory.url, key_prefix, values, stems, PackedList(rows), tables))
    if metadata_rows:
        _logger.warning(
            "No sample was found for %s of metadata, such as: %s",
            format_count(len(metadata_rows), "row"),
            format_list(metadata_rows),
        )
    return specs


def _has_explicit_labels(directories: Sequence[MediaDirectory], rows: Mapping[str, MetadataRow]) -> bool:
    """Return whether a side file or a metadata column provides `cls` or `label`."""
    has_class_files = any(directory.has_class_files for directory in directories)
    return has_class_files or any(row.has_label for row in rows.values())


def _pop_metadata_row(rows: dict[str, MetadataRow], files: list[File]) -> MetadataRow | None:
    matching_rows = [rows.pop(file.url) for file in files if file.url in rows]
    if len(matching_rows) > 1:
        raise AmbiguousSourceError(
            f"{format_list(file.url for file in files)} form one sample, but have several rows in "
            f"{matching_rows[0].table_url}. Give the files different stems, or keep one row."
        )
    return matching_rows[0] if matching_rows else None
