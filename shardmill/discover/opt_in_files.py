"""Distinguish shards from the statistics, labels and logs that are commonly stored as CSV beside data."""

from collections.abc import Collection, Mapping, Sequence

from shardmill.discover.formats import FormatName, detect_format, get_file_name, is_opt_in_format
from shardmill.discover.matches import Match
from shardmill.discover.shard import Shard


def find_unrequested_files(
    matches: Sequence[Match],
    shards: Mapping[str, Shard],
    side_files: Collection[str],
    requested_format: FormatName | None,
    recorded_formats: Mapping[str, FormatName | None],
) -> set[str]:
    """Find the files of formats with `InputFormat.is_opt_in` that are not data.

    Such a file is data if its format is requested, if its source ends in a suffix of the format or has a
    recorded shard of it, or if neither its source nor the dataset has shards of another format.

    Args:
        matches: The matches of all sources.
        shards: The matched files that have a format, by URL.
        side_files: The URLs of those that are already known not to be data.
        requested_format: The `format` setting.
        recorded_formats: The formats under which files were ingested before, by URL.

    Returns:
        URLs of `shards`.
    """
    unrequested_urls: set[str] = set()
    for format_name in {shard.format for shard in shards.values()}:
        if format_name == requested_format or not is_opt_in_format(format_name):
            continue
        unrequested_urls.update(url for url, shard in shards.items() if shard.format == format_name)
        is_dataset_format = requested_format is None and set(recorded_formats.values()) <= {format_name}
        for match in matches:
            data_urls = [
                file.url for _, file in match.files if file.url in shards and file.url not in side_files
            ]
            urls = [url for url in data_urls if shards[url].format == format_name]
            has_recorded_shard = any(recorded_formats.get(url) == format_name for url in data_urls)
            if detect_format(match.member) == format_name:
                unrequested_urls.difference_update(urls)
            elif has_recorded_shard or (is_dataset_format and len(urls) == len(data_urls)):
                # metadata.csv may arrive before its media files.
                unrequested_urls.difference_update(
                    url for url in urls if get_file_name(url) != "metadata.csv" or url in recorded_formats
                )
    return unrequested_urls
