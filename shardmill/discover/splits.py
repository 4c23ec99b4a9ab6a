"""Keep splits separate: a source that holds several would put test rows into training."""

import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache, partial
from itertools import takewhile
from typing import NamedTuple

from shardmill.discover.patterns import Pattern
from shardmill.errors import AmbiguousSourceError
from shardmill.offsets import get_common_prefix_length
from shardmill.phrases import format_list
from shardmill.storage.listing import PathParts

Split = tuple[str, ...]
"""The split words in a file's path, such as `("test",)`. It is empty if there are none."""

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT_WORD = re.compile(
    r"(trainval|devtest|train|test|val|dev|eval)(ing|id|idation|uation)?(?:set|data)?", re.IGNORECASE
)
_AMBIGUOUS_WORDS = ("val", "dev", "eval")
_STOP_WORD = re.compile(r"[a-f]+|of|data|(data)?set|split|part|shard|jsonl?|[ct]sv|parquet|tar|gz|zst")
_DEFAULT_SPLIT = ("train",)
"""Files without a split word count as training data."""
_FILE_LEVEL = -1
_MAX_PATTERN_COUNT = 8


class _ParsedName(NamedTuple):
    """The words of one path component, without stop words."""

    split_words: Split
    other_words: tuple[str, ...]

    @property
    def is_unambiguous(self) -> bool:
        """False for `dev.to`, `human_eval` or `val_Latn`, where the word may have another meaning."""
        return bool(self.split_words) and (
            not self.other_words or self.split_words[0] not in _AMBIGUOUS_WORDS
        )


@lru_cache(2**16)
def _parse_name(name: str) -> _ParsedName:
    if "=" in name:  # A Hive directory is a column, and not a split.
        return _ParsedName((), ())
    split_words = []
    other_words = []
    for word in map(str.lower, _WORD.findall(name)):
        match = _SPLIT_WORD.fullmatch(word)
        if match:
            # Unlike "val", "valid" and "validation" are unambiguous.
            split_words.append("valid" if (match[2] or "").startswith("id") else match[1])
        elif not _STOP_WORD.fullmatch(word):
            other_words.append(word)
    unambiguous_words = [word for word in split_words if word not in _AMBIGUOUS_WORDS]
    return _ParsedName(tuple(unambiguous_words or split_words), tuple(other_words))


def _parse_path(path: PathParts) -> list[tuple[int, _ParsedName]]:
    """Return the level and words of each component. All files share a level, and directories have depths."""
    return [
        (_FILE_LEVEL if depth == len(path) - 1 else depth, _parse_name(name))
        for depth, name in enumerate(path)
    ]


def _group_by_split(paths: Collection[PathParts]) -> dict[Split, list[PathParts]]:
    """An ambiguous word denotes a split only if the other names of its level suggest so."""
    if not any(_SPLIT_WORD.search(name) for path in paths for name in path):
        return {(): list(paths)}
    unambiguous_splits: dict[int, set[Split]] = defaultdict(set)
    # The split words of the names that are otherwise equal.
    name_variants: dict[tuple[int, tuple[str, ...]], set[Split]] = defaultdict(set)
    for level, name in {component for path in paths for component in _parse_path(path)}:
        name_variants[level, name.other_words].add(name.split_words)
        if name.is_unambiguous:
            unambiguous_splits[level].add(name.split_words)
    paths_by_split: dict[Split, list[PathParts]] = defaultdict(list)
    for path in paths:
        words: Split = ()
        for level, name in reversed(_parse_path(path)):
            level_splits = unambiguous_splits[level]
            # A deeper split word overrides a directory such as `unit_test`, unless its level has others.
            is_likely = (level_splits and not words) or (name.is_unambiguous and len(level_splits) > 1)
            if is_likely or not name.other_words or len(name_variants[level, name.other_words]) > 1:
                words = name.split_words + words
        split = tuple(dict.fromkeys("val" if word == "valid" else word for word in words))
        paths_by_split[split].append(path)
    return paths_by_split


def _has_several_splits(splits: Collection[Split]) -> bool:
    return len({split or _DEFAULT_SPLIT for split in splits}) > 1


def validate_single_split(source: str, base_url: str, paths: Collection[PathParts]) -> Split:
    """Check that all shards of one source belong to one split.

    Args:
        source: The source, for the message.
        base_url: Its base directory.
        paths: The paths of its shards below `base_url`.

    Returns:
        The split.

    Raises:
        AmbiguousSourceError: If there are several. The message suggests patterns for each.
    """
    paths_by_split = _group_by_split(paths)
    if not _has_several_splits(paths_by_split):
        return max(paths_by_split)
    lines = [f"{source} holds several splits. Make a dataset of each:"]
    for split, split_paths in paths_by_split.items():
        lines.append(f"  {_format_split(split)}: {_suggest_patterns(base_url, split_paths, paths)}")
    lines.append("To merge them, name them all as sources.")
    raise AmbiguousSourceError("\n".join(lines))


