"""`StreamingDataset`: one dataset, or a directory of Parquet files, on disk or in object storage."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

import pyarrow as pa
import pyarrow.compute as pc
from torch.utils.data import IterableDataset

from shardmill.errors import UsageError
from shardmill.format.types import format_type
from shardmill.loaders.batching.budget import Budget
from shardmill.loaders.batching.factory import create_policy
from shardmill.loaders.batching.pack import Pack
from shardmill.loaders.distributed.count_sharing import RankRunner
from shardmill.loaders.execution.components import DatasetComponents
from shardmill.loaders.execution.indexer import RowIndexer
from shardmill.loaders.execution.preparation import prepare_scans
from shardmill.loaders.execution.row_iterator import RowIterator
from shardmill.loaders.options import DatasetKeywords, DatasetOptions, parse_integer
from shardmill.loaders.plan.selection import Selection
from shardmill.loaders.plan.split import Split
from shardmill.loaders.scan.dataset_scan import DatasetScan, ScanOptions
from shardmill.loaders.sources.count_options import CountOptions, open_counts_dir
from shardmill.phrases import format_count
from shardmill.storage.file import StorageOptions

_EXPLICIT_OPTIONS = (
    "version",
    "columns",
    "filter",
    "split",
    "subset",
    "pack",
    "format",
    "storage_options",
    "counts_dir",
)
_MAX_PRINTED_COLUMNS = 40


class StreamingDatasetBase(IterableDataset[Any]):
    """What `StreamingDataLoader` or a plain `DataLoader` reads: a dataset or a mixture."""

    components: DatasetComponents

    def __len__(self) -> int:
        """Return the number of rows or packed sequences in an epoch, over all ranks."""
        return self.components.planner.element_count

    def __iter__(self) -> Iterator[Any]:
        """Iterate over this rank's rows of the next epoch."""
        return RowIterator(self.components)

    def __str__(self) -> str:
        """Show the row count and the columns. With a selection, that counts it, as `len` does."""
        is_packed = not self.components.planner.scans[0].policy.outputs_rows
        columns = [f"  {name}: {data_type}" for name, data_type in self.columns.items()]
        sizes = (
            f"{format_count(len(self), 'sequence' if is_packed else 'row')}, "
            f"{format_count(len(columns), 'column')}"
        )
        if len(columns) > _MAX_PRINTED_COLUMNS:
            columns[_MAX_PRINTED_COLUMNS:] = ["  ..."]
        return "\n".join([repr(self), sizes, *columns])

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self.components.epochs.next_epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, for all of the dataset's loaders and their persistent workers.

        Args:
            epoch: Counted from 0.

        Raises:
            UsageError: `epoch` is not an integer of at least 0.
        """
        self.components.epochs.broadcast_epoch(epoch)

    def prepare(
        self, scheduler: Any = None, *, budget: Budget | None = None, workers: int | None = None
    ) -> None:
        """Count the selection in parallel, and store the counts, so that no later job scans for them.

        Call it once, before the job or on one rank. After an append, it scans only the new chunks.

        Args:
            scheduler: The address of a Dask scheduler, or a `distributed.Client`. None uses local cores.
            budget: The `budget` of the loader that will read the dataset, whose batches are counted too.
            workers: The number of local processes. By default, one for each core.

        Raises:
            UsageError: An argument is invalid, or the dataset is read-only and has no `counts_dir`.

        Example:
            >>> StreamingDataset("s3://data/pile", filter=pc.field("score") > 0.3).prepare()
        """
        if budget is not None and not isinstance(budget, Budget):
            raise UsageError(f'budget is {budget!r}. Pass one such as Budget("input_ids", 16384).')
        if workers is not None and scheduler is not None:
            raise UsageError(f"workers is {workers!r}, but the scheduler has its own. Set only one of them.")
        worker_count = None if workers is None else parse_integer("workers", workers, 1)
        prepare_scans(replace(self.components.planner, budget=budget).scans, scheduler, worker_count)

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the columns that are read, before decoding, padding and transforms."""
        return self.components.create_builder(self.components.planner.scans).output_columns.schema

    @property
    def columns(self) -> dict[str, str]:
        """The name and type of each column of `schema`."""
        return {field.name: format_type(field.type) for field in self.schema}


