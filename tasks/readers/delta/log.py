"""List the live files of a Delta table from its log.

`deltalake` reads a local copy of the log. So every request uses shardmill's storage options and retries, on
any store, and the library opens no connection.
"""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa

from shardmill.discover.shard import Shard, get_table_prefix
from shardmill.errors import AmbiguousSourceError, needs_extra
from shardmill.format.block import compute_digest
from shardmill.format.parquet.canonical_types import canonicalize_batch
from shardmill.storage.download import stream_file
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.listing import PathParts, walk_directory
from shardmill.storage.urls import join_url, normalize_url
from shardmill.tasks.readers.delta.live_rows import LiveRows, describe_field, load_schema
from shardmill.threads import map_concurrently

_LOG_DIRECTORY = "_delta_log"
_SUPPORTED_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}
_VERSION_DIGITS = 20
_DELETION_VECTOR_NAME = re.compile(r"deletion_vector_.*\.bin")
_CHECKPOINT_NAME = re.compile(r"\d{20}\.checkpoint\.parquet")


@dataclass(frozen=True)
class DeltaTable:
    """The newest version of a Delta table, as a `Table`.

    Attributes:
        access_url: Its directory, which may contain credentials.
        options: The storage options.
    """

    access_url: str
    options: StorageOptions | None

    @property
    def url(self) -> str:
        """Its directory, without credentials."""
        return normalize_url(self.access_url)

    def list_shards(self) -> list[Shard]:
        """List the live data files.

        Returns:
            A shard for each, the oldest first.

        Raises:
            AmbiguousSourceError: If the log is invalid, or uses an unsupported feature.
            MissingExtraError: If `deltalake` is not installed.
        """
        with needs_extra("delta"):
            import deltalake

        log_files = dict(walk_directory(join_url(self.access_url, _LOG_DIRECTORY), self.options))
        with tempfile.TemporaryDirectory() as directory:
            _download_files(_select_current_log_files(log_files), Path(directory, _LOG_DIRECTORY))
            try:
                return list(self._iter_live_shards(deltalake.DeltaTable(directory), Path(directory)))
            except deltalake.exceptions.DeltaError as error:
                first_line = str(error).replace(directory, self.url).partition("\n")[0]
                raise self._create_error(first_line) from None

    def _iter_live_shards(self, table: Any, directory: Path) -> Iterator[Shard]:
        features = set(table.protocol().reader_features or ())
        unsupported_features = features - _SUPPORTED_FEATURES
        if unsupported_features:
            raise self._create_error(f"it uses the unsupported feature {min(unsupported_features)}")
        bitmap_by_path = (
            self._read_deletion_bitmaps(table, directory) if "deletionVectors" in features else {}
        )
        add_actions = pa.table(table.get_add_actions(flatten=False)).combine_chunks()
        add_actions = add_actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
        metadata = table.metadata()
        is_partitioned = bool(metadata.partition_columns)
        schema = load_schema(table)
        mapping_mode = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
        schema_digest = compute_digest([mapping_mode, *map(describe_field, schema)])
        for index, action in enumerate(add_actions.select(["path", "size_bytes"]).to_pylist()):
            path = unquote(action["path"])
            if "://" in path or path.startswith(("/", "file:")) or ".." in path.split("/"):
                raise self._create_error("it references files outside its directory, as a shallow clone does")
            size = action["size_bytes"]
            partition = _get_partition(add_actions, index) if is_partitioned else pa.record_batch({})
            deletion_bitmap = bitmap_by_path.get(path, b"")
            file_digest = compute_digest([path, size, deletion_bitmap, repr(partition.to_pylist())])
            # A schema change alters every change token. The content hash then shows which files it affects.
            change_token = compute_digest([file_digest, schema_digest])
            url = get_table_prefix(self.url) + path
            file = File(url, join_url(self.access_url, path), size, change_token, options=self.options)
            live_rows = LiveRows(schema, mapping_mode, partition, deletion_bitmap, file_digest)
            yield Shard(file, "delta", table_entry=live_rows)

    def _read_deletion_bitmaps(self, table: Any, directory: Path) -> dict[str, bytes]:
        """Return the `LiveRows.deletion_bitmap` of each file that has a deletion vector, by relative path."""
        files = walk_directory(self.access_url, self.options, lambda parts: parts != (_LOG_DIRECTORY,))
        vector_files = {parts: file for parts, file in files if _DELETION_VECTOR_NAME.fullmatch(parts[-1])}
        _download_files(vector_files, directory)
        bitmap_by_path = {}
        for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
            for file_url, live_mask in zip(batch["filepath"], batch["selection_vector"], strict=True):
                path = Path(unquote(urlsplit(file_url.as_py()).path)).relative_to(directory.resolve())
                deleted_mask = ~live_mask.values.to_numpy(zero_copy_only=False)
                bitmap_by_path[str(path)] = np.packbits(deleted_mask).tobytes()
        return bitmap_by_path

    def _create_error(self, cause: str) -> AmbiguousSourceError:
        return AmbiguousSourceError(
            f"Cannot read the Delta table {self.url}: {cause.rstrip('.')}. Write its live rows to a new "
            "directory as Parquet, and use that directory as the source."
        )


def _get_partition(add_actions: pa.Table, index: int) -> pa.RecordBatch:
    """Return the partition values of one file, as a batch of one row."""
    values = pa.concat_arrays(add_actions["partition"][index : index + 1].chunks)
    return canonicalize_batch(pa.RecordBatch.from_struct_array(values))


def _download_files(files: dict[PathParts, File], directory: Path) -> None:
    def download_file(parts: PathParts) -> None:
        path = directory.joinpath(*parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as local_file:
            local_file.writelines(stream_file(files[parts]))

    paths = [parts for parts, file in files.items() if not file.is_directory and ".." not in parts]
    list(map_concurrently(download_file, paths))


def _select_current_log_files(log_files: dict[PathParts, File]) -> dict[PathParts, File]:
    """Select the files from the last checkpoint on.

    `_last_checkpoint` is omitted: it may be newer than the listing, and is only a hint.
    """
    checkpoint_names = (parts[-1] for parts in log_files if _CHECKPOINT_NAME.fullmatch(parts[-1]))
    checkpoint_version = max(checkpoint_names, default="")[:_VERSION_DIGITS]

    def is_current(name: str) -> bool:
        version = name[:_VERSION_DIGITS]
        return name == "_sidecars" or (version.isdecimal() and version >= checkpoint_version)

    return {parts: file for parts, file in log_files.items() if is_current(parts[0])}
