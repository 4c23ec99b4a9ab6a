"""The `csv` setting: what a CSV file does not state about itself."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class CsvOptions:
    """How to parse CSV shards and `metadata.csv`.

    Attributes:
        delimiter: The character between fields. By default, the comma, semicolon, tab or "|" in the header.
        quoting: Whether double quotes enclose fields. If false, a quote is an ordinary character.
        encoding: The name of a Python text codec.
        decimal: The decimal separator. By default ".", unless the file is ambiguous.
        skip_lines: The number of lines before the header.
        column_names: The names of the columns, for files without a header.
        text_columns: The columns to read as strings, whatever their values look like.

    Raises:
        ValueError: If a value is out of range, or `encoding` is unknown.
    """

    delimiter: str | None = None
    quoting: bool = True
    encoding: str = "utf-8"
    decimal: Literal[".", ","] | None = None
    skip_lines: int = 0
    column_names: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        delimiter = self.delimiter
        if delimiter is not None and (
            len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0'
        ):
            raise ValueError(
                f'delimiter must be one ASCII character, such as ";" or "\\t", got {delimiter!r}'
            )
        if self.skip_lines < 0:
            raise ValueError(f"skip_lines must be at least 0, got {self.skip_lines}")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(
                f"encoding must be a text codec, such as cp1252, got {self.encoding!r}"
            ) from None
