"""img2dataset writes 00000.tar, a download log with its captions in 00000.parquet, and last 00000_stats.json.

Only the tar is data.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from shardmill.errors import BadShardError
from shardmill.format.parquet.footer import read_footer
from shardmill.storage.download import read_range
from shardmill.storage.file import File
from shardmill.storage.seekable import SeekableFile
from shardmill.threads import map_concurrently

_STATISTICS_SUFFIX = "_stats.json"
_NUMBERED_PARQUET_URL = re.compile(r".*/\d{5,}\.parquet")
_LOG_COLUMNS = {"key", "status"}
_IMAGE_LOG_COLUMNS = _LOG_COLUMNS | {"error_message", "original_width", "original_height"}
_CONTENT_COLUMNS = {"jpg", "png", "webp", "mp4"}
"""With `--output_format parquet`, the file also holds the downloaded content, and is data."""


def is_statistics_file(url: str, urls: Collection[str]) -> bool:
    """Check whether a file holds img2dataset's statistics.

    Args:
        url: The URL of the file.
        urls: The URLs of all files that have a format.

    Returns:
        Whether it is named after a tar among `urls`.
    """
    return url.endswith(_STATISTICS_SUFFIX) and _is_complete(url.removesuffix(_STATISTICS_SUFFIX), urls)


def find_download_logs(parquet_files: Iterable[File], urls: Collection[str]) -> set[str]:
    """Identify download logs by their columns, including those whose tar does not exist yet.

    One footer is read for a directory without tars or logs, and one for all complete shards of a directory.

    Args:
        parquet_files: The files to examine.
        urls: The URLs of all files that have a format.

    Returns:
        The URLs of the logs.
    """
    tar_directories = {posixpath.dirname(url) for url in urls if url.endswith(".tar")}
    complete_files: dict[str, list[File]] = defaultdict(list)
    incomplete_files: dict[str, list[File]] = defaultdict(list)
    for file in parquet_files:
        if _is_complete(file.url.removesuffix(".parquet"), urls):
            complete_files[posixpath.dirname(file.url)].append(file)
        elif _NUMBERED_PARQUET_URL.fullmatch(file.url):
            incomplete_files[posixpath.dirname(file.url)].append(file)
    log_urls: set[str] = set()
    for directory in complete_files.keys() | incomplete_files.keys():
        has_tars = directory in tar_directories
        log_urls |= _find_directory_logs(complete_files[directory], incomplete_files[directory], has_tars)
    return log_urls


def _is_complete(stem: str, urls: Collection[str]) -> bool:
    return f"{stem}.tar" in urls and stem + _STATISTICS_SUFFIX in urls


def _find_directory_logs(
    complete_files: Sequence[File], incomplete_files: Sequence[File], has_tars: bool
) -> set[str]:
    check_log = partial(_check_log_columns, _LOG_COLUMNS if complete_files else _IMAGE_LOG_COLUMNS)
    if not has_tars and check_log(incomplete_files[0]) is False:
        return set()
    result_by_file = dict(zip(incomplete_files, map_concurrently(check_log, incomplete_files), strict=True))
    if complete_files:
        result_by_file |= dict.fromkeys(complete_files, check_log(complete_files[0]) is not False)
    if not any(result_by_file.values()):
        return set()
    # Beside logs, an unreadable file is a log that is still being written.
    return {file.url for file, result in result_by_file.items() if result is not False}


def _check_log_columns(required_columns: set[str], file: File) -> bool | None:
    """Return whether `file` has the columns of a log, or None if its footer is invalid."""
    try:
        _, schema = read_footer(SeekableFile(file.size or 0, partial(read_range, file)))
    except BadShardError:
        return None
    return required_columns.issubset(schema.names) and _CONTENT_COLUMNS.isdisjoint(schema.names)
