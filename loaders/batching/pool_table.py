"""The pools of a binning policy: which blocks each has, and how many bins.

Pools are formed within *regions* of consecutive blocks. A region is one task of the scan, and one stored
part, so an append changes only the last. A prepared result has an entry for each pool, and none for a bin.
"""

from collections.abc import Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shardmill.errors import UsageError
from shardmill.format.block import compute_digest
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.plan.lane_assignment import get_partition_start
from shardmill.loaders.sources.block_scanner import BlockScanner
from shardmill.loaders.sources.chunk_layout import ChunkLayout
from shardmill.loaders.sources.count_runner import CountJob, CountRunner
from shardmill.loaders.sources.count_store import CountStore
from shardmill.loaders.sources.row_lengths import Lengths
from shardmill.loaders.sources.selection_reader import SelectionReader
from shardmill.offsets import compute_prefix_sums, find_interval
from shardmill.sizes import MiB
from shardmill.table.count_files import Arrays, decode_ids, encode_ids, parse_arrays, serialize_arrays

if TYPE_CHECKING:
    from shardmill.loaders.batching.binning import BinningPolicy

_TARGET_BINS_PER_POOL = 128
_MAX_POOL_BYTES = 128 * MiB
_REGION_BYTES = 4096 * MiB
"""Only one region's lengths are in a process's memory at a time."""
_CACHED_REGION_COUNT = 64


class Region(NamedTuple):
    """Consecutive blocks, within which pools are formed."""

    id: str
    """A digest of the selected rows."""
    first_block: int
    row_counts: Counts
    """The selected rows of each block from `first_block` on. The first and the last are not 0."""


