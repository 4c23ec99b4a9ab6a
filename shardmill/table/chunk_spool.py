"""Keep the manifest rows of unpublished chunks on the local disk, since 100 TB of data has 40 GB of them."""

import tempfile
import threading
import weakref
from array import array
from functools import partial
from itertools import pairwise

import pyarrow as pa

from shardmill.format.manifest import CHUNK_TABLE_SCHEMA
from shardmill.frames import compress_frame, decompress_frame
from shardmill.sizes import MiB
from shardmill.storage.retry import run_with_retries
from shardmill.table.chunk_entries import ChunkEntry, create_entries

MAX_MEMORY_BYTES = 32 * MiB
"""Up to this many compressed bytes, which describe some 400 GB of data, no file is created."""


class ChunkSpool:
    """An append-only, thread-safe `ChunkRowStorage`, which lives as long as any of its entries.

    Its file has no name, so it is removed even if the process is killed.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MAX_MEMORY_BYTES)  # noqa: SIM115
        self._offsets = array("q", [0])
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add_chunks(self, chunks: pa.Table) -> list[ChunkEntry]:
        """Store manifest rows.

        Args:
            chunks: Rows of `CHUNK_TABLE_SCHEMA`.

        Returns:
            An entry for each row. They do not reference `chunks`.

        Raises:
            StorageError: If the temporary directory is full, or cannot be written.
        """
        entries: list[ChunkEntry] = []
        for batch in chunks.to_batches():
            frames = [compress_frame(batch.slice(index, 1).serialize()) for index in range(len(batch))]
            append_frames = partial(self._append_frames, frames)
            first_index = run_with_retries(append_frames, "write to", "the temporary directory (TMPDIR)")
            entries += create_entries(batch, self, first_index)
        return entries

    def slice(self, offset: int, length: int) -> pa.RecordBatch:
        """Return consecutive rows.

        Args:
            offset: The index of the first row.
            length: The number of rows, which is at least 1.
        """
        with self._lock:
            offsets = self._offsets[offset : offset + length + 1]
            self._file.seek(offsets[0])
            frames = [self._file.read(stop - start) for start, stop in pairwise(offsets)]
        batches = [pa.ipc.read_record_batch(decompress_frame(frame), CHUNK_TABLE_SCHEMA) for frame in frames]
        return batches[0] if length == 1 else pa.concat_batches(batches)

    def _append_frames(self, frames: list[bytes]) -> int:
        """Return the index of the first frame."""
        with self._lock:
            first_index = len(self._offsets) - 1
            self._file.seek(self._offsets[-1])
            for frame in frames:
                self._file.write(frame)
                self._offsets.append(self._offsets[-1] + len(frame))
            self._file.flush()
            return first_index
