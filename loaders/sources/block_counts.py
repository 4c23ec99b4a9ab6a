"""Count the selected rows and tokens of each block, and scan only the chunks that have no stored counts."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from shardmill.format.block import compute_checksum, compute_digest
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.plan.pruning import find_candidate_blocks
from shardmill.loaders.plan.selection import Selection
from shardmill.loaders.sources.block_scanner import BlockScanner
from shardmill.loaders.sources.chunk_layout import ChunkLayout
from shardmill.loaders.sources.count_runner import CountJob, CountRunner
from shardmill.loaders.sources.count_store import CountStore
from shardmill.loaders.sources.row_lengths import get_row_lengths
from shardmill.offsets import compute_prefix_sums, group_by_size
from shardmill.sizes import MiB
from shardmill.table.count_files import Arrays, decode_ids, encode_ids, parse_arrays, serialize_arrays
from shardmill.threads import map_concurrently

_MAX_TASK_BYTES = 4096 * MiB
_TASKS_PER_WORKER = 4
"""Several, so that workers of different speeds finish together."""

type _Mask = NDArray[np.bool_]


class _Span(NamedTuple):
    """The consecutive chunks of one task."""

    segment_index: int
    blocks: slice


def compute_selection_digest(selection: Selection, row_hashes: Indices | None = None) -> str:
    """Return the digest of the selected rows. Saved states store it, so it must not change.

    Args:
        selection: Provides the subset.
        row_hashes: A hash of each block's matching row indices, if the selection has a predicate.
    """
    hasher = xxhash.xxh3_64(b"" if row_hashes is None else row_hashes.data)
    hasher.update(repr(selection.subset).encode())
    return hasher.hexdigest()


class BlockCounter:
    """One count of one version. A part holds the counts of one segment's chunks, before any subset.

    Args:
        scanner: The source and the selection.
        token_column: A list column whose items are also counted.
        store: The stored parts.
        runner: Runs the scan.
    """

    def __init__(
        self, scanner: BlockScanner, token_column: str | None, store: CountStore, runner: CountRunner
    ) -> None:
        self._scanner, self._token_column, self._store, self._runner = scanner, token_column, store, runner
        self._layout = ChunkLayout(scanner.source)
        self._block_count = len(scanner.source.block_row_counts)

    def prepare(self) -> None:
        """Store the missing parts, and the result.

        Raises:
            UsageError: If the counts have no writable location.
        """
        part_ids = self._layout.segment_ids if self._scans_matches else []
        if not self._store.is_prepared(part_ids):
            self._store.write_index(part_ids)
            self._store.write_result(part_ids, self.compute_result(writes_parts=True))

    def compute_result(self, writes_parts: bool = False) -> bytes:
        """Return the serialized `rows` and `tokens` of each block, and the selection's `digest`.

        Args:
            writes_parts: Whether to store each segment's counts as soon as they are complete.
        """
        selection = self._scanner.selection
        matches: Arrays = {"rows": self._scanner.source.block_row_counts}
        if self._scans_matches:
            matches = self._count_matches(writes_parts)
        row_counts = selection.allocate_quotas(matches["rows"])
        token_counts = matches.get("tokens", row_counts[:0])
        if self._token_column and selection.subset is not None:
            # A block's quota depends on all match counts, so tokens are counted in a second scan.
            token_counts = np.zeros(self._block_count, np.int64)
            is_selected = row_counts > 0
            for span, counts in self._scan_spans(self._plan_spans(is_selected), is_selected, row_counts):
                token_counts[span.blocks][is_selected[span.blocks]] = counts["tokens"]
        digest = compute_selection_digest(selection, matches["hashes"] if selection.has_predicate else None)
        return serialize_arrays({"rows": row_counts, "tokens": token_counts, "digest": encode_ids([digest])})

    @property
    def _scans_matches(self) -> bool:
        return self._scanner.selection.has_predicate or self._scanner.selection.subset is None

    def _count_matches(self, writes_parts: bool) -> Arrays:
        names = ["rows", "hashes"]
        if self._token_column and self._scanner.selection.subset is None:
            names.append("tokens")
        matches = {name: np.zeros(self._block_count, np.int64) for name in names}
        is_pending = self._scanner.source.block_row_counts > 0
        new_segments = self._load_parts(matches, is_pending)
        if self._scanner.selection.filter is not None and is_pending.any():
            # One task, so that only one rank reads the statistics.
            [(_, result)] = self._runner.run_job(self._create_job([_prune_blocks], "prune"))
            is_pending &= parse_arrays(result)["may_match"].view(np.bool_)

        def finish_segment(segment_index: int) -> None:
            if writes_parts and not remaining_counts[segment_index]:
                self._write_part(segment_index, matches)

        spans = self._plan_spans(is_pending)
        remaining_counts = Counter(span.segment_index for span in spans)
        for segment_index in new_segments:
            finish_segment(segment_index)
        for span, counts in self._scan_spans(spans, is_pending, None):
            for name, values in matches.items():
                values[span.blocks][is_pending[span.blocks]] = counts[name]
            remaining_counts[span.segment_index] -= 1
            finish_segment(span.segment_index)
        return matches

    def _load_parts(self, matches: Arrays, is_pending: _Mask) -> list[int]:
        """Copy stored counts to `matches`, and clear `is_pending`. Return the segments that have no part."""
        layout = self._layout

        def copy_counts(part: Arrays, part_blocks: slice, chunks: range) -> None:
            blocks = layout.get_blocks(chunks)
            for name, values in matches.items():
                values[blocks] = part[name][part_blocks]
            is_pending[blocks] = False

        new_segments = []
        for segment_index, part in enumerate(map_concurrently(self._store.read_part, layout.segment_ids)):
            if part is None:
                new_segments.append(segment_index)
            else:
                copy_counts(part, slice(None), layout.get_segment_chunks(segment_index))
        if not new_segments:
            return []
        # A segment that was merged or edited has a new id, but it still has most of its chunks.
        replaced_ids = set(self._store.read_latest_part_ids()).difference(layout.segment_ids)
        if not replaced_ids:
            return new_segments
        chunk_indices: dict[str, int] = {}
        for chunks in map(layout.get_segment_chunks, new_segments):
            chunk_indices.update(zip(layout.get_chunk_ids(chunks), chunks, strict=True))
        for part in filter(None, map_concurrently(self._store.read_part, replaced_ids)):
            starts = compute_prefix_sums(part["block_counts"])
            for offset, chunk_id in enumerate(decode_ids(part["chunk_ids"])):
                index = chunk_indices.get(chunk_id)
                if index is not None:
                    copy_counts(part, slice(starts[offset], starts[offset + 1]), range(index, index + 1))
        return new_segments

    def _write_part(self, segment_index: int, matches: Arrays) -> None:
        layout = self._layout
        chunks = layout.get_segment_chunks(segment_index)
        part = {name: values[layout.get_blocks(chunks)] for name, values in matches.items()}
        part["chunk_ids"] = encode_ids(layout.get_chunk_ids(chunks))
        part["block_counts"] = np.diff(layout.chunk_starts[chunks.start : chunks.stop + 1])
        self._store.write_part(layout.segment_ids[segment_index], serialize_arrays(part))

    def _plan_spans(self, is_scanned: _Mask) -> list[_Span]:
        layout, block_nbytes = self._layout, self._scanner.source.block_nbytes
        target_nbytes, parallelism = _MAX_TASK_BYTES, self._runner.get_parallelism()
        if parallelism > 1:
            total_nbytes = int(block_nbytes.sum(where=is_scanned, dtype=np.int64))
            target_nbytes = min(target_nbytes, 1 + total_nbytes // (_TASKS_PER_WORKER * parallelism))
        spans = []
        for segment_index in range(len(layout.segment_ids)):
            chunks = layout.get_segment_chunks(segment_index)
            blocks = layout.get_blocks(chunks)
            byte_offsets = compute_prefix_sums(block_nbytes[blocks] * is_scanned[blocks])
            chunk_offsets = byte_offsets[layout.chunk_starts[chunks.start : chunks.stop + 1] - blocks.start]
            for group in group_by_size(np.diff(chunk_offsets).tolist(), target_nbytes):
                spans.append(_Span(segment_index, layout.get_blocks(chunks[group.start : group.stop])))
        return [span for span in spans if is_scanned[span.blocks].any()]

    def _scan_spans(
        self, spans: list[_Span], is_scanned: _Mask, quotas: Counts | None
    ) -> Iterator[tuple[_Span, Arrays]]:
        """Yield each span with the counts of its scanned blocks, in any order."""
        counts_tokens = quotas is not None or self._scanner.selection.subset is None
        token_column = self._token_column if counts_tokens else None
        tasks: list[Callable[[Any], bytes]] = []
        for _, blocks in spans:
            span_quotas = None if quotas is None else quotas[blocks]
            tasks.append(partial(_count_blocks, blocks.start, is_scanned[blocks], span_quotas, token_column))
        span_starts = [span.blocks.start for span in spans]
        job = self._create_job(tasks, token_column, span_starts, compute_checksum(is_scanned.data))
        with closing(self._runner.run_job(job)) as results:
            for index, result in results:
                yield spans[index], parse_arrays(result)

    def _create_job(self, tasks: list[Callable[[Any], bytes]], *parameters: object) -> CountJob:
        key = compute_digest([self._store.result_path, parameters])
        return CountJob(
            key, f"Counting the selected rows of {self._scanner.source.url}", self._scanner, tasks
        )


def _prune_blocks(scanner: BlockScanner) -> bytes:
    source = scanner.source
    bounds = source.iter_column_bounds(scanner.predicate_schema.names)
    may_match = find_candidate_blocks(scanner.selection.filter, source.block_row_counts, bounds)
    return serialize_arrays({"may_match": may_match.view(np.uint8)})


def _count_blocks(
    first_block: int,
    is_scanned: _Mask,
    quotas: Counts | None,
    token_column: str | None,
    scanner: BlockScanner,
) -> bytes:
    """Return each scanned block's selected row count, its token count, and a hash of its row indices."""

    def count_block(batch: pa.RecordBatch, rows: Indices) -> tuple[int, int, int]:
        token_count = get_row_lengths(batch, token_column)[rows].sum() if token_column else 0
        row_hash = compute_checksum(rows.tobytes()) >> 1 if len(rows) else 0
        return len(rows), int(token_count), row_hash

    block_indices = first_block + np.flatnonzero(is_scanned)
    if quotas is not None:
        quotas = quotas[is_scanned]
    results = scanner.map_blocks(count_block, block_indices, scanner.predicate_schema, token_column, quotas)
    row_counts, token_counts, row_hashes = np.array(results, np.int64).T
    return serialize_arrays({"rows": row_counts, "tokens": token_counts, "hashes": row_hashes})
