"""A `pyarrow.RecordBatchReader` over one version, which other libraries can scan repeatedly."""

import io
from collections.abc import Iterator, Sequence
from typing import override

import pyarrow as pa
lazy import polars as pl

from shardmill.format.extension_numbers import standardize_batch, standardize_schema
from shardmill.format.version import Version


class VersionReader(pa.ipc.RecordBatchStreamReader):  # type: ignore[misc]
    """A stream of the rows of one version, in standard Arrow types.

    pyarrow's native code bypasses Python overrides, so a subclass needs a native reader behind it. The IPC
    stream reader is the only base class that provides one, at the cost of a copy of each batch.

    Args:
        version: The version to read.
        column_names: The columns to read.
    """

    def __init__(self, version: Version, column_names: Sequence[str]) -> None:
        self._version = version
        self._column_names = column_names
        schema = standardize_schema(version.columns.select(column_names).schema)
        super().__init__(_IpcStream(schema, _scan_batches(version, column_names)))

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Export an independent stream that starts at the first row."""
        batches = _scan_batches(self._version, self._column_names)
        reader = pa.RecordBatchReader.from_batches(self.schema, batches)
        return reader.__arrow_c_stream__(requested_schema)

    def to_polars(self) -> pl.LazyFrame:
        """Expose the version to Polars, which must be installed.

        Returns:
            A `LazyFrame` that scans the version again for each query.
        """
        schema = pl.DataFrame(self.schema.empty_table()).schema
        return pl.io.plugins.register_io_source(self._scan_frames, schema=schema)

    def _scan_frames(
        self,
        projection: list[str] | None,
        predicate: pl.Expr | None,
        row_limit: int | None,
        batch_size: int | None,
    ) -> Iterator[pl.DataFrame]:
        """Implement a Polars IO source. `row_limit` counts rows before `predicate` is applied."""
        for batch in _scan_batches(self._version, projection or self._column_names):
            frame = pl.DataFrame(batch)
            if row_limit is not None:
                frame = frame.head(row_limit)
                row_limit -= frame.height
            yield frame if predicate is None else frame.filter(predicate)
            if row_limit == 0:
                return


def _scan_batches(version: Version, column_names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    return map(standardize_batch, version.scan(column_names))


class _IpcStream(io.RawIOBase):
    """A readable file in Arrow's IPC stream format, which serializes each batch when it is requested."""

    def __init__(self, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = batches
        self._unread = memoryview(schema.serialize())

    @override
    def readable(self) -> bool:
        return True

    @override
    def read(self, size: int = -1) -> memoryview:
        """Return the next `size` bytes without a copy. The IPC reader never reads across two messages."""
        if size and not self._unread:
            batch = next(self._batches, None)
            if batch is not None:
                self._unread = memoryview(batch.serialize())
        data = self._unread[:size]
        self._unread = self._unread[size:]
        return data
