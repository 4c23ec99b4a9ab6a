"""A directory from Hugging Face's `save_to_disk` also keeps earlier saves, and the caches of `map`."""

import posixpath
import re
from collections.abc import Mapping

from shardmill.discover.formats import get_file_name
from shardmill.discover.shard import Shard
from shardmill.discover.side_files import read_json_object

_CACHE_NAME = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")


def find_stale_arrow_files(shards: Mapping[str, Shard]) -> set[str]:
    """Find the Arrow files that `load_from_disk` would not read.

    Args:
        shards: The files that have a format, by URL.

    Returns:
        The URLs of the caches, and of the files that the `state.json` of their directory does not list.
    """
    arrow_urls = [url for url, shard in shards.items() if shard.format == "arrow"]
    stale_urls = {url for url in arrow_urls if _CACHE_NAME.fullmatch(get_file_name(url))}
    for directory in set(map(posixpath.dirname, arrow_urls)):
        state_shard = shards.get(f"{directory}/state.json")
        state = read_json_object(state_shard.file) if state_shard else None
        entries = (state or {}).get("_data_files")
        if not isinstance(entries, list):
            continue
        live_urls = {f"{directory}/{entry.get('filename')}" for entry in entries if isinstance(entry, dict)}
        stale_urls.update(
            url for url in arrow_urls if posixpath.dirname(url) == directory and url not in live_urls
        )
    return stale_urls
