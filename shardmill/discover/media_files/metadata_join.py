"""Read the metadata tables of all media sources, and separate the referenced files from the samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from shardmill.discover.formats import is_media_file
from shardmill.discover.media_files.file_sets import MetadataRow
from shardmill.discover.media_files.grouping import MediaDirectory
from shardmill.discover.media_files.metadata import read_metadata, resolve_references
from shardmill.discover.media_files.metadata_tables import MetadataTables
from shardmill.errors import AmbiguousSourceError
from shardmill.format.csv.options import CsvOptions
from shardmill.format.csv.schemas import ColumnTypes, encode_schema


@dataclass
class JoinedMetadata:
    """The content of all metadata tables.

    Attributes:
        rows: The rows, by the URL of the file that each describes.
        csv_schema: The encoded column types of the CSV tables, or empty if there are none.
    """

    rows: dict[str, MetadataRow] = field(default_factory=dict)
    csv_schema: bytes = b""


def join_metadata(
    directories: Sequence[MediaDirectory], csv_options: CsvOptions, established_types: ColumnTypes
) -> JoinedMetadata:
    """Read the metadata tables, and resolve the files that their path columns reference.

    Args:
        directories: The result of discovery. A file that is only referenced is removed from their samples.
        csv_options: The `csv` setting.
        established_types: The types that CSV columns must keep.

    Returns:
        The rows that describe files inside the sources.

    Raises:
        ShardmillError: If a table is malformed, or if two tables describe one file.
    """
    table_files = list(
        {file.url: file for directory in directories for file in directory.metadata_tables}.values()
    )
    if not table_files:
        return JoinedMetadata()
    tables = MetadataTables(table_files, csv_options, established_types)
    source_prefixes = tuple({f"{directory.source_url}/" for directory in directories})
    rows: dict[str, MetadataRow] = {}
    for file in table_files:
        table_rows = read_metadata(tables, file, is_optional=not file.url.startswith(source_prefixes))
        for url, row in table_rows.items():
            if not url.startswith(source_prefixes):
                continue
            if url in rows:
                raise AmbiguousSourceError(
                    f"{url} has a row in both {rows[url].table_url} and {file.url}. "
                    "Skip one table with --exclude."
                )
            rows[url] = row
    if any(row.references for row in rows.values()):
        referenced_urls = {reference.url for row in rows.values() for reference in row.references}
        listed_files = {
            file.url: file
            for directory in directories
            for file in chain(directory.other_files, directory.iter_files())
            if file.url in referenced_urls
        }
        resolve_references(rows.values(), listed_files, table_files[0].options)
        for directory in directories:
            _remove_referenced_files(directory, referenced_urls, rows)
    return JoinedMetadata(rows, encode_schema(tables.csv_schema) if tables.csv_schema else b"")


def _remove_referenced_files(
    directory: MediaDirectory, referenced_urls: set[str], rows: dict[str, MetadataRow]
) -> None:
    files_by_stem = {}
    for stem, all_files in chain.from_iterable(directory.stem_batches):
        files = [file for file in all_files if file.url in rows or file.url not in referenced_urls]
        if files and is_media_file(files[0].url):
            files_by_stem[stem] = files
    directory.set_samples(files_by_stem)