class PoolTable:
    """The pools of one scan. It performs no I/O until it is used, and a pickled copy includes the result.

    Args:
        policy: Forms the bins.
        reader: Provides the source, and the counts of its selected rows.
        shuffle: Whether a pool's blocks are strided across its region.
    """

    def __init__(self, policy: BinningPolicy, reader: SelectionReader, shuffle: bool) -> None:
        self._policy, self._reader, self._shuffle = policy, reader, bool(shuffle)
        self._sizes_by_pool: dict[int, Indices] = {}
        self._sizes_by_region: dict[int, Counts] = {}

    @property
    def bin_counts(self) -> Counts:
        """The number of bins in each pool."""
        return self._result["bin_counts"]

    @property
    def pool_nbytes(self) -> Counts:
        """The size of each pool's blocks in memory."""
        return self._result["pool_nbytes"]

    def get_block_indices(self, pool_id: int) -> Indices:
        """Return the ascending indices of a pool's blocks.

        Args:
            pool_id: The pool's index in the dataset.
        """
        region_index, pools = self._locate_region(pool_id)
        start, stop = (int(self._result[name][region_index]) for name in ("region_starts", "region_stops"))
        block_indices = start + np.flatnonzero(self._reader.counts.row_counts[start:stop])
        return block_indices[
            _get_pool_slice(len(block_indices), len(pools), pool_id - pools.start, self._shuffle)
        ]

    def read_bin_sizes(self, pool_id: int) -> Indices:
        """Return the row count of each of a pool's bins. Only an epoch's last steps need them.

        Args:
            pool_id: The pool's index in the dataset.
        """
        if pool_id not in self._sizes_by_pool:
            region_index, pools = self._locate_region(pool_id)
            region_sizes = self._read_region_sizes(region_index)
            if region_sizes is None:
                block_indices = self.get_block_indices(pool_id)
                quotas = self._reader.counts.row_counts[block_indices]
                lengths = self._reader.scanner.read_lengths(block_indices, self._policy.length_column, quotas)
                sizes: Counts = _compute_bin_sizes(self._policy, lengths)
            else:
                start = int(self.bin_counts[pools.start : pool_id].sum())
                sizes = region_sizes[start : start + int(self.bin_counts[pool_id])]
            self._sizes_by_pool[pool_id] = sizes.astype(np.int64)
        return self._sizes_by_pool[pool_id]

    def prepare(self, runner: CountRunner) -> None:
        """Store the missing regions, and the result.

        Args:
            runner: Runs the scan.

        Raises:
            UsageError: If a length is invalid, or the counts have no writable location.
        """
        regions = self._plan_regions()
        part_ids = [region.id for region in regions]
        if not self.store.is_prepared(part_ids):
            self.store.write_index(part_ids)
            self.store.write_result(part_ids, self._compute_result(regions, runner, writes_parts=True))

    @cached_property
    def store(self) -> CountStore:
        """The prepared result and regions."""
        reader, policy = self._reader, self._policy
        limits = (_TARGET_BINS_PER_POOL, _MAX_POOL_BYTES, _REGION_BYTES)
        key = reader.scanner.compute_key(policy.length_column, policy.cache_key, self._shuffle, limits)
        return CountStore(reader.source, reader.count_options.store, key)

    @cached_property
    def _result(self) -> Arrays:
        runner = self._reader.count_options.runner
        return self.store.load_result(
            self._reader.scanner, lambda: self._compute_result(self._plan_regions(), runner)
        )

    @cached_property
    def _region_ids(self) -> list[str]:
        return decode_ids(self._result["region_ids"])

    @cached_property
    def _first_pools(self) -> Indices:
        return compute_prefix_sums(self._result["pool_counts"])

    def _locate_region(self, pool_id: int) -> tuple[int, range]:
        """Return the index of a pool's region, and that region's pools."""
        region_index = find_interval(self._first_pools, pool_id)
        return region_index, range(*self._first_pools[region_index : region_index + 2])

    def _read_region_sizes(self, region_index: int) -> Counts | None:
        """Return a region's bin sizes, which are in the result unless they were stored in a part."""
        start, stop = self._result["size_offsets"][region_index : region_index + 2]
        if start < stop:
            return self._result["bin_sizes"][start:stop]
        sizes = self._sizes_by_region.get(region_index)
        if sizes is None:
            part = self.store.read_part(self._region_ids[region_index])
            if part is None:
                return None
            if len(self._sizes_by_region) >= _CACHED_REGION_COUNT:
                self._sizes_by_region.clear()
            sizes = self._sizes_by_region[region_index] = part["bin_sizes"]
        return sizes

    def _plan_regions(self) -> list[Region]:
        """A region ends as soon as the size of its non-empty blocks reaches `_REGION_BYTES`."""
        source, row_counts = self._reader.source, self._reader.counts.row_counts
        layout = ChunkLayout(source)
        byte_offsets = compute_prefix_sums(source.block_nbytes * (row_counts > 0))
        regions = []
        start = 0
        while start < len(row_counts):
            stop = int(byte_offsets.searchsorted(byte_offsets[start] + _REGION_BYTES))
            block_indices = start + np.flatnonzero(row_counts[start:stop])
            if len(block_indices):
                regions.append(self._create_region(layout, int(block_indices[0]), int(block_indices[-1])))
            start = stop
        return regions

    def _create_region(self, layout: ChunkLayout, first_block: int, last_block: int) -> Region:
        first_chunk = find_interval(layout.chunk_starts, first_block)
        last_chunk = find_interval(layout.chunk_starts, last_block)
        row_counts = self._reader.counts.row_counts[first_block : last_block + 1]
        identifiers = [
            layout.get_chunk_ids(range(first_chunk, last_chunk + 1)),
            first_block - int(layout.chunk_starts[first_chunk]),
            row_counts.astype(np.int64).tobytes(),
            None if self._reader.selection.subset is None else first_block,  # It seeds the subset.
        ]
        return Region(compute_digest(identifiers), first_block, row_counts)

    def _compute_result(
        self, regions: list[Region], runner: CountRunner, writes_parts: bool = False
    ) -> bytes:
        scanner = self._reader.scanner
        tasks = [partial(_load_region, region, self._policy, self._shuffle, self.store) for region in regions]
        description = f'Grouping the rows of {scanner.source.url} by "{self._policy.length_column}"'
        job = CountJob(compute_digest(self.store.result_path), description, scanner, tasks)
        parts: list[Arrays] = [{}] * len(regions)
        with closing(runner.run_job(job)) as results:
            for index, payload in results:
                part = parse_arrays(payload)
                if writes_parts and "bin_sizes" in part:
                    self.store.write_part(regions[index].id, payload)
                    part = drop_bin_sizes(part)
                parts[index] = part
        names = ("invalid_count", "oversized_count", "max_length")
        self._validate_lengths(*(_concatenate_parts(parts, name) for name in names))
        return serialize_pools(regions, parts)

    def _validate_lengths(
        self, invalid_counts: Counts, oversized_counts: Counts, max_lengths: Lengths
    ) -> None:
        url, column = self._reader.source.url, self._policy.length_column
        if invalid_counts.any():
            raise UsageError(
                f'{url} has {invalid_counts.sum():,} rows whose "{column}" is null, NaN or negative. '
                f'Exclude them with filter=pc.field("{column}") >= 0'
            )
        if oversized_counts.any():
            self._policy.validate_oversized_rows(int(oversized_counts.sum()), float(max_lengths.max()), url)


