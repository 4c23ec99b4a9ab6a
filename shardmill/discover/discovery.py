"""The result of listing the sources, and the set of URLs that the listing covers."""

from collections.abc import Callable
from dataclasses import dataclass, field

from shardmill.discover import side_files
from shardmill.discover.media_files import grouping
from shardmill.discover.patterns import Pattern
from shardmill.discover.shard import Shard
from shardmill.storage.listing import PathParts


@dataclass
class Discovery:
    """The files that the sources match, by category.

    Attributes:
        shards: The shards by URL, in order.
        ignored: The URLs of the files that are not data.
        excluded: The URLs that the `exclude` setting matches.
        side_files: Those of `ignored` that have the suffix of a format.
        duplicate_links: Other paths to `shards`, through symbolic links.
        patterns: The patterns that were listed, by base directory.
        is_excluded: Applies the `exclude` setting to a URL and its path below the source.
        media_directories: If the sources are media files, their directories. `shards` is then empty until
            planning groups the files into sets.
        deferred: The files that are left for a later run, each with the reason.
        table_prefixes: The URL prefixes of the shards of the sources that are tables.
    """

    shards: dict[str, Shard] = field(default_factory=dict)
    ignored: set[str] = field(default_factory=set)
    excluded: set[str] = field(default_factory=set)
    side_files: set[str] = field(default_factory=set)
    duplicate_links: set[str] = field(default_factory=set)
    patterns: dict[str, list[Pattern]] = field(default_factory=dict)
    is_excluded: Callable[[str, PathParts], bool] = lambda url, parts: False
    media_directories: list[grouping.MediaDirectory] = field(default_factory=list)
    deferred: dict[str, str] = field(default_factory=dict)
    table_prefixes: tuple[str, ...] = ()

    def is_listed(self, url: str) -> bool:
        """Check whether the listing has a data file.

        Args:
            url: A shard's URL.

        Returns:
            True also for a file that is excluded, deferred, or a duplicate link.
        """
        return (
            url in self.shards or url in self.excluded or url in self.duplicate_links or url in self.deferred
        )

    def is_missing(self, url: str) -> bool:
        """Check whether a shard is absent from a location that the sources match.

        Args:
            url: A recorded shard's URL.

        Returns:
            True if a shard at `url` would have been listed, and none was.
        """
        if self.is_listed(url):
            return False
        if url in self.side_files:
            return True
        if url.startswith(self.table_prefixes):
            return not self.is_excluded(url, ())
        url_parts = url.split("/")
        for depth in range(1, len(url_parts)):
            parts = tuple(url_parts[depth:])
            for pattern in self.patterns.get("/".join(url_parts[:depth]), []):
                if pattern.matches(parts) and not (
                    side_files.is_hidden(parts) or self.is_excluded(url, parts)
                ):
                    return True
        return False

    def is_in_scope(self, url: str) -> bool:
        """Check whether the listing determines if a shard exists.

        Args:
            url: A recorded shard's URL.

        Returns:
            Whether it is listed or missing.
        """
        return self.is_listed(url) or self.is_missing(url)
