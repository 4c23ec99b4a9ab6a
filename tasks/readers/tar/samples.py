"""Group tar members into samples, by the WebDataset convention.

`images/0001.seg.png` is the field `seg.png` of the sample `images/0001`, and a sample's members are adjacent.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardmill.errors import BadShardError
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.decode import InvalidValueError
from shardmill.tasks.readers.shard_bytes import ShardBytes
from shardmill.tasks.readers.tar.hard_links import HardLinkResolver
from shardmill.tasks.readers.tar.members import (
    FILE,
    HARD_LINK,
    SYMBOLIC_LINK,
    TAR_BLOCK_SIZE,
    Member,
    format_member_name,
    read_members,
)

KEY_COLUMN = "__key__"
KEY_SPLIT_ADVICE = "If the keys contain dots, use --key-split last."

_ARCHIVE_METADATA = re.compile(rb"__[^/]*__($|/)|__MACOSX/")
_TOOL_DIRECTORY = re.compile(rb"(^|/)\.(git|hg|svn|ipynb_checkpoints|AppleDouble|Trash[^/]*|~tmp~)/")
_HIDDEN_FILE = re.compile(
    rb"\.[_#~].*|\.[A-Za-z][\w.+~-]*|.*[~#]|.*\.(crc|sw[a-p]|icloud|tmp|part)"
    rb"|\.+[^.]+\..+\.(?![a-z]+$)[A-Za-z0-9]{6}",  # rsync appends six random characters.
    re.DOTALL,
)
"""Dotfiles that macOS, editors and other programs create. A title such as `.38 special.txt` is data."""


@dataclass(slots=True)
class Sample:
    """The members that share a key, which become one row.

    Attributes:
        key: The members' path without the field name.
        fields: The content by lower-case field name. Decoding replaces it with the decoded value.
        members: The original members, which are quarantined if the row is rejected.
        size: The approximate memory usage in bytes.
        error: The first reason to reject the row.
        extra_values: For a media file, the values from its directory names and its metadata row.
    """

    key: bytes
    fields: dict[str, bytes | memoryview]
    members: list[Member]
    size: int = 0
    error: InvalidValueError | None = None
    extra_values: dict[str, Any] | None = None


def group_members(
    shard_bytes: ShardBytes, split_at_last_dot: bool, skipped_names: list[str]
) -> Iterator[Sample]:
    """Read a tar shard as samples.

    Args:
        shard_bytes: The shard.
        split_at_last_dot: Whether a key ends at the last dot of a base name, and not at the first.
        skipped_names: Receives the names of the members that are hidden or have no extension.

    Yields:
        The samples in order, with undecoded fields.

    Raises:
        BadShardError: If the archive is invalid, a sample is too large or its members are not adjacent, or
            no file has an extension.
    """
    find_dot = bytes.rfind if split_at_last_dot else bytes.find
    link_resolver = HardLinkResolver(shard_bytes)
    sample = None
    archive_index = 0
    seen_keys: set[bytes] = set()
    name_without_extension = b""
    for member_index, member in enumerate(read_members(shard_bytes.open())):
        name = member.name
        while name.startswith(b"./"):
            name = name[2:]
        stem_start = _find_stem_start(name)
        dot_offset = -1 if stem_start is None else find_dot(name, b".", stem_start)
        if dot_offset < 0:
            if stem_start is not None:
                name_without_extension = name_without_extension or name
            skipped_names.append(name.decode(errors="backslashreplace"))
            continue

        key = name[:dot_offset]
        if sample is None or key != sample.key or member.archive_index != archive_index:
            if sample:
                yield sample
            if member.archive_index != archive_index:
                archive_index = member.archive_index
                seen_keys = set()
            if key in seen_keys:
                raise BadShardError(
                    f"the members of the sample {format_member_name(key)} are not adjacent. "
                    "Create the archive with `tar --sort=name`."
                )
            seen_keys.add(key)
            sample = Sample(key, {}, [])
        if member.type_flag == HARD_LINK:
            member = link_resolver.resolve_link(member, member_index)
        _add_member(sample, name[dot_offset + 1 :], member)
    if sample:
        yield sample
    elif name_without_extension:
        raise BadShardError(
            f"it has no samples: {format_member_name(name_without_extension)} and its other files have no "
            "extension. Name them KEY.FIELD, as in 0001.jpg."
        )


def _find_stem_start(name: bytes) -> int | None:
    """Return the offset of the base name after any leading dots, or None if the member is hidden."""
    base_start = name.rfind(b"/") + 1
    if name.startswith(b"__") and _ARCHIVE_METADATA.match(name):
        return None
    if name.find(b".", 0, base_start) >= 0 and _TOOL_DIRECTORY.search(name):
        return None
    if not name.startswith(b".", base_start):
        return base_start
    if _HIDDEN_FILE.fullmatch(name, base_start):
        return None
    return len(name) - len(name[base_start:].lstrip(b"."))


def _add_member(sample: Sample, suffix: bytes, member: Member) -> None:
    field = suffix.decode(errors="replace").lower()
    if member.type_flag != FILE or field in sample.fields or field == KEY_COLUMN or not member.name.isascii():
        sample.error = sample.error or _find_member_error(sample, field, member)
    sample.fields[field] = member.content
    sample.members.append(member)
    sample.size += len(member.content) + TAR_BLOCK_SIZE
    if sample.size > limits.MAX_SAMPLE_BYTES:
        subject = f"the sample {format_member_name(sample.key)}"
        raise limits.create_size_error(subject, limits.MAX_SAMPLE_BYTES, KEY_SPLIT_ADVICE)


def _find_member_error(sample: Sample, field: str, member: Member) -> InvalidValueError | None:
    name = format_member_name(member.name)
    if member.type_flag == SYMBOLIC_LINK:
        detail = f"{name} has no content. Create the archive with `tar --dereference`."
        return InvalidValueError("symbolic link", detail)
    if member.type_flag == HARD_LINK:
        detail = f"the target of {name} is not an earlier file. Create the archive again."
        return InvalidValueError("broken hard link", detail)
    if field in sample.fields or field == KEY_COLUMN:
        detail = f'{name} duplicates the field "{field}" of its sample. Remove or rename it.'
        return InvalidValueError("repeated member", detail)
    try:
        member.name.decode()
    except UnicodeDecodeError:
        return InvalidValueError("not UTF-8", f"the name {name} is not UTF-8. Rename the file.")
    return None
