"""Resolve sources, which are files, directories and patterns, to shards: each once, ordered by URL."""

import logging
import posixpath
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from shardmill.discover import side_files
from shardmill.discover.candidates import find_candidates, select_shards
from shardmill.discover.discovery import Discovery
from shardmill.discover.formats import (
    FORMAT_BY_SUFFIX,
    FormatName,
    detect_format,
    get_file_name,
    get_format,
    is_opt_in_format,
)
from shardmill.discover.huggingface import find_stale_arrow_files
from shardmill.discover.img2dataset import find_download_logs
from shardmill.discover.lerobot import find_lerobot_metadata
from shardmill.discover.matches import Match, match_members, record_source, validate_utf8_urls
from shardmill.discover.media_files import grouping
from shardmill.discover.media_sources import discover_media_files
from shardmill.discover.opt_in_files import find_unrequested_files
from shardmill.discover.patterns import build_exclude_predicate, expand_source, get_partition_base
from shardmill.discover.shard import Shard, parse_hive_partition
from shardmill.discover.splits import Split, has_split_name, validate_single_split, validate_split_merge
from shardmill.discover.table_directories import validate_no_table_directories
from shardmill.discover.task_mapper import TaskMapper
from shardmill.errors import AmbiguousSourceError, NotFoundError
from shardmill.phrases import format_list
from shardmill.storage.file import StorageOptions
from shardmill.storage.listing import resolve_links
from shardmill.storage.urls import is_local, normalize_url, redact_url, split_query

_DATASET_DIRECTORIES = (
    "chunks",
    "counts",
    "hashes",
    "manifests",
    "outlines",
    "receipts",
    "rejects",
    "versions",
)


def discover_shards(
    sources: Sequence[str],
    options: StorageOptions | None = None,
    *,
    dataset: str | None = None,
    exclude: Sequence[str] = (),
    format: FormatName | None = None,
    recorded_formats: Mapping[str, FormatName | None] = {},
    recorded_samples: Container[str] = (),
    key_split: grouping.KeySplit = None,
    mapper: TaskMapper | None = None,
) -> Discovery:
    """List the sources, and classify their files.

    Args:
        sources: Files, directories, globs and brace patterns.
        options: The storage options.
        dataset: The output dataset. Its files are skipped if it is inside a source.
        exclude: The `exclude` setting.
        format: The format of the files whose names imply none.
        recorded_formats: The formats under which shards were ingested before, by URL.
        recorded_samples: The URLs of the media samples that were ingested before.
        key_split: The dot of a media file's name that ends its key.
        mapper: Lists and groups media files. By default, this process does.

    Returns:
        The shards, or the directories of media files, and the files that are not data.

    Raises:
        AmbiguousSourceError: If reading the files would give wrong rows, as for mixed splits or a table.
        NotFoundError: If a source has no shards.
        StorageError: If a source cannot be listed.
    """
    discovery = Discovery(is_excluded=build_exclude_predicate(exclude))
    mapper = mapper or TaskMapper()
    matches = _match_sources(sources, dataset, options, mapper)
    if format in (None, "media") and discover_media_files(
        matches, discovery, format, recorded_formats, recorded_samples, key_split, mapper
    ):
        return discovery
    shard_formats = {url: name for url, name in recorded_formats.items() if name != "media"}
    shards = select_shards(find_candidates(matches, discovery), format, shard_formats)
    _validate_no_tables(matches, shards, options)
    discovery.side_files = _find_side_files(matches, shards)
    for url in find_unrequested_files(matches, shards, discovery.side_files, format, recorded_formats):
        del shards[url]
    implicit_splits: dict[str, Split] = {}
    for match in matches:
        if record_source(match, discovery):
            _classify_files(match, shards, discovery, implicit_splits)
    discovery.ignored -= discovery.shards.keys()
    _sort_and_deduplicate_shards(discovery, options)
    if not discovery.shards and not discovery.excluded:
        raise _create_no_shards_error(format_list(map(redact_url, sources)), sorted(discovery.ignored))
    validate_split_merge(discovery.shards, shard_formats, implicit_splits)
    return discovery


def _match_sources(
    sources: Sequence[str], dataset: str | None, options: StorageOptions | None, mapper: TaskMapper
) -> list[Match]:
    dataset_url = normalize_url(dataset) if dataset else None
    skipped_prefixes = tuple(f"{dataset_url}/{name}/" for name in _DATASET_DIRECTORIES) if dataset else ()
    members = [(source, member) for source in sources for member in expand_source(source, options)]
    matches = match_members(members, skipped_prefixes, options, mapper)
    # A shell's `*` may match the dataset's own directory.
    return [match for match in matches if match.batches or normalize_url(match.member) != dataset_url]


def _validate_no_tables(
    matches: Sequence[Match], shards: Mapping[str, Shard], options: StorageOptions | None
) -> None:
    if len(matches) == 1 and matches[0].is_file:  # A single file is not mistaken for its table.
        return
    parquet_urls = [shard.file.access_url for shard in shards.values() if shard.format == "parquet"]
    listed_urls = (url for match in matches for url in match.iter_listed_urls())
    base_urls = (
        normalize_url(match.pattern.base) if is_local(match.member) else match.pattern.base
        for match in matches
    )
    validate_no_table_directories(parquet_urls, listed_urls, base_urls, options)


