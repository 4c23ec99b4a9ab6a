"""A LeRobot dataset has its frames in data/, and tables of episodes, tasks and statistics in meta/."""

from collections.abc import Mapping

from shardmill.discover.shard import Shard
from shardmill.discover.side_files import read_json_object
from shardmill.storage.listing import find_file
from shardmill.storage.urls import split_query

_INFO_KEYS = {"codebase_version", "data_path"}


def find_lerobot_metadata(shards: Mapping[str, Shard]) -> set[str]:
    """Find the metadata tables of each LeRobot dataset whose frames are listed.

    Args:
        shards: The files that have a format, by URL.

    Returns:
        The URLs of those below the dataset's meta/.
    """
    urls_by_root: dict[str, list[str]] = {}
    for url in shards:
        root_url, separator, _ = url.rpartition("/meta/")
        if separator:
            urls_by_root.setdefault(root_url, []).append(url)
    frame_roots = {url.rpartition("/data/")[0] for url in shards} if urls_by_root else set()
    metadata_urls = set()
    for root_url in frame_roots.intersection(urls_by_root):
        file = shards[urls_by_root[root_url][0]].file
        path, query = split_query(file.access_url)
        info_url = f"{path.rpartition('/meta/')[0]}/meta/info.json"
        info_file = find_file(f"{info_url}?{query}" if query else info_url, file.options)
        if info_file and _INFO_KEYS.issubset(read_json_object(info_file) or ()):
            metadata_urls.update(urls_by_root[root_url])
    return metadata_urls
