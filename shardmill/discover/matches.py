"""List the files that each member of a source matches. A *member* is one result of brace expansion."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count, groupby
from operator import itemgetter
from typing import Any, cast

from shardmill.discover import side_files, task_mapper
from shardmill.discover.discovery import Discovery
from shardmill.discover.file_batches import FileBatch, create_file_batches, find_non_utf8_urls
from shardmill.discover.formats import detect_format
from shardmill.discover.packed_list import PackedList
from shardmill.discover.patterns import Pattern
from shardmill.discover.task_mapper import TaskMapper
from shardmill.errors import NotFoundError, ShardmillError
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.listing import PathParts, PendingDirectory, find_file, list_directory
from shardmill.storage.retry import get_not_found_hint
from shardmill.storage.urls import is_local, normalize_url, redact_url
from shardmill.threads import map_concurrently

_REMOTE_THREAD_COUNT = 32

type _Position = tuple[int, ...]
"""The index of a member, followed by an index for each directory level. It sorts in depth-first order."""


@dataclass(frozen=True)
class Match:
    """The listing of one member of a source.

    Attributes:
        source: The source, as the user wrote it.
        member: The member.
        pattern: The parsed member.
        is_file: Whether the member is neither a directory nor a glob. The file may not exist.
        batches: The matching files.
        unmatched_urls: The access URLs of the other entries that the listing returned.
    """

    source: str
    member: str
    pattern: Pattern
    is_file: bool
    batches: list[FileBatch] = field(default_factory=list)
    unmatched_urls: list[PackedList[str]] = field(default_factory=list)

    @cached_property
    def files(self) -> list[tuple[PathParts, File]]:
        """The matching files, each after its path below `pattern.base`. This decodes every batch."""
        return [entry for batch in self.batches for entry in batch.files]

    def iter_listed_urls(self) -> Iterator[str]:
        """Yield the access URLs of all entries that the listing returned, matching or not."""
        for _, file in self.files:
            yield file.access_url
        for urls in self.unmatched_urls:
            yield from urls


@dataclass(frozen=True, slots=True)
class _ListingStep:
    position: _Position
    directory: PendingDirectory
    pattern: Pattern
    base_url: str


@dataclass(slots=True)
class _StepResult:
    member_index: int
    batches: list[tuple[_Position, FileBatch]]
    unmatched_urls: PackedList[str]
    next_steps: list[_ListingStep]

    @property
    def is_empty(self) -> bool:
        return not (self.batches or self.unmatched_urls or self.next_steps)


def match_members(
    members: Sequence[tuple[str, str]],
    skipped_prefixes: tuple[str, ...],
    options: StorageOptions | None,
    mapper: TaskMapper,
) -> list[Match]:
    """List the members of the sources.

    Args:
        members: Pairs of a source and one result of `expand_source`.
        skipped_prefixes: The URLs of directories to omit, each with a final slash.
        options: The storage options.
        mapper: Lists the remaining directories, once many media files have been found.

    Returns:
        The match of each member. It has no files if the member does not exist.
    """
    thread_count = 1 if all(is_local(source) for source, _ in members) else _REMOTE_THREAD_COUNT

    def find_base(source_and_member: tuple[str, str]) -> tuple[Pattern, File | None]:
        pattern = Pattern.parse(source_and_member[1], options)
        return pattern, find_file(pattern.base, options)

    matches: list[Match] = []
    steps = []
    for index, (pattern, base) in enumerate(map_concurrently(find_base, members, thread_count)):
        is_directory = base is not None and base.is_directory
        match = Match(*members[index], pattern, is_file=not is_directory and not pattern.parts)
        matches.append(match)
        if base and is_directory:
            steps.append(_ListingStep((index,), PendingDirectory.from_root(pattern.base), pattern, base.url))
        elif base and match.is_file:
            match.batches.extend(create_file_batches([((), base)]))

    mapper.add_source_paths(step.base_url for step in steps)
    mapper.add_source_paths(batch.directory_url for match in matches for batch in match.batches)
    list_directories = partial(_list_directories, skipped_prefixes, options, thread_count)
    batches = []
    for result in _run_steps(steps, list_directories, thread_count, mapper):
        batches += result.batches
        if result.unmatched_urls:
            matches[result.member_index].unmatched_urls.append(result.unmatched_urls)
    for position, batch in sorted(batches, key=itemgetter(0)):
        matches[position[0]].batches.append(batch)
    return matches


def _run_steps(
    first_steps: list[_ListingStep],
    list_directories: task_mapper.TaskFunction[_ListingStep, _StepResult],
    thread_count: int,
    mapper: TaskMapper,
) -> Iterator[_StepResult]:
    """List depth-first until the size of a media directory can be estimated, and then level by level."""
    stack = first_steps[::-1]
    directory_count = media_file_count = 0
    while stack:
        step_count = thread_count
        estimated_file_count = 0
        if media_file_count >= task_mapper.FILES_PER_TASK:
            step_count = len(stack)
            estimated_file_count = 1 + media_file_count // directory_count
        steps = stack[-step_count:][::-1]
        del stack[-step_count:]
        results = mapper.map_items(list_directories, steps, [estimated_file_count] * len(steps))
        if estimated_file_count:
            # On a worker that lacks a mount, its mount point is empty. Pruning would remove those rows.
            empty_indices = [index for index, result in enumerate(results) if result.is_empty]
            local_results = list_directories([steps[index] for index in empty_indices])
            for index, result in zip(empty_indices, local_results, strict=True):
                results[index] = result
        directory_count += len(results)
        for result in reversed(results):
            media_file_count += sum(batch.media_file_count for _, batch in result.batches)
            stack += reversed(result.next_steps)
        yield from results


def _list_directories(
    skipped_prefixes: tuple[str, ...],
    options: StorageOptions | None,
    thread_count: int,
    steps: Sequence[_ListingStep],
) -> Iterator[_StepResult]:
    return map_concurrently(partial(_list_directory, skipped_prefixes, options), steps, thread_count)


def _list_directory(
    skipped_prefixes: tuple[str, ...], options: StorageOptions | None, step: _ListingStep
) -> _StepResult:
    pattern = step.pattern
    unmatched_urls = []

    def should_enter(parts: PathParts) -> bool:
        is_skipped = f"{step.base_url}/{'/'.join(parts)}/" in skipped_prefixes
        return pattern.may_match_below(parts) and not is_skipped and not side_files.is_hidden((*parts, ""))

    def select_matches(entries: Iterable[Any]) -> Iterator[tuple[PathParts, File]]:
        for parts, file in entries:
            may_hide_matches = file.is_dangling and may_be_directory(file) and should_enter(parts)
            is_skipped = f"{file.url}/".startswith(skipped_prefixes)
            if (may_hide_matches or pattern.matches(parts)) and not is_skipped:
                yield parts, file
            else:
                unmatched_urls.append(file.access_url)

    positions = ((*step.position, index) for index in count())
    batches: list[tuple[_Position, FileBatch]] = []
    next_steps = []
    all_entries = list_directory(step.directory, options, should_enter, pattern.prefix)
    for entry_type, entries in groupby(all_entries, type):
        if entry_type is PendingDirectory:
            for directory in cast("Iterable[PendingDirectory]", entries):
                next_steps.append(_ListingStep(next(positions), directory, pattern, step.base_url))
        else:
            batches += [(next(positions), batch) for batch in create_file_batches(select_matches(entries))]
    return _StepResult(step.position[0], batches, PackedList(unmatched_urls), next_steps)


def record_source(match: Match, discovery: Discovery) -> bool:
    """Add a directory's or glob's pattern to `discovery.patterns`, or check that a single file exists.

    Args:
        match: The match of one member.
        discovery: The result so far.

    Returns:
        False if the member is a file that is both missing and excluded.

    Raises:
        NotFoundError: If it is a missing file that is not excluded.
    """
    if not match.is_file:
        base_url = normalize_url(match.pattern.base).rstrip("/")
        discovery.patterns.setdefault(base_url, []).append(match.pattern)
    elif not match.batches:
        if discovery.is_excluded(normalize_url(match.member), ()):
            return False
        origin = "" if match.member == match.source else f", a member of {redact_url(match.source)}"
        hint = get_not_found_hint(match.member)
        raise NotFoundError(f"There is no file or directory {redact_url(match.member)}{origin}.{hint}")
    return True


def validate_utf8_urls(urls: Iterable[str]) -> None:
    """Check that a manifest can store some URLs.

    Args:
        urls: The URLs.

    Raises:
        ShardmillError: If one has bytes that are not UTF-8.
    """
    for url in find_non_utf8_urls(urls):
        raise ShardmillError(f"The name of {url!r} is not UTF-8, so it cannot be recorded. Rename it.")


def may_be_directory(file: File) -> bool:
    """Check whether a dangling link could have pointed to a directory.

    Args:
        file: The link.

    Returns:
        Whether its name has neither a format nor an extension.
    """
    return detect_format(file.url) is None and side_files.has_no_extension(file.url)
