"""Choose the faster executor for a pass. The choice never changes a batch."""

import sys
from collections.abc import Sequence

import pyarrow as pa

from shardmill.format.types import iter_leaves
from shardmill.loaders.collate.builder import BatchBuilder
from shardmill.loaders.execution.executor import Executor, InProcessExecutor
from shardmill.loaders.execution.pass_plan import PassPlan
from shardmill.loaders.execution.subprocess_executor import SubprocessExecutor
from shardmill.loaders.scan.dataset_scan import DatasetScan
from shardmill.loaders.sources.counters import Counters
from shardmill.sizes import KiB, MiB
from shardmill.storage.urls import get_protocol

# Starting the processes takes about half a second. These amounts take several times as long to read.
_MIN_READ_BYTES = 1536 * MiB
_MIN_DECODED_BYTES = 128 * MiB
_MIN_DECODED_ROWS = 20_000

_MIN_REMOTE_CORES = 4
"""With fewer, importing a store's client again delays the first batch, and its CPU time limits the rate."""
_LONG_ROW_BYTES = 8 * KiB
_PORTABLE_PROTOCOLS = {"abfs", "abfss", "az", "file", "gcs", "gs", "hf", "http", "https", "s3", "s3a"}
"""Other file systems, such as `memory://`, may exist only in the process that registered them."""


def create_executor(plan: PassPlan, counters: Counters) -> Executor:
    """Return a `SubprocessExecutor` if that is possible and faster, or else an `InProcessExecutor`.

    Args:
        plan: The pass to read.
        counters: Receives the statistics of the pass.
    """
    scans, counts = plan.epoch.scans, plan.epoch.interleave.element_counts
    fraction = plan.element_count / max(1, sum(counts))
    epoch_counts = zip(scans, counts, strict=True)
    fractions = [fraction * count / max(1, scan.element_count) for scan, count in epoch_counts]
    if should_use_subprocesses(scans, fractions, plan.builder, plan.core_count):
        return SubprocessExecutor(plan, counters)
    return InProcessExecutor(plan, counters)


def should_use_subprocesses(
    scans: Sequence[DatasetScan], fractions: Sequence[float], builder: BatchBuilder, core_count: int
) -> bool:
    """Return whether subprocesses can, and would faster, read these fractions of each scan.

    Args:
        scans: This job's datasets, in the order of the mixture.
        fractions: How much of each scan this consumer reads, where 1 is one source epoch.
        builder: Determines the columns and decoders of the pass.
        core_count: The cores that this consumer may keep busy.
    """
    if not (sys.platform == "linux" and builder.decoders.are_builtin and all(map(_is_portable, scans))):
        return False
    return _are_subprocesses_faster(scans, fractions, builder, core_count)


def _are_subprocesses_faster(
    scans: Sequence[DatasetScan], fractions: Sequence[float], builder: BatchBuilder, core_count: int
) -> bool:
    if core_count < 2:
        return False
    sources = [(scan.source, fraction) for scan, fraction in zip(scans, fractions, strict=True)]
    nbytes = sum(fraction * source.nbytes for source, fraction in sources)
    row_count = sum(fraction * source.row_count for source, fraction in sources)
    if builder.decodes_files:
        return nbytes >= _MIN_DECODED_BYTES or row_count >= _MIN_DECODED_ROWS
    if nbytes < _MIN_READ_BYTES:
        return False
    if any(source.is_remote for source, _ in sources):
        return core_count >= _MIN_REMOTE_CORES
    # In this process, a long value is copied once, straight from its block into a Python object.
    leaf_types = {
        leaf for data_type in builder.output_columns.schema.types for _, leaf in iter_leaves(data_type)
    }
    return nbytes < _LONG_ROW_BYTES * row_count or leaf_types.isdisjoint({pa.binary(), pa.string()})


def _is_portable(scan: DatasetScan) -> bool:
    """Return whether another process can open the scan's files."""
    protocols = set(map(get_protocol, scan.options.paths))
    return protocols <= _PORTABLE_PROTOCOLS and _is_plain_data(scan.options.storage_options)


def _is_plain_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain_data, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain_data, value))
    return value is None or type(value) in (bool, bytes, float, int, str)
