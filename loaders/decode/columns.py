"""Which decoder each column has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import pyarrow as pa

from shardmill.errors import UsageError
from shardmill.format.columns import Columns, match_column_names, resolve_column_settings
from shardmill.format.types import format_type, is_list
from shardmill.loaders.decode.array import DecodeArray
from shardmill.loaders.decode.audio import DecodeAudio
from shardmill.loaders.decode.decoder import Decoder
from shardmill.loaders.decode.image import DecodeImage
from shardmill.loaders.decode.video import DecodeVideo
from shardmill.media.files import is_file_type

Decode = Decoder | Callable[[Any], Any]
"""A plain function gets each value as it is stored."""

_BUILTIN_DECODERS = (DecodeArray, DecodeAudio, DecodeImage, DecodeVideo)


@dataclass(frozen=True)
class ColumnDecoders:
    """The `decode=` option, resolved against a dataset's columns."""

    file_decoders: Mapping[str, Decode]
    """By column, for the values that are decoded one at a time."""
    list_decoders: Mapping[str, DecodeArray]
    """By column, for lists of numbers, which only have to become tensors."""
    alternatives: Mapping[str, list[str]]
    """The columns of each pattern such as "jpg;png". A row's first one also appears under that name."""
    schema: pa.Schema

    @classmethod
    def resolve(cls, patterns: Mapping[str, Decode], columns: Columns, url: str) -> ColumnDecoders:
        """Match the `decode` option to a dataset's columns.

        Args:
            patterns: The decoder of each column name or pattern.
            columns: The columns before decoding.
            url: The dataset, for messages.

        Returns:
            The decoders by column name.

        Raises:
            UsageError: If a pattern matches no column, or a decoder cannot read its column.
        """
        matches = {pattern: match_column_names(pattern, columns.element_specs) for pattern in patterns}
        columns.validate_names((pattern for pattern, names in matches.items() if not names), url)
        file_decoders, list_decoders = {}, {}
        for name, decoder in resolve_column_settings(patterns, columns.element_specs).items():
            data_type = columns.schema.field(name).type
            if isinstance(decoder, DecodeArray) and is_list(data_type) and not is_file_type(data_type):
                list_decoders[name] = decoder
            else:
                _validate_file_decoder(name, decoder, data_type)
                file_decoders[name] = decoder
        alternatives = {
            pattern: names
            for pattern, names in matches.items()
            if ";" in pattern and pattern not in columns.element_specs
        }
        for name in chain.from_iterable(alternatives.values()):
            if name in list_decoders:
                raise UsageError(f'"{name}" holds numbers, but a pattern with ";" chooses among files.')
        return cls(file_decoders, list_decoders, alternatives, columns.schema)

    @property
    def are_builtin(self) -> bool:
        """Whether no decoder is the user's code."""
        decoders = chain(self.file_decoders.values(), self.list_decoders.values())
        return all(type(decoder) in _BUILTIN_DECODERS for decoder in decoders)

    def is_decoded(self, name: str) -> bool:
        """Return whether a file decoder produces the output column `name`.

        Args:
            name: A column, or a pattern in `alternatives`.
        """
        return name in self.alternatives or name in self.file_decoders

    def get_decoder(self, name: str) -> Decode:
        """Return the file decoder of an output column. Alternatives go by their first column.

        Args:
            name: A column, or a pattern in `alternatives`.
        """
        return self.file_decoders[self._get_source_name(name)]

    def is_stacked(self, name: str) -> bool:
        """Return whether the results of an output column's file decoder make one tensor.

        Args:
            name: A column, or a pattern in `alternatives`.
        """
        decoder = self.get_decoder(name)
        return isinstance(decoder, Decoder) and decoder.stacks

    def get_pad_axis(self, name: str) -> int | None:
        """Return the axis that `Pad` fills in a decoded column, or None if it cannot be padded.

        Args:
            name: A column, or a pattern in `alternatives`.
        """
        decoder = self.get_decoder(name)
        if isinstance(decoder, Decoder) and not is_list(self.schema.field(self._get_source_name(name)).type):
            return decoder.pad_axis
        return 0

    def _get_source_name(self, name: str) -> str:
        return self.alternatives.get(name, [name])[0]


def _validate_file_decoder(name: str, decoder: Decode, data_type: pa.DataType) -> None:
    if not callable(decoder) or isinstance(decoder, type):
        raise UsageError(
            f'The decoder for "{name}" is {decoder!r}. Pass an instance such as DecodeImage(), or a function.'
        )
    if isinstance(decoder, Decoder) and not is_file_type(data_type):
        raise UsageError(f'"{name}" is {format_type(data_type)}, but {type(decoder).__name__} needs bytes.')
