"""Read and write the prepared counts of one selection and version."""

import logging
from collections.abc import Callable, Sequence

import pyarrow as pa

from shardmill.errors import CorruptionError, DatasetError, DiskFullError, StorageError, UsageError
from shardmill.loaders.plan.hashing import derive_seed
from shardmill.loaders.sources.block_scanner import BlockScanner
from shardmill.loaders.sources.block_source import BlockSource
from shardmill.storage.backends.base import BytesLike
from shardmill.storage.cache_entries import CacheKey
from shardmill.storage.store import Store
from shardmill.table.count_files import (
    COUNTS_DIRECTORY,
    LATEST_INDEX,
    Arrays,
    CountIndex,
    compute_layout_id,
    parse_arrays,
    read_count_file,
    write_count_file,
)
from shardmill.threads import map_concurrently

_log = logging.getLogger("shardmill")


class CountStore:
    """A file that is missing, unreadable or corrupt reads as None, since a scan can replace it.

    Args:
        source: The dataset version. The store does not refer to it, so it is small when pickled.
        counts_store: The `counts_dir` option. It is written to, and is read before the dataset's directory.
        key: A result of `BlockScanner.compute_key`.

    Attributes:
        result_path: Identifies the selection and the version.
    """

    def __init__(self, source: BlockSource, counts_store: Store | None, key: str) -> None:
        version = source.dataset_version
        self._url, self._directory = source.url, f"{COUNTS_DIRECTORY}/{key}"
        self._stores = [counts_store] if counts_store else []
        self._version_number, self._layout_id = 0, source.commit
        if version is not None:
            self._stores.append(version.store)
            self._version_number, self._layout_id = version.root.version, compute_layout_id(version.root)
        self.result_path = f"{self._directory}/{self._layout_id}.result"

    def load_result(self, scanner: BlockScanner, compute: Callable[[], bytes]) -> Arrays:
        """Return the result from the cache, or else the prepared one, or else a computed one.

        Args:
            scanner: Provides the cache.
            compute: Scans, and returns the serialized result.
        """

        def read_or_compute() -> BytesLike:
            return self._read_file(f"{self._layout_id}.result") or compute()

        key = CacheKey(scanner.source.identity, scanner.source.commit, derive_seed(self.result_path))
        with scanner.open_context() as context:
            return parse_arrays(context.cache.get_or_compute(key, read_or_compute))

    def read_part(self, part_id: str) -> Arrays | None:
        """Return a part, if it is stored.

        Args:
            part_id: The id of a segment or a region.
        """
        payload = self._read_file(f"{part_id}.part")
        return None if payload is None else parse_arrays(payload)

    def read_latest_part_ids(self) -> Sequence[str]:
        """Return the parts of the newest version that was prepared, if any."""
        payload = self._read_file(LATEST_INDEX)
        return [] if payload is None else CountIndex.parse(payload).part_ids

    def is_prepared(self, part_ids: Sequence[str]) -> bool:
        """Return whether the result, the index and all parts are stored and intact.

        Args:
            part_ids: The parts of this version.
        """
        file_names = [f"{self._layout_id}.result", f"{self._layout_id}.index"]
        if not all(map(self._has_file, file_names)):
            return False
        return all(map_concurrently(self._has_file, [f"{part_id}.part" for part_id in part_ids]))

    def write_index(self, part_ids: Sequence[str]) -> None:
        """Call it before the scan: it shows that the location is writable, and protects the parts from `gc`.

        Args:
            part_ids: The parts of this version.

        Raises:
            UsageError: If the counts have no writable location.
        """
        advice = "Pass counts_dir= to the dataset, here and in the jobs that read it."
        if not self._stores:
            raise UsageError(f"{self._url} is Parquet files, which have no directory for counts. {advice}")
        try:
            self._write_file(f"{self._layout_id}.index", self._serialize_index(part_ids))
        except DiskFullError:
            raise
        except (DatasetError, StorageError) as error:
            raise UsageError(
                f"Cannot store counts in {self._stores[0].url}: {error} If it is read-only, name a writable "
                f"directory. {advice}"
            ) from None

    def write_part(self, part_id: str, payload: bytes) -> None:
        """Store a part.

        Args:
            part_id: The id of a segment or a region.
            payload: A result of `serialize_arrays`.
        """
        self._write_file(f"{part_id}.part", payload)

    def write_result(self, part_ids: Sequence[str], payload: bytes) -> None:
        """Store the result, and make this version the latest unless a newer one is.

        Args:
            part_ids: The parts of this version, all of which are stored.
            payload: A result of `serialize_arrays`.
        """
        latest = self._read_file(LATEST_INDEX)
        if latest is None or CountIndex.parse(latest).version <= self._version_number:
            self._write_file(LATEST_INDEX, self._serialize_index(part_ids))
        self._write_file(f"{self._layout_id}.result", payload)

    def _serialize_index(self, part_ids: Sequence[str]) -> bytes:
        return CountIndex(self._version_number, part_ids).serialize()

    def _has_file(self, file_name: str) -> bool:
        return self._read_file(file_name) is not None

    def _read_file(self, file_name: str) -> pa.Buffer | None:
        for store in self._stores:
            try:
                return read_count_file(store, f"{self._directory}/{file_name}")
            except CorruptionError as error:
                _log.warning("%s It is ignored. dataset.prepare() replaces it.", error)
            except StorageError as error:  # Without permission to list, S3 reports a missing file as 403.
                _log.debug("No prepared counts: %s", error)
        return None

    def _write_file(self, file_name: str, payload: bytes) -> None:
        write_count_file(self._stores[0], f"{self._directory}/{file_name}", payload)


def create_count_error(source: BlockSource, subject: str, expected_count: int, count: int) -> CorruptionError:
    """Return the error for data that contradicts the counts from which the epoch was planned.

    Args:
        source: The dataset version.
        subject: What was counted, such as "tokens in block 7".
        expected_count: The count in the plan.
        count: The count in the data.
    """
    return CorruptionError(
        f"{source.url} has {count:,} {subject}, but {expected_count:,} were counted. Check that any filter "
        f"is deterministic, delete the cache and the prepared counts, and run: shardmill verify {source.url}"
    )
