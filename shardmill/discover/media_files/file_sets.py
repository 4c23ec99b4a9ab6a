"""A *file set* is a shard that consists of media samples, so that many small files share a chunk."""

import re
from collections.abc import Container, Sequence

import msgspec

from shardmill.discover.shard import Shard
from shardmill.format.block import compute_digest
from shardmill.frames import compress_frame, decompress_frame
from shardmill.storage.file import File, StorageOptions

_SET_URL_SUFFIX = re.compile(r" onwards( \d+)?$")

ValuePath = tuple[str | int, ...]
"""The keys and list indices that lead to a value in a row."""


class FileReference(msgspec.Struct, array_like=True, gc=False):
    """A file that a path column of a metadata table names. Its content replaces the path.

    Attributes:
        value_path: The location of the path in the metadata row.
        url: The file's URL, without credentials.
        access_url: The URL to read, which may contain credentials.
        size: The size in bytes, or None if the file does not exist.
        change_token: The file's change token.
        modified: The modification time, in seconds since the epoch.
    """

    value_path: ValuePath
    url: str
    access_url: str
    size: int | None = None
    change_token: str = ""
    modified: float = 0.0

    def __repr__(self) -> str:
        return f"FileReference({self.url!r})"  # `access_url` may contain credentials.


class MetadataRow(msgspec.Struct, array_like=True, gc=False):
    """The row of a metadata table that describes one sample.

    Attributes:
        table_url: The table.
        json_values: The values as a JSON object, without `file_name`.
        pickled_values: The exact values of a Parquet row, which JSON cannot represent. They are sent to
            workers, and never stored.
        references: The files that its path columns name.
        has_file_name: If false, the first reference provides the sample's key, and no column is named after
            its extension.
        has_label: Whether it has the column `label` or `cls`.
    """

    table_url: str
    json_values: str
    pickled_values: bytes
    references: list[FileReference]
    has_file_name: bool
    has_label: bool


class MediaSample(msgspec.Struct, array_like=True, gc=False):
    """The files that share a stem, which become one row. The URL of the first file identifies it.

    Attributes:
        stem: The common prefix of the files' URLs.
        suffixes: The remainder of each file's URL, such as ".seg.png".
        access_urls: The URL to read for each file, which may contain credentials.
        sizes: The size of each file in bytes.
        change_token: Changes with any file or the metadata row. Empty if a file has no change token.
        partition: The values derived from its path, as a JSON object: key, class and Hive partitions.
        metadata_row: The row that describes it, if any.
    """

    stem: str
    suffixes: list[str]
    access_urls: list[str]
    sizes: list[int]
    change_token: str
    partition: str = ""
    metadata_row: MetadataRow | None = None

    @classmethod
    def from_files(
        cls, stem: str, files: Sequence[File], partition: str, row: MetadataRow | None = None
    ) -> MediaSample:
        """Create a sample from listed files.

        Args:
            stem: The common prefix of the files' URLs.
            files: The files, with a media file first.
            partition: The values derived from the path, as a JSON object.
            row: The metadata row, with its references resolved.

        Returns:
            The sample.
        """
        if len(files) == 1 and row is None:
            file = files[0]
            suffix = file.url[len(stem) :]
            return cls(stem, [suffix], [file.access_url], [file.size or 0], file.change_token, partition)
        suffixes = [file.url[len(stem) :] for file in files]
        versions = [(file.size, file.change_token) for file in files]
        if row:
            versions += [(reference.size, reference.change_token) for reference in row.references]
        change_token = ""
        if all(token for _, token in versions):
            change_token = compute_digest([suffixes, row.json_values if row else "", versions])
        access_urls = [file.access_url for file in files]
        sizes = [file.size or 0 for file in files]
        return cls(stem, suffixes, access_urls, sizes, change_token, partition, row)

    @property
    def url(self) -> str:
        """The URL of the first file."""
        return self.stem + self.suffixes[0]

    @property
    def metadata_url(self) -> str:
        """The URL of the table that contains `metadata_row`, or an empty string."""
        return self.metadata_row.table_url if self.metadata_row else ""

    @property
    def references(self) -> Sequence[FileReference]:
        """The files that `metadata_row` references."""
        return self.metadata_row.references if self.metadata_row else ()

    @property
    def size(self) -> int:
        """The total size in bytes of its files and its references."""
        if self.metadata_row is None:
            return sum(self.sizes)
        return sum(self.sizes) + sum(reference.size or 0 for reference in self.metadata_row.references)

    def list_urls(self) -> list[str]:
        """Return the URLs of its files, followed by those of its references."""
        file_urls = [self.stem + suffix for suffix in self.suffixes]
        return file_urls + [reference.url for reference in self.references]

    def set_first_file(self, suffix: str) -> None:
        """Move a file to the front, so that its URL identifies the sample.

        Args:
            suffix: One of `suffixes`.
        """
        index = self.suffixes.index(suffix)
        self.suffixes.insert(0, self.suffixes.pop(index))
        self.access_urls.insert(0, self.access_urls.pop(index))
        self.sizes.insert(0, self.sizes.pop(index))

    def __repr__(self) -> str:
        return f"MediaSample({self.url!r})"  # `access_urls` may contain credentials.


def create_file_set(url: str, samples: Sequence[MediaSample], options: StorageOptions | None) -> Shard:
    """Combine samples into one shard.

    Args:
        url: The set's identifier, from `create_set_url`.
        samples: The samples in row order.
        options: The options for reading their files.

    Returns:
        A shard of the format `"media"`. It has a change token only if every sample has one.
    """
    change_token = ""
    if all(sample.change_token for sample in samples):
        versions = [(sample.url, sample.sizes, sample.change_token, sample.partition) for sample in samples]
        change_token = compute_digest(versions)
    size = sum(sample.size for sample in samples)
    file = File(url, url, size, change_token, options=options)
    return Shard(file, "media", samples=compress_frame(msgspec.msgpack.encode(samples)))


def decode_set_samples(shard: Shard) -> list[MediaSample]:
    """Return the samples of a file set.

    Args:
        shard: The result of `create_file_set`.
    """
    return msgspec.msgpack.decode(decompress_frame(shard.samples), type=list[MediaSample])


def create_set_url(first_url: str, used_urls: Container[str]) -> str:
    """Name a file set after its first sample.

    Args:
        first_url: The URL of that sample.
        used_urls: The names to avoid.

    Returns:
        `"FIRST_URL onwards"`, followed by a number if that is in `used_urls`.
    """
    url = f"{first_url} onwards"
    duplicate_number = 1
    while url in used_urls:
        duplicate_number += 1
        url = f"{first_url} onwards {duplicate_number}"
    return url


def get_first_file_url(url: str) -> str:
    """Return the URL of the file that a set is named after.

    Args:
        url: The result of `create_set_url`. Any other URL is returned unchanged.
    """
    return _SET_URL_SUFFIX.sub("", url)
