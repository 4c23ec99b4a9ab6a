"""Group media files into samples: one image, recording or video, and the other files with its stem.

There may be millions of files, so tasks group them, and the driver reads only a summary of each directory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import batched
from operator import itemgetter
from typing import Literal, NamedTuple

from shardmill.discover import packed_list, side_files
from shardmill.discover.file_batches import FileBatch
from shardmill.discover.formats import is_media_file
from shardmill.discover.media_files.metadata_tables import METADATA_TABLE_NAMES, is_metadata_table
from shardmill.discover.packed_list import PackedList
from shardmill.discover.splits import is_split_name, validate_single_split
from shardmill.discover.task_mapper import TaskMapper
from shardmill.errors import AmbiguousSourceError
from shardmill.storage.file import File
from shardmill.storage.listing import PathParts

KeySplit = Literal["first", "last"] | None

_CLASS_COLUMNS = {"cls", "label"}

type StemBatch = PackedList[tuple[str, list[File]]]
"""The stem and the files of consecutive samples, each with a media file first."""
type _DirectoryListing = tuple[str, list[tuple[str, FileBatch]]]
"""A directory's URL, and its batches, each after the root URL of its source."""


class StemRange(NamedTuple):
    """What `validate_no_parallel_directories` compares.

    Attributes:
        first_stem: The stem of a directory's first sample.
        last_stem: That of its last sample.
        first_url: The first file of the first sample.
    """

    first_stem: str
    last_stem: str
    first_url: str


@dataclass
class MediaDirectory:
    """The files directly inside one directory.

    Attributes:
        url: The directory.
        source_url: The root directory of the source that contains it.
        stem_batches: The files of each sample, in order.
        stem_range: The first and last of those samples, if there are any.
        has_class_files: Whether a sample has a side file that provides `cls` or `label`.
        metadata_tables: The tables that describe samples.
        other_files: The remaining files.
    """

    url: str
    source_url: str
    stem_batches: list[StemBatch] = field(default_factory=list)
    stem_range: StemRange | None = None
    has_class_files: bool = False
    metadata_tables: list[File] = field(default_factory=list)
    other_files: list[File] = field(default_factory=list)

    def set_samples(self, files_by_stem: Mapping[str, list[File]]) -> None:
        """Replace the samples, and the attributes that summarize them.

        Args:
            files_by_stem: The files of each sample, in order, with a media file first.
        """
        batches = batched(files_by_stem.items(), packed_list.MAX_PACKED_ITEM_COUNT, strict=False)
        self.stem_batches = [PackedList(list(batch)) for batch in batches]
        stems = list(files_by_stem)
        self.stem_range = StemRange(stems[0], stems[-1], files_by_stem[stems[0]][0].url) if stems else None
        extensions = (file.url.rpartition(".")[2] for files in files_by_stem.values() for file in files[1:])
        self.has_class_files = not _CLASS_COLUMNS.isdisjoint(extensions)

    def iter_files(self) -> Iterator[File]:
        """Yield the files of every sample."""
        for batch in self.stem_batches:
            for _, files in batch:
                yield from files

    @property
    def sample_count(self) -> int:
        """The number of samples."""
        return sum(map(len, self.stem_batches))

    @property
    def relative_parts(self) -> PathParts:
        """The path components of `url` below `source_url`."""
        return tuple(self.url[len(self.source_url) :].split("/")[1:])

    @property
    def label(self) -> str | None:
        """The first directory below the source, as in torchvision, except partitions and a leading split."""
        names = [name for name in self.relative_parts if "=" not in name]
        if len(names) > 1 and is_split_name(names[0]):
            return names[1]
        return names[0] if names else None


def group_files(
    listings: Iterable[tuple[str, Iterable[FileBatch]]],
    is_excluded: Callable[[str, PathParts], bool],
    key_split: KeySplit,
    mapper: TaskMapper,
) -> tuple[list[MediaDirectory], set[str]]:
    """Group listed files by directory and stem. Hidden files and directories are skipped.

    Args:
        listings: The root URL and the files of each source. Where sources overlap, the outer one applies.
        is_excluded: Returns whether to skip a file, given its URL and its relative path.
        key_split: The dot that ends a stem. None is the last, but groups `a.seg.png` with `a.jpg`.
        mapper: Runs the work of each directory.

    Returns:
        The directories that contain files, in path order, and the URLs of the excluded files.
    """
    batches_by_directory: dict[str, list[tuple[str, FileBatch]]] = defaultdict(list)
    for source_url, batches in sorted(listings, key=lambda listing: -len(listing[0])):
        for batch in batches:
            batches_by_directory[batch.directory_url].append((source_url, batch))
    items = sorted(batches_by_directory.items(), key=lambda item: item[0].split("/"))
    file_counts = [sum(batch.media_file_count for _, batch in batches) for _, batches in items]
    results = mapper.map_items(partial(_group_directories, is_excluded, key_split), items, file_counts)
    directories = [directory for directory, _ in results if directory]
    return directories, {url for _, excluded_urls in results for url in excluded_urls}


