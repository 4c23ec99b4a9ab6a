"""How rows are ordered, sharded and decoded: the options that a dataset and a mixture have in common."""

import operator
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, TypedDict

from shardmill.errors import UsageError, format_suggestion, validate_choice
from shardmill.format.block import BLOCK_BYTES
from shardmill.loaders.collate.pad import Pad
from shardmill.loaders.decode.columns import Decode
from shardmill.loaders.distributed.ranks import Ranks
from shardmill.loaders.sources.read_context import CacheOptions
from shardmill.sizes import parse_size
from shardmill.storage.cache_directory import get_default_cache_dir

_MINIMUM_VALUES = {"lanes": 1, "batch_size": 1, "world_size": 1, "rank": 0, "max_skipped": 0}


class DatasetKeywords(TypedDict, total=False):
    """`DatasetOptions` as keyword arguments, for editors and type checkers."""

    shuffle: bool
    seed: int
    shuffle_buffer: int | str | None
    lanes: int | None
    cache_dir: str | os.PathLike[str] | None
    cache_size: int | str | None
    rank: int | None
    world_size: int | None
    batch_size: int | None
    drop_last: bool
    equal_steps: bool
    decode: Mapping[str, Decode] | None
    pad: Pad | Sequence[Pad] | None
    transform: Callable[[dict[str, Any]], Any] | None
    dataset_column: str | None
    on_error: Literal["raise", "skip"]
    max_skipped: int | None


@dataclass(frozen=True)
class DatasetOptions:
    """The validated keyword arguments of a dataset or mixture. docs/loading.md explains each.

    Raises:
        UsageError: If a value is out of range, or only one of `rank` and `world_size` is set.
    """

    shuffle: bool = False
    seed: int = 0
    shuffle_buffer: int | str | None = None
    lanes: int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_size: int | str | None = None
    rank: int | None = None
    world_size: int | None = None
    batch_size: int | None = None
    drop_last: bool = False
    equal_steps: bool = True
    decode: Mapping[str, Decode] | None = None
    pad: Pad | Sequence[Pad] | None = None
    transform: Callable[[dict[str, Any]], Any] | None = None
    dataset_column: str | None = None
    on_error: Literal["raise", "skip"] = "raise"
    max_skipped: int | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], other_names: Sequence[str]) -> DatasetOptions:
        """Return the options for a constructor's keyword arguments.

        Args:
            keywords: The values, by option name.
            other_names: The constructor's other parameters, which an error message may suggest.

        Raises:
            UsageError: If a name is unknown, or a value is invalid.
        """
        names = [field.name for field in fields(cls)]
        for name in keywords:
            if name not in names:
                raise UsageError(
                    f'There is no option "{name}". {format_suggestion(name, [*names, *other_names])}'
                )
        return cls(**keywords)

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", parse_integer("seed", self.seed))
        validate_choice("on_error", self.on_error, ("raise", "skip"))
        for name, minimum in _MINIMUM_VALUES.items():
            if getattr(self, name) is not None:
                object.__setattr__(self, name, parse_integer(name, getattr(self, name), minimum))
        if self.ranks is None and (self.rank, self.world_size) != (None, None):
            raise UsageError(f"rank is {self.rank} and world_size is {self.world_size}. Set both or neither.")
        if self.buffer_size < BLOCK_BYTES and not isinstance(self.shuffle_buffer, str):
            warnings.warn(
                f"shuffle_buffer is {self.buffer_size:,} bytes, not rows, and less than a block. Try "
                '"256MB".',
                stacklevel=5,
            )

    @property
    def ranks(self) -> Ranks | None:
        if self.rank is None or self.world_size is None:
            return None
        return Ranks(self.rank, self.world_size)

    @property
    def buffer_size(self) -> int:
        """With 1 MiB blocks, the default gives a batch of 256 over 80% of a full shuffle's classes."""
        return parse_size("640MiB" if self.shuffle_buffer is None else self.shuffle_buffer, "shuffle_buffer")

    @property
    def cache_options(self) -> CacheOptions:
        max_bytes = parse_size("10GB" if self.cache_size is None else self.cache_size, "cache_size")
        return CacheOptions(
            Path(self.cache_dir or get_default_cache_dir()).expanduser().absolute(), max_bytes
        )

    @property
    def pads(self) -> Sequence[Pad]:
        return [self.pad] if isinstance(self.pad, Pad) else self.pad or []

    @property
    def transforms(self) -> list[Callable[[Any], Any]]:
        return [] if self.transform is None else [self.transform]

    @property
    def referenced_columns(self) -> list[str]:
        """The names in `pad` and `decode`, any of which may be the dotted name of a field."""
        return [*(pad.column for pad in self.pads), *(self.decode or {})]


def parse_integer(name: str, value: Any, minimum: int | None = None) -> int:
    """Return an option as a plain `int`.

    Args:
        name: The option, for the error message.
        value: Any object that has `__index__`.
        minimum: The inclusive lower bound, if any.

    Raises:
        UsageError: If `value` is not an integer, or is below `minimum`.
    """
    if not hasattr(value, "__index__") or (minimum is not None and value < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise UsageError(f"{name} is {value!r}, but must be an integer{bound}.")
    return operator.index(value)