def serialize_pools(regions: Sequence[Region], parts: Sequence[Arrays]) -> bytes:
    """Return the result that a `PoolTable` loads.

    Args:
        regions: All regions, in order.
        parts: The part of each. Its bin sizes are included, if it has them.
    """
    result = {name: _concatenate_parts(parts, name) for name in ("bin_counts", "pool_nbytes", "bin_sizes")}
    result["size_offsets"] = compute_prefix_sums([len(part.get("bin_sizes", ())) for part in parts])
    result["pool_counts"] = np.array([len(part["bin_counts"]) for part in parts], np.int64)
    result["region_ids"] = encode_ids(region.id for region in regions)
    result["region_starts"] = np.array([region.first_block for region in regions], np.int64)
    result["region_stops"] = np.array(
        [region.first_block + len(region.row_counts) for region in regions], np.int64
    )
    return serialize_arrays(result)


def _concatenate_parts(parts: Sequence[Arrays], name: str) -> Counts:
    return np.concatenate([np.zeros(0, np.int8), *(part[name] for part in parts if name in part)])


def _load_region(
    region: Region, policy: BinningPolicy, shuffle: bool, store: CountStore, scanner: BlockScanner
) -> bytes:
    """Return a region's part. It has bin sizes only if it is not stored yet."""
    part = store.read_part(region.id)
    if part is None:
        return serialize_arrays(scan_region(region, policy, shuffle, scanner))
    return serialize_arrays(drop_bin_sizes(part))


def scan_region(region: Region, policy: BinningPolicy, shuffle: bool, scanner: BlockScanner) -> Arrays:
    """Return a region's part: its pools, and the sizes of their bins.

    Args:
        region: The blocks to read.
        policy: Forms the bins.
        shuffle: Whether a pool's blocks are strided across the region.
        scanner: Reads the lengths of the selected rows.
    """
    offsets, capacity = np.flatnonzero(region.row_counts), policy.capacity
    block_indices = region.first_block + offsets
    block_nbytes = scanner.source.block_nbytes[block_indices]
    block_lengths = scanner.read_lengths(block_indices, policy.length_column, region.row_counts[offsets])
    lengths = np.concatenate(block_lengths)
    invalid_count = np.count_nonzero(~(lengths >= 0))
    pools = []
    if not invalid_count:
        full_bin_count = int(lengths.clip(max=capacity).sum(dtype=np.float64) / capacity)
        min_pool_count = -(-int(block_nbytes.sum()) // _MAX_POOL_BYTES)
        pool_count = min(len(offsets), max(full_bin_count // _TARGET_BINS_PER_POOL, min_pool_count))
        pools = [_get_pool_slice(len(offsets), pool_count, index, shuffle) for index in range(pool_count)]
    bin_sizes = [_compute_bin_sizes(policy, block_lengths[pool]) for pool in pools]
    return {
        "invalid_count": np.array([invalid_count]),
        "oversized_count": np.array([np.count_nonzero(lengths > capacity)]),
        "max_length": np.array([lengths.max()], np.float64),
        "pool_nbytes": np.array([block_nbytes[pool].sum() for pool in pools], np.int64),
        "bin_counts": np.array(list(map(len, bin_sizes)), np.int64),
        "bin_sizes": np.concatenate([np.zeros(0, np.int64), *bin_sizes]),
    }


def _compute_bin_sizes(policy: BinningPolicy, block_lengths: list[Lengths]) -> Indices:
    return np.diff(policy.assign_bins(np.concatenate(block_lengths).clip(max=policy.capacity)).offsets)


def drop_bin_sizes(part: Arrays) -> Arrays:
    """Return what the result needs of a part that is stored.

    Args:
        part: A result of `scan_region`.
    """
    return {name: values for name, values in part.items() if name != "bin_sizes"}


def _get_pool_slice(block_count: int, pool_count: int, pool_index: int, shuffle: bool) -> slice:
    """Return a pool's blocks among the non-empty blocks of its region."""
    if shuffle:
        return slice(pool_index, None, pool_count)
    return slice(*(get_partition_start(block_count, pool_count, pool_index + end) for end in (0, 1)))
