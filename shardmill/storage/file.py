"""The metadata of a file, as a listing reports it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

StorageOptions = Mapping[str, Any]
"""fsspec's `storage_options`. They may hold credentials, so they are never stored or logged."""


@dataclass(slots=True, unsafe_hash=True)
class File:
    """An entry of a listing. Treat it as immutable.

    It is not frozen, because that triples the construction time, and a listing may have millions of entries.

    Attributes:
        url: The file's identity, which is safe to store and log.
        access_url: The URL to read it from, which may hold a password or a signature.
        size: The size in bytes, or None if the store does not report it.
        change_token: A value that changes whenever the content does: an ETag, a blob id or the file's
            timestamps. Empty if the store has none.
        modified_time: The modification time in seconds, on the store's clock.
        is_directory: Whether it is a directory.
        options: The storage options to read it with.
        is_dangling: Whether it is a symbolic link whose target is unreachable.
    """

    url: str
    access_url: str = field(repr=False)
    size: int | None = None
    change_token: str = ""
    modified_time: float = 0.0
    is_directory: bool = False
    options: StorageOptions | None = field(default=None, repr=False, compare=False)
    is_dangling: bool = False

    def __reduce__(self) -> tuple[type[File], tuple[Any, ...]]:
        return File, _get_field_values(self)  # The default takes several times as long.


_get_field_values = attrgetter(*(file_field.name for file_field in fields(File)))