def _group_directories(
    is_excluded: Callable[[str, PathParts], bool], key_split: KeySplit, listings: Sequence[_DirectoryListing]
) -> Iterator[tuple[MediaDirectory | None, list[str]]]:
    """Yield each directory, or None if it is hidden or has no file, and the URLs of its excluded files."""
    for url, batches in listings:
        files_by_name = {}
        excluded_urls = []
        outer_source_url = ""
        for source_url, batch in batches:
            for parts, file in batch.files:
                name = file.url.rpartition("/")[2]
                if file.is_directory or name.startswith("."):
                    continue
                if is_excluded(file.url, parts):
                    excluded_urls.append(file.url)
                else:
                    files_by_name[name] = file
                    outer_source_url = source_url
        directory = MediaDirectory(url, outer_source_url.rstrip("/"))
        if files_by_name and not side_files.is_hidden((*directory.relative_parts, "")):
            _classify_files(directory, files_by_name, key_split)
            yield directory, excluded_urls
        else:
            yield None, excluded_urls


def _classify_files(directory: MediaDirectory, files_by_name: dict[str, File], key_split: KeySplit) -> None:
    """Add each file to the samples, the tables or the other files of `directory`."""
    split_name = str.partition if key_split == "first" else str.rpartition
    names = sorted(files_by_name)
    media_stems_by_name = {name: split_name(name, ".")[0] for name in names if is_media_file(name)}
    media_stems = set(media_stems_by_name.values())

    def find_sample_stem(stem: str) -> str:
        """`a.seg.png` belongs to `a.jpg`, but `cat.1.jpg` does not belong to `cat.jpg`."""
        parent_stem, _, qualifier = stem.rpartition(".")
        if key_split is None and parent_stem in media_stems and qualifier[:1].isalpha():
            return find_sample_stem(parent_stem)
        return stem

    files_by_stem: dict[str, list[File]] = {}
    for name, stem in sorted(media_stems_by_name.items(), key=itemgetter(1)):
        sample_stem = find_sample_stem(stem) if "." in stem else stem
        files_by_stem.setdefault(sample_stem, []).append(files_by_name[name])
    for name in names:
        file = files_by_name[name]
        if name in METADATA_TABLE_NAMES and is_metadata_table(file):
            directory.metadata_tables.append(file)
        elif name not in media_stems_by_name:
            sample_files = files_by_stem.get(find_sample_stem(split_name(name, ".")[0]))
            if sample_files and "." in name and _can_be_sample_field(name.rpartition(".")[2]):
                sample_files.append(file)
            else:
                directory.other_files.append(file)
    directory.set_samples(files_by_stem)


@cache
def _can_be_sample_field(extension: str) -> bool:
    return not side_files.is_never_data(f"name.{extension}")


def validate_splits(directories: Sequence[MediaDirectory]) -> None:
    """Check that each source contains one split. Only a complete directory name marks one, not `test_tube`.

    Args:
        directories: The result of `group_files`.

    Raises:
        AmbiguousSourceError: If the samples of one source are in several splits.
    """
    split_paths: dict[str, set[PathParts]] = defaultdict(set)
    for directory in directories:
        if directory.sample_count:
            parts = directory.relative_parts
            split_depths = [depth for depth, name in enumerate(parts, 1) if is_split_name(name)]
            split_paths[directory.source_url].add(parts[: split_depths[-1]] if split_depths else ("*",))
    for source_url, paths in split_paths.items():
        validate_single_split(source_url, source_url, sorted(paths))


def validate_no_parallel_directories(directories: Sequence[MediaDirectory]) -> None:
    """Check for images and masks in separate directories, which would be treated as two classes.

    Args:
        directories: The result of `group_files`.

    Raises:
        AmbiguousSourceError: If two directories have the same sample count, first stem and last stem, but
            different extensions.
    """
    first_urls: dict[tuple[int, str, str], str] = {}
    for directory in directories:
        if directory.stem_range is None or directory.sample_count < 2:
            continue
        first_stem, last_stem, url = directory.stem_range
        other_url = first_urls.setdefault((directory.sample_count, first_stem, last_stem), url)
        if _normalize_extension(other_url) != _normalize_extension(url):
            raise AmbiguousSourceError(
                f"{other_url} and {url} are in directories with the same stems and different extensions, so "
                "they appear to be parts of one sample. Move them into one directory, as 1.jpg and "
                "1.mask.png. If they are different samples, set parallel_shards: append."
            )


def _normalize_extension(url: str) -> str:
    return url.rpartition(".")[2].lower().replace("jpeg", "jpg")