class StreamingDataset(StreamingDatasetBase):
    """The rows of a dataset, each a dict of plain values. docs/loading.md explains every option.

    Args:
        path: A dataset, or Parquet files: a file, directory, pattern or list of those. Local, or fsspec URLs.
        format: `"parquet"`, for files whose names do not say so.
        version: A number, a tag or `"latest"`. Several ranks without a process group must set it.
        columns: The columns to read. All by default.
        filter: A pyarrow expression, such as `pc.field("score") > 0.3`.
        split: One of the splits from `Split.by`.
        subset: A fraction or a count of the rows, the same ones in every epoch.
        pack: Yields packed sequences of tokens in place of rows.
        storage_options: For fsspec.
        counts_dir: The location of `prepare`'s counts, for a read-only dataset or Parquet files.
        **options: `shuffle`, `seed`, `shuffle_buffer` and `lanes` set the order. `cache_dir` and `cache_size`
            set the cache. `decode`, `pad` and `transform` process the rows, and `on_error` and `max_skipped`
            handle those that fail. `rank` and `world_size` override torch.distributed. `batch_size`,
            `drop_last` and `equal_steps` determine the last steps of a pass.

    Raises:
        UsageError: An option is invalid, or names a column that the dataset lacks.
        NotFoundError: `path` holds no dataset and no Parquet files.

    Example:
        >>> dataset = StreamingDataset("s3://data/pile", shuffle=True, columns=["text"])
        >>> loader = StreamingDataLoader(dataset, batch_size=256)
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        *,
        version: int | str | None = None,
        columns: Sequence[str] | None = None,
        filter: pc.Expression | None = None,
        split: Split | None = None,
        subset: int | float | None = None,
        pack: Pack | None = None,
        format: Literal["parquet"] | None = None,
        storage_options: StorageOptions | None = None,
        counts_dir: str | os.PathLike[str] | None = None,
        **options: Unpack[DatasetKeywords],
    ) -> None:
        parsed = DatasetOptions.from_keywords(options, _EXPLICIT_OPTIONS)
        paths = [path] if isinstance(path, str | os.PathLike) else path
        if not paths:
            raise UsageError("path is empty. Pass at least one path.")
        if format not in (None, "parquet"):
            raise UsageError(f'format is {format!r}, but can only be "parquet".')
        selection, policy = Selection(filter, split, subset), create_policy(pack)
        scan_options = ScanOptions(
            [os.fspath(item) for item in paths],
            format,
            version,
            storage_options,
            columns,
            selection,
            policy,
            parsed.referenced_columns,
            CountOptions(open_counts_dir(counts_dir, os.fspath(paths[0]), storage_options), RankRunner()),
        )
        scan = DatasetScan(scan_options, parsed.cache_options, parsed.shuffle)
        self.components = DatasetComponents.create([scan], parsed, [parsed.transforms])
        self._indexer = RowIndexer(self.components)

    @property
    def version(self) -> int | str:
        """The version that is read, which is the same on all ranks."""
        return self.components.planner.scans[0].source.version

    @property
    def classes(self) -> list[str]:
        """The names of the class directories that it was ingested from, by their index in `cls`."""
        return list(self.components.planner.scans[0].source.classes)

    def __getitem__(self, index: int | slice | Sequence[int]) -> Any:
        """Return a row by its index in source order, or a list of rows for a slice, list or mask.

        Raises:
            IndexError: An index is out of range.
        """
        return self._indexer.read(index)

    def __getitems__(self, indices: Sequence[int]) -> Any:
        """Return the rows of one batch. A `DataLoader` calls it through `Subset`."""
        return self._indexer.read(indices, is_sampled=True)

    def __repr__(self) -> str:
        [scan] = self.components.planner.scans
        return f"StreamingDataset({scan.source.url!r}, version={self.version!r}, {scan.options.selection})"
