"""Defer the files that may still be being written to a later run. Their recorded rows stay until then."""

import posixpath
import time
from collections.abc import Iterable, Mapping, Sequence

from shardmill.discover.discovery import Discovery
from shardmill.discover.media_files.file_sets import MediaSample
from shardmill.errors import UsageError
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.listing import find_file
from shardmill.storage.urls import is_http, normalize_url
from shardmill.threads import map_concurrently


class ReadinessFilter:
    """Applies the `settle` and `marker` settings. It is picklable, so that tasks share one cutoff time.

    Args:
        settle_seconds: The minimum age of a file, or 0.
        marker: The name of the file that marks a directory as complete, or None.
        base_urls: The base directories of the sources, up to which markers are searched.
        options: The storage options.
    """

    def __init__(
        self,
        settle_seconds: float,
        marker: str | None,
        base_urls: Iterable[str],
        options: StorageOptions | None,
    ) -> None:
        self._settle_seconds = settle_seconds
        self._max_modified_time = time.time() - settle_seconds
        self._marker = marker
        self._is_enabled = bool(settle_seconds or marker)
        self._source_prefixes = tuple(f"{base_url}/" for base_url in base_urls)
        self._options = options
        self._marker_by_directory: dict[str, File | None] = {}

    def defer_unready_shards(
        self, discovery: Discovery, recorded_versions: Mapping[str, tuple[int | None, str]]
    ) -> None:
        """Move the shards that are not ready from the listing's `shards` to its `deferred`.

        Args:
            discovery: The listing.
            recorded_versions: The recorded size and change token by URL. A shard that has them is ready.

        Raises:
            UsageError: If `marker` is set, and a shard is on an HTTP server.
        """
        if not self._is_enabled:
            return
        changed_files = [
            shard.file
            for url, shard in discovery.shards.items()
            if recorded_versions.get(url) != (shard.file.size, shard.file.change_token)
        ]
        for url, reason in self._find_unready_files(changed_files).items():
            discovery.deferred[url] = reason
            del discovery.shards[url]

    def find_unready_samples(
        self, samples: Sequence[tuple[MediaSample, list[File]]], tables: Iterable[File]
    ) -> dict[str, str]:
        """Find the media samples of which a file, a referenced file or the metadata table is not ready.

        Args:
            samples: Each sample with its files.
            tables: The tables that contain their metadata rows.

        Returns:
            The reason to defer each such sample, by its URL.

        Raises:
            UsageError: If `marker` is set, and a file is on an HTTP server.
        """
        if not self._is_enabled:
            return {}
        files = list(tables)
        for sample, sample_files in samples:
            files += sample_files
            files += [
                File(reference.url, reference.access_url, modified_time=reference.modified)
                for reference in sample.references
            ]
        reason_by_url = self._find_unready_files(files)
        reason_by_sample = {}
        for sample, _ in samples:
            urls = [*sample.list_urls(), sample.metadata_url]
            reason = next(filter(None, map(reason_by_url.get, urls)), None)
            if reason:
                reason_by_sample[sample.url] = reason
        return reason_by_sample

    def _find_unready_files(self, files: Sequence[File]) -> dict[str, str]:
        """Return the reason to defer each file that is not ready, by URL."""
        if self._marker:
            self._prefetch_markers(files)
        reason_by_url = {}
        for file in files:
            if self._settle_seconds and file.modified_time > self._max_modified_time:
                reason_by_url[file.url] = "it has not settled"
            elif self._marker and not self._has_marker(file):
                reason_by_url[file.url] = f"there is no {self._marker}"
        return reason_by_url

    def _prefetch_markers(self, files: Sequence[File]) -> None:
        for file in files:
            if is_http(file.url):
                raise UsageError(
                    f"marker={self._marker!r} requires directories, but {file.url} is on a web server. "
                    "Use settle instead."
                )
        list(map_concurrently(self._find_marker, {posixpath.dirname(file.access_url) for file in files}))

    def _find_marker(self, directory: str) -> File | None:
        if directory not in self._marker_by_directory:
            self._marker_by_directory[directory] = find_file(f"{directory}/{self._marker}", self._options)
        return self._marker_by_directory[directory]

    def _has_marker(self, file: File) -> bool:
        """A marker in an ancestor must be as new as the file, or it belongs to an earlier delivery."""
        directory = posixpath.dirname(file.access_url)
        if self._find_marker(directory):
            return True
        while normalize_url(directory).startswith(self._source_prefixes):
            directory = posixpath.dirname(directory)
            marker_file = self._find_marker(directory)
            if marker_file and marker_file.modified_time >= file.modified_time:
                return True
        return False