def validate_split_merge(
    urls: Iterable[str], recorded_urls: Collection[str], implicit_splits: Mapping[str, Split]
) -> None:
    """Log a warning if the sources merge several splits, with each other or with those of the dataset.

    Args:
        urls: The URLs of the listed shards.
        recorded_urls: Those of the dataset's shards.
        implicit_splits: The split of each listed shard, or `()` if its source names the split.

    Raises:
        AmbiguousSourceError: If a shard adds a split to the dataset, and no source names that split.
    """
    new_urls = [url for url in urls if url not in recorded_urls]
    if not new_urls:
        return
    all_urls = [*recorded_urls, *new_urls]
    directories = {url[: url.rfind("/") + 1] for url in all_urls}
    prefix_length = get_common_prefix_length([directory.split("/")[:-1] for directory in directories])
    url_by_path = {tuple(url.split("/")[prefix_length:]): url for url in all_urls}
    urls_by_split = {
        split: [url_by_path[path] for path in paths] for split, paths in _group_by_split(url_by_path).items()
    }
    recorded_splits = [
        split
        for split, split_urls in urls_by_split.items()
        if any(url in recorded_urls for url in split_urls)
    ]
    if not _has_several_splits(urls_by_split) or len(recorded_splits) == len(urls_by_split):
        return
    recorded_words = {word for split in recorded_splits for word in split or _DEFAULT_SPLIT}
    for url, split in implicit_splits.items():
        if recorded_splits and url not in recorded_urls and not recorded_words.issuperset(split):
            raise AmbiguousSourceError(
                f"{url} is of the split {_format_split(split)}, but the dataset holds "
                f"{format_list(map(_format_split, recorded_splits))}. Make a dataset of each. To merge them, "
                "name that file as a source, or use a pattern that contains the name of its split."
            )
    examples = format_list(
        f"{_format_split(split)} (such as {split_urls[0]})" for split, split_urls in urls_by_split.items()
    )
    logging.getLogger("shardmill").warning("Several splits are merged into one dataset: %s", examples)


def is_split_name(name: str) -> bool:
    """Check whether a name denotes a split and nothing else, like `val2017`.

    Args:
        name: One path component.

    Returns:
        Whether it has a split word, and no other word except stop words.
    """
    parsed_name = _parse_name(name)
    return bool(parsed_name.split_words) and not parsed_name.other_words


def has_split_name(pattern: Pattern) -> bool:
    """Check whether a source selects a split explicitly.

    Args:
        pattern: One member of the source.

    Returns:
        Whether its glob components contain a split word.
    """
    return any(_parse_name(part).split_words for part in pattern.parts)


def _format_split(split: Split) -> str:
    return " ".join(split) or "unmarked files"


def _keep_split_word(stem: str) -> str:
    match = _SPLIT_WORD.search(stem)
    return f"*{match[0]}*" if match else "*"


_GENERALIZERS: tuple[Callable[[str], str], ...] = (
    partial(re.sub, r"\d+", "*"),
    partial(re.sub, r"\d.*", "*"),
    _keep_split_word,
    str,
)
"""Functions that turn a name into a glob, in order of preference."""


def _suggest_patterns(base_url: str, split_paths: list[PathParts], all_paths: Collection[PathParts]) -> str:
    """Return a few shell-quoted globs that match exactly `split_paths`, and that are valid sources."""
    for generalize in _GENERALIZERS:
        globs = sorted({_generalize_path(path, generalize) for path in split_paths})
        if len(globs) > _MAX_PATTERN_COUNT:
            continue
        matched_paths = [list(filter(Pattern(base_url, glob).matches, all_paths)) for glob in globs]
        is_exact = set().union(*matched_paths) == set(split_paths)
        if is_exact and not any(map(_matches_several_splits, globs, matched_paths, strict=True)):
            return " ".join(shlex.quote("/".join((base_url, *glob))) for glob in globs)
    file_names = format_list(map("/".join, split_paths))
    return f"no pattern matches only these files. Move them to a separate directory: {file_names}"


def _matches_several_splits(glob: PathParts, matched_paths: list[PathParts]) -> bool:
    literal_part_count = len(list(takewhile(lambda part: not {"*", "?"} & set(part), glob)))
    return _has_several_splits(_group_by_split([path[literal_part_count:] for path in matched_paths]))


def _generalize_path(path: PathParts, generalize: Callable[[str], str]) -> PathParts:
    """A Hive directory gets a wildcard, which keeps it below the source, where it becomes a column."""
    *directories, file_name = (re.sub(r"[*?\[{]", "?", name) for name in path)
    stem, suffixes = re.split(r"(?=(?:\.[a-z]\w*){0,2}$)", file_name, maxsplit=1)
    directory_globs = [re.sub("=.*", "=*", name) if "=" in name else generalize(name) for name in directories]
    return *directory_globs, generalize(stem) + suffixes
