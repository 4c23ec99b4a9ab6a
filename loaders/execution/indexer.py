"""Rows by index: the same gathering and building as in a pass, on the caller's thread."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from shardmill.errors import UsageError
from shardmill.loaders.collate.builder import BatchBuilder
from shardmill.loaders.collate.finisher import StepFinisher, convert_steps
from shardmill.loaders.distributed.ranks import count_rank_cores
from shardmill.loaders.execution.components import DatasetComponents
from shardmill.loaders.execution.pass_plan import open_context
from shardmill.loaders.plan.arrays import Indices
from shardmill.loaders.plan.hashing import hash_integers
from shardmill.loaders.scan.dataset_scan import DatasetScan
from shardmill.loaders.scan.epoch_plan import derive_epoch_seed
from shardmill.loaders.shuffle_buffer.address_table import SEED_COLUMN
from shardmill.loaders.shuffle_buffer.random_access import RandomAccessReader

_MAX_READ_COUNTERS = 1 << 22
"""Rows share counters beyond this many, which only changes a row's seed more often."""


class _Stages(NamedTuple):
    scan: DatasetScan
    reader: RandomAccessReader
    builder: BatchBuilder
    finisher: StepFinisher


class RowIndexer:
    """Reads rows by index.

    A sampler does not announce its epochs, so each further read of a row gets a new seed. The first read in
    an epoch has the seed that a pass would use, and so has `dataset[i]` if it repeats the previous call.

    Args:
        components: Those of a single dataset.
    """

    def __init__(self, components: DatasetComponents) -> None:
        self._components = components
        self._stages: _Stages | None = None
        self._read_counts = np.zeros(0, np.uint32)
        self._counted_epoch: tuple[int, int] | None = None
        self._previous_indices = np.zeros(0, np.int64)

    def __reduce__(self) -> tuple[type[RowIndexer], tuple[DatasetComponents]]:
        return RowIndexer, (self._components,)

    def read(self, index: Any, is_sampled: bool = False) -> Any:
        """Return one row, or a list of rows for a slice, list or mask.

        Args:
            index: Counts the selected rows in source order. A negative one counts from the end.
            is_sampled: Whether a sampler chose the rows, so that even a repeated call gets new seeds.

        Raises:
            IndexError: If an index is out of range, or a mask has the wrong length.
            UsageError: If the dataset packs sequences.
        """
        stages = self._get_stages()
        row_count, url = stages.scan.element_count, stages.scan.source.url
        if isinstance(index, slice):
            return self._read_rows(stages, np.arange(*index.indices(row_count)), is_sampled)
        array = np.asarray(index)
        if not array.ndim:
            return self._read_rows(stages, np.array([operator.index(index)]), is_sampled)[0]
        if array.dtype != bool:
            return self._read_rows(stages, np.fromiter(map(operator.index, index), np.int64), is_sampled)
        if array.shape != (row_count,):
            raise IndexError(f"The mask has {array.size:,} values, but {url} has {row_count:,} rows.")
        return self._read_rows(stages, np.flatnonzero(array), is_sampled)

    def _get_stages(self) -> _Stages:
        components = self._components
        [scan] = scans = components.planner.scans
        if not scan.policy.elements_are_rows:
            raise UsageError(
                "Packed sequences differ from epoch to epoch, so they have no index. Leave out pack=."
            )
        if self._stages is None or self._stages.scan is not scan:
            # An index names one row, so no other can replace it.
            builder, finisher = components.create_stages(scans, outputs_rows=True, skips_failures=False)
            # The caller only waits, so a second thread can hash while the first runs Python code.
            opener = partial(open_context, scans, count_rank_cores(), min_thread_count=2)
            reader = RandomAccessReader(scan, builder.create_layout(), components.options.buffer_size, opener)
            self._stages = _Stages(scan, reader, builder, finisher)
        return self._stages

    def _read_rows(self, stages: _Stages, indices: Indices, is_sampled: bool) -> list[Any]:
        row_count = stages.scan.element_count
        invalid_indices = indices[(indices < -row_count) | (indices >= row_count)]
        if invalid_indices.size:
            raise IndexError(
                f"There is no row {invalid_indices[0]:,} among the {row_count:,} of {stages.scan.source.url}."
            )
        indices = indices % max(1, row_count)
        epoch_seed = derive_epoch_seed(self._components.options.seed, 0, self._components.epochs.next_epoch)
        is_random = stages.builder.decodes_files or stages.finisher.runs_user_code
        salts = self._count_reads(indices, is_sampled) if is_random else None
        rows = [None] * len(indices)
        for offsets, gather_plan in stages.reader.load_rows(indices, epoch_seed):
            gathered = gather_plan.gather(0, len(offsets))
            if salts is not None:
                seeds = gathered[SEED_COLUMN].to_numpy() ^ salts[offsets]
                gathered = gathered.drop_columns(SEED_COLUMN).append_column(SEED_COLUMN, pa.array(seeds))
            built = replace(stages.builder.build_step(gathered), validate_views=gather_plan.validate_mappings)
            output = stages.finisher.finish(convert_steps(built), 0, len(offsets)).output
            for offset, row in zip(offsets.tolist(), output, strict=True):
                rows[offset] = row
        return rows

    def _count_reads(self, indices: Indices, is_sampled: bool) -> NDArray[np.uint64]:
        """Count a read of each row, and return the bits to flip in its seed."""
        epochs, worker = self._components.epochs, get_worker_info()
        if self._counted_epoch != (epochs.next_epoch, epochs.generation):
            self._counted_epoch = (epochs.next_epoch, epochs.generation)
            self._read_counts = np.zeros(_MAX_READ_COUNTERS, np.uint32)  # Untouched pages take no memory.
            self._previous_indices = indices[:0]
        counters = indices % _MAX_READ_COUNTERS
        if is_sampled or worker or not np.array_equal(indices, self._previous_indices):
            self._read_counts[counters] += 1
        self._previous_indices = indices
        # A new worker counts from 0 again, but PyTorch gives it a new seed.
        salts = hash_integers(self._read_counts[counters], worker.seed if worker else 0)
        return salts ^ hash_integers(np.ones(1, np.int64))