def _find_side_files(matches: Sequence[Match], shards: Mapping[str, Shard]) -> set[str]:
    """Return the URLs of `shards` that are not data. If the sources name only such files, they are data."""
    log_urls = _find_unrequested_logs(matches, shards)
    side_urls = log_urls | side_files.find_description_files(shards.values())
    side_urls |= find_stale_arrow_files(shards) | find_lerobot_metadata(shards)
    orphan_log_urls = sorted(url for url in log_urls if f"{url.removesuffix('parquet')}tar" not in shards)
    if orphan_log_urls:
        directory = posixpath.dirname(orphan_log_urls[0])
        message = (
            f"{format_list(orphan_log_urls)}: left out, as img2dataset's log of a tar that is not among the "
            f"sources. To read such files as data, name them: '{directory}/*.parquet'"
        )
        if side_urls.issuperset(shards):
            raise AmbiguousSourceError(message)
        logging.getLogger("shardmill").warning("%s", message)
    if len(side_urls) == len(shards) and all(match.is_file for match in matches):
        return set()
    return side_urls


def _find_unrequested_logs(matches: Sequence[Match], shards: Mapping[str, Shard]) -> set[str]:
    """A source that ends in a Parquet suffix requests its files, unless a shell's `*` gave tars as well."""
    has_tar_sources = any(match.is_file and detect_format(match.member) == "tar" for match in matches)
    requested_urls: set[str] = set()
    for match in matches:
        if detect_format(match.member) == "parquet" and not (match.is_file and has_tar_sources):
            requested_urls.update(file.url for _, file in match.files)
    parquet_files = (
        shard.file for url, shard in shards.items() if shard.format == "parquet" and url not in requested_urls
    )
    return find_download_logs(parquet_files, shards)


def _classify_files(
    match: Match, shards: Mapping[str, Shard], discovery: Discovery, implicit_splits: dict[str, Split]
) -> None:
    """Add each file of `match` that is not excluded to `discovery.shards` or `discovery.ignored`.

    `implicit_splits` receives the split of each shard, or `()` once any source names that split.
    """
    partition_base = get_partition_base(match.source, match.pattern, match.is_file)
    shard_paths = {}
    ignored_urls = []
    for parts, file in match.files:
        if file.url in shards and file.url not in discovery.side_files:
            partition = parse_hive_partition(file.url, partition_base)
            _add_shard(replace(shards[file.url], partition=partition), discovery.shards)
            shard_paths[file.url] = parts
        elif file.url not in discovery.excluded:
            ignored_urls.append(file.url)
    discovery.ignored.update(ignored_urls)
    member = redact_url(match.member)
    if len(ignored_urls) == len(match.files) and not _is_shell_expansion_artifact(match):
        raise _create_no_shards_error(member, sorted(ignored_urls))
    split = validate_single_split(member, normalize_url(match.pattern.base), shard_paths.values())
    if has_split_name(match.pattern):
        split = ()
    for url in shard_paths:
        if implicit_splits.get(url) != ():
            implicit_splits[url] = split


def _is_shell_expansion_artifact(match: Match) -> bool:
    """Return whether a source without shards is a file that a shell's `*` commonly matches beside them."""
    return match.is_file and (side_files.is_auxiliary_file(match.member) or bool(detect_format(match.member)))


def _add_shard(shard: Shard, shards: dict[str, Shard]) -> None:
    """If several sources match a file, the one that gives it the most Hive columns applies."""
    validate_utf8_urls([shard.url])
    if shard.url not in shards or len(shard.partition) > len(shards[shard.url].partition):
        shards[shard.url] = shard


def _sort_and_deduplicate_shards(discovery: Discovery, options: StorageOptions | None) -> None:
    """Sort the shards by URL, and move those that are links to an earlier one to `duplicate_links`."""
    # URLs that differ only in their query keep the order of the sources.
    sorted_shards = sorted(discovery.shards.items(), key=lambda item: split_query(item[0])[0])
    urls_by_version: dict[tuple[int | None, str], list[str]] = {}
    for url, shard in sorted_shards:
        urls_by_version.setdefault((shard.file.size, shard.file.change_token), []).append(url)
    for urls in urls_by_version.values():
        if len(urls) == 1:
            continue
        targets = set()
        for url in urls:
            target = resolve_links(discovery.shards[url].file.access_url, options)
            if target in targets:
                discovery.duplicate_links.add(url)
            targets.add(target)
    discovery.shards = {url: shard for url, shard in sorted_shards if url not in discovery.duplicate_links}


def _create_no_shards_error(source: str, ignored_urls: Sequence[str]) -> NotFoundError:
    if not ignored_urls:
        return NotFoundError(f"{source} matches no file.")
    problem = f"{source} gives no shard, only {format_list(map(get_file_name, ignored_urls))}."
    format_name = next(filter(is_opt_in_format, map(detect_format, ignored_urls)), None)
    if format_name:
        return NotFoundError(
            f"{problem} To read {format_name} files beside other formats, or a metadata table alone, set "
            f"format: {format_name} or name them, as in '*{get_format(format_name).suffixes[0]}'."
        )
    return NotFoundError(
        f"{problem} A shard's name ends in {', '.join(FORMAT_BY_SUFFIX)}, optionally followed by .zst, .gz, "
        ".bz2 or .xz. For any other name, set format. For any other file format, set reader."
    )
