"""Distinguish shards from the files beside them: markers, checksums, notes and other datasets' files."""

import json
import posixpath
import re
from collections.abc import Collection
from itertools import compress
from typing import Any

from shardmill.discover.formats import FormatName, detect_format, get_file_name, get_format
from shardmill.discover.img2dataset import is_statistics_file
from shardmill.discover.shard import Shard
from shardmill.sizes import MiB
from shardmill.storage.download import read_range, stream_file
from shardmill.storage.file import File
from shardmill.storage.listing import PathParts
from shardmill.threads import map_concurrently

_AUXILIARY_NAME = re.compile(
    r"[._].*|(readme|licen[cs]e|notice|\w*sums)\b.*|.*\.(md|crc|md5|sha\d*|idx|log)", re.IGNORECASE
)
_TEMPORARY_NAME = re.compile(
    r".*\.(tmp|temp|part|partial|incomplete|inprogress|crdownload|_copying_|bak)|.*~", re.IGNORECASE
)
_DESCRIPTION_NAME = re.compile(
    r"(_.*|dataset_dict|(.*[-_.])?(stats|statistics|meta|metadata|infos?|index|manifest|sizes|state|schema|config"
    r"|summary))\.json",
    re.IGNORECASE,
)
_DATASET_FILE_URL = re.compile(
    r".*/(manifests/[0-9a-f]{32}\.[\w-]+\.parquet|(chunks|outlines|receipts|rejects)/[0-9a-f]{32}\.(arrow|json)"
    r"|hashes/[0-9a-f]{32}\.bin|versions/(\d{10}\.json|hint|clock))"
)
_EXTENSION = re.compile(r"\.[a-z][a-z0-9]{0,7}", re.IGNORECASE)
_CODEC_SIGNATURE = re.compile(rb"\x1f\x8b|BZh|\xfd7zXZ|.[\xb5\x2a][\x2f\x4d]", re.DOTALL)
_SIGNATURE_BYTES = 512
_MAX_DESCRIPTION_BYTES = 16 * MiB


def is_hidden(path_parts: PathParts) -> bool:
    """Check whether a file is in a directory such as `.git` or Spark's `_temporary`.

    Args:
        path_parts: Its path below the source.

    Returns:
        Whether a directory's name starts with `.` or `_`, and is not a Hive name.
    """
    return any(name.startswith((".", "_")) and "=" not in name for name in path_parts[:-1])


def is_auxiliary_file(url: str) -> bool:
    """Check for the files beside shards that a shell's `*` commonly matches too.

    Args:
        url: A path or URL.

    Returns:
        Whether it is named like a marker, a checksum or a note.
    """
    return bool(_AUXILIARY_NAME.fullmatch(get_file_name(url)))


def is_never_data(url: str) -> bool:
    """Check whether a file is ignored under all settings.

    Args:
        url: A path or URL.

    Returns:
        Whether it is an auxiliary, temporary or hidden file, or a file of a shardmill dataset.
    """
    name = get_file_name(url)
    if detect_format(url) is None and (is_auxiliary_file(url) or _TEMPORARY_NAME.fullmatch(name)):
        return True
    return name.startswith(".") or bool(_DATASET_FILE_URL.fullmatch(url))


def has_no_extension(url: str) -> bool:
    """Check for names such as those that Hive and Trino write, which may contain dots.

    Args:
        url: A path or URL.

    Returns:
        Whether its name lacks a plausible extension.
    """
    return not _EXTENSION.fullmatch(posixpath.splitext(get_file_name(url))[1])


def has_format_signature(format_name: FormatName, file: File) -> bool:
    """Read the start of a file, and check whether it can have a format.

    Args:
        format_name: The format. If it has no signature, no file matches.
        file: The file.

    Returns:
        Whether it starts with the signature of the format, or of a codec that the format allows.
    """
    input_format = get_format(format_name)
    if input_format.signature is None or file.size == 0 or file.is_dangling:
        return False
    head = bytes(read_range(file, 0, min(_SIGNATURE_BYTES, file.size or 4)))
    if input_format.is_compressible and _CODEC_SIGNATURE.match(head):
        return True
    return bool(re.match(input_format.signature, head, re.DOTALL))


def find_description_files(shards: Collection[Shard]) -> set[str]:
    """Find the JSON files that describe other files, such as `dataset_info.json`.

    Args:
        shards: The files that have a format.

    Returns:
        The URLs of those that have such a name, and contain one JSON object instead of rows.
    """
    urls = {shard.url for shard in shards}
    statistics_urls = {url for url in urls if is_statistics_file(url, urls)}
    files = [
        shard.file
        for shard in shards
        if _DESCRIPTION_NAME.fullmatch(get_file_name(shard.url)) and shard.url not in statistics_urls
    ]
    is_object = [content is not None for content in map_concurrently(read_json_object, files)]
    return statistics_urls | {file.url for file in compress(files, is_object)}


def read_json_object(file: File) -> dict[str, Any] | None:
    """Read a file that may be one JSON object.

    Args:
        file: The file.

    Returns:
        The object, or None for an array, JSON Lines, invalid JSON or a large file.
    """
    if file.size is None or file.size > _MAX_DESCRIPTION_BYTES:
        return None
    try:
        content = json.loads(b"".join(stream_file(file)).decode("utf-8-sig", "replace"))
    except ValueError, RecursionError:
        return None
    return content if isinstance(content, dict) else None
