"""The form in which a listing holds its files, so that the driver need not decode media files."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, groupby

from shardmill.discover import packed_list
from shardmill.discover.formats import is_media_file
from shardmill.discover.packed_list import PackedList
from shardmill.storage.file import File
from shardmill.storage.listing import PathParts


@dataclass(frozen=True, slots=True)
class FileBatch:
    """Consecutive entries of a listing, from one directory.

    Attributes:
        directory_url: That directory.
        files: The files, each after its path below the source.
        media_file_count: How many of them are images, audio or video.
        non_utf8_urls: The URLs of those whose names are not UTF-8.
    """

    directory_url: str
    files: PackedList[tuple[PathParts, File]]
    media_file_count: int
    non_utf8_urls: tuple[str, ...]


def create_file_batches(entries: Iterable[tuple[PathParts, File]]) -> Iterator[FileBatch]:
    """Partition the entries of a listing, without changing their order.

    Args:
        entries: The files, each after its path below the source.

    Yields:
        The batches. Those without media are not compressed, since the driver needs each file of a shard.
    """
    for directory_url, directory_entries in groupby(entries, lambda entry: entry[1].url.rpartition("/")[0]):
        for files in batched(directory_entries, packed_list.MAX_PACKED_ITEM_COUNT, strict=False):
            urls = [file.url for _, file in files]
            media_file_count = sum(map(is_media_file, urls))
            packed_files = PackedList(list(files), should_compress=media_file_count > 0)
            yield FileBatch(directory_url, packed_files, media_file_count, find_non_utf8_urls(urls))


def find_non_utf8_urls(urls: Iterable[str]) -> tuple[str, ...]:
    """Find the URLs that a manifest cannot store.

    Args:
        urls: The URLs.

    Returns:
        Those that have bytes that are not UTF-8.
    """
    return tuple(url for url in urls if not url.isascii() and url.encode(errors="replace").decode() != url)
