"""Packing that splits documents, so that no sequence needs padding.

A source epoch concatenates all documents in its own order, and splits that token stream into sequences. A
block's fragment consists of the sequences that start in it, which are shuffled like rows. So planning needs
only each block's token count, and only the end of the stream is dropped: less than one sequence.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple, override

import numpy as np
import pyarrow as pa

from shardmill.format.columns import Columns
from shardmill.format.values import conform_array, view_offsets
from shardmill.loaders.addressing.memory import gather_bytes, get_address
from shardmill.loaders.batching.pack import POSITION_IDS, Pack, PackingPolicy
from shardmill.loaders.batching.policy import (
    BatchingPolicy,
    ElementBlock,
    FragmentIndex,
    FragmentLoader,
    LoadContext,
    LoadedFragments,
)
from shardmill.loaders.batching.rows import BlockIndex, BlockLoader
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.sources.block_source import BlockSource
from shardmill.loaders.sources.count_store import create_count_error
from shardmill.loaders.sources.row_lengths import get_row_lengths
from shardmill.loaders.sources.selection_reader import SelectionReader
from shardmill.offsets import compute_prefix_sums

_SPAN_LENGTHS = POSITION_IDS
"""The buffered column of span lengths. It reuses the only name that no packed column can have."""


@dataclass(frozen=True)
class ConcatThenSplitPacking(PackingPolicy):
    """The policy of `Pack(split=True)`. Each element is `seq_len` consecutive tokens."""

    @property
    @override
    def token_column(self) -> str:
        return self.pack.columns[0]

    @property
    @override
    def tokens_per_element(self) -> int:
        return self.pack.seq_len

    @override
    def build_index(self, reader: SelectionReader, shuffle: bool) -> FragmentIndex:
        return _SequenceIndex(self, reader)

    def prepare_block(self, block: ElementBlock) -> ElementBlock:
        """Return the block whose tokens are packed, for a block that was read.

        Args:
            block: A block, with the order of its selected rows.

        Raises:
            UsageError: If `validate_block` rejects it.
        """
        self.validate_block(block)
        return block

    @override
    def get_buffered_columns(self, stored: Columns) -> Columns:
        """A buffered sequence is the addresses and lengths of its spans. The tokens stay in their blocks."""
        names = [*stored.schema.names, _SPAN_LENGTHS]
        return Columns(pa.schema(dict.fromkeys(names, pa.list_(pa.int64()))), dict.fromkeys(names))

    @override
    def build_output(
        self, arrays: dict[str, pa.Array], stored: Columns, bin_offsets: Indices
    ) -> dict[str, pa.Array]:
        spans = {name: lists.values.to_numpy() for name, lists in arrays.items()}
        return self._split_into_sequences(self._concatenate_spans(spans, spans[_SPAN_LENGTHS], stored))

    @override
    def describe_element(self, source: BlockSource, tracked_index: int) -> str:
        return f"{source.url}, packed sequence {tracked_index:,}"

    @override
    def get_tracing_policy(self) -> BatchingPolicy:
        return _RowIndexPacking(Pack(self.token_column, self.pack.seq_len))

    @override
    def get_tracing_columns(self) -> Columns:
        return Columns(pa.schema({self.token_column: pa.list_(pa.int64())}), {self.token_column: None})

    @override
    def trace_rows(
        self, tracked_indices: Counts, gather: Callable[[], pa.RecordBatch]
    ) -> tuple[Indices, Counts]:
        sequences = gather()
        span_starts = np.flatnonzero(sequences[POSITION_IDS].values.to_numpy() == 0)
        return span_starts // self.pack.seq_len, sequences[self.token_column].values.to_numpy()[span_starts]


@dataclass(frozen=True)
class _RowIndexPacking(ConcatThenSplitPacking):
    """The tracing policy, which replaces each token with the dataset index of its row."""

    @override
    def prepare_block(self, block: ElementBlock) -> ElementBlock:
        lengths = get_row_lengths(block.batch, self.token_column)
        row_indices = (block.first_row + block.get_stored_rows(np.arange(len(lengths)))).repeat(lengths)
        lists = pa.ListArray.from_arrays(compute_prefix_sums(lengths).astype(np.int32), row_indices)
        return ElementBlock(pa.record_batch({self.token_column: lists}), block.row_order, block.first_row)


class _SequenceIndex(BlockIndex):
    def __init__(self, policy: ConcatThenSplitPacking, reader: SelectionReader) -> None:
        super().__init__(reader)
        self._policy = policy
        self.items_per_element = policy.pack.seq_len

    @property
    @override
    def item_counts(self) -> Counts:
        return self._reader.counts.token_counts

    @override
    def create_loader(self, context: LoadContext) -> FragmentLoader:
        return _SequenceLoader(self._policy, context)


class _Documents(NamedTuple):
    """A block's non-empty documents, in iteration order."""

    addresses: list[Indices]
    """For each column, the address of each document."""
    token_starts: Indices
    """The offset of each document in the source epoch's token stream."""
    buffers: list[pa.Buffer]
    """For each column, the buffer that the addresses point into."""
    mapped_buffers: Sequence[pa.Buffer]


class _SequenceLoader(BlockLoader):
    """Loads sequences. A fragment's last sequence may extend into the following blocks."""

    def __init__(self, policy: ConcatThenSplitPacking, context: LoadContext) -> None:
        super().__init__(context)
        self._policy = policy
        stored = context.stored_columns
        self._list_types = {field.name: pa.list_(field.type.value_type) for field in stored.schema}
        self._item_sizes = [list_type.value_type.byte_width for list_type in self._list_types.values()]
        self._span_schema = policy.get_buffered_columns(stored).schema
        self._lock = threading.Lock()
        self._shared_reads: dict[int, Future[_Documents]] = {}
        """Blocks that one task has claimed, and that a second task will need."""

    def _load_fragments(self, fragments: list[int]) -> LoadedFragments:
        gaps = [index for index in range(1, len(fragments)) if fragments[index] != fragments[index - 1] + 1]
        groups = [fragments[start:stop] for start, stop in pairwise([0, *gaps, len(fragments)])]
        claimed_reads: dict[int, Future[_Documents]] = {}
        reads_by_group = [self._claim_reads(group, claimed_reads) for group in groups]
        try:
            for fragment, block in zip(claimed_reads, self._read_blocks(list(claimed_reads)), strict=True):
                claimed_reads[fragment].set_result(self._locate_documents(fragment, block))
        except BaseException as error:
            for future in claimed_reads.values():
                if not future.done():
                    future.set_exception(error)
            raise
        documents_by_group = [[future.result() for future in reads] for reads in reads_by_group]
        blocks_by_group = map(self._split_documents, groups, documents_by_group, strict=True)
        return LoadedFragments(chain.from_iterable(blocks_by_group))

    def _load_slice(self, fragment: int, elements: slice) -> LoadedFragments:
        """It shares no read with another task, since that would retain a complete block."""
        assignment = self._assignment
        start, stop = assignment.element_starts[fragment : fragment + 2].tolist()
        required_fragments = list(self._find_required_fragments([fragment]))
        if stop - start - 1 not in assignment.order.permute(stop - start, "sequences", fragment)[elements]:
            required_fragments = [fragment]  # Only the last sequence extends into other blocks.
        blocks = list(self._read_blocks(required_fragments))

        def copy_slice() -> ElementBlock:
            documents = list(map(self._locate_documents, required_fragments, blocks, strict=True))
            [sequences] = self._split_documents([fragment], documents)
            return self._copy_tokens(sequences.copy_rows(elements))

        return LoadedFragments([self._context.copy_pool.submit(copy_slice).result()])

    def _copy_tokens(self, sequences: ElementBlock) -> ElementBlock:
        """Return `sequences`, with addresses that point into a copy of only their own tokens."""
        span_lengths = sequences.batch[_SPAN_LENGTHS]
        token_counts = span_lengths.values.to_numpy()
        token_offsets = compute_prefix_sums(token_counts)[:-1]
        columns, buffers = [], []
        for name, item_size in zip(self._list_types, self._item_sizes, strict=True):
            buffer = gather_bytes(sequences.batch[name].values.to_numpy(), token_counts * item_size)
            addresses = get_address(buffer) + token_offsets * item_size
            columns.append(pa.ListArray.from_arrays(span_lengths.offsets, addresses))
            buffers.append(buffer)
        batch = pa.record_batch([*columns, span_lengths], self._span_schema)
        return sequences._replace(batch=batch, keepalive=buffers)

    def _find_required_fragments(self, fragments: list[int]) -> range:
        """Return the fragments whose blocks hold the sequences of consecutive `fragments`."""
        assignment = self._assignment
        seq_len = assignment.items_per_element
        start, stop = assignment.element_starts[[fragments[0], fragments[-1] + 1]].tolist()
        return assignment.find_fragments(start * seq_len, stop * seq_len)

    def _claim_reads(
        self, fragments: list[int], claimed_reads: dict[int, Future[_Documents]]
    ) -> list[Future[_Documents]]:
        """Return the reads that consecutive `fragments` need, and add unclaimed ones to `claimed_reads`.

        A block is read once, by the first task that needs it: its own fragment's, or the previous fragment's.
        """
        element_starts, token_starts = self._assignment.element_starts, self._assignment.item_starts
        seq_len = self._assignment.items_per_element
        required_fragments = self._find_required_fragments(fragments)
        reads = []
        with self._lock:
            for fragment in required_fragments:
                future = self._shared_reads.pop(fragment, None)
                if future is None:
                    future = claimed_reads.setdefault(fragment, Future())
                    is_at_boundary = not fragments[0] < fragment <= fragments[-1]
                    # Two tasks need a block that both starts a sequence and continues an earlier one.
                    if (
                        is_at_boundary
                        and element_starts[fragment] < element_starts[fragment + 1]
                        and token_starts[fragment] % seq_len
                    ):
                        self._shared_reads[fragment] = future
                reads.append(future)
        return reads

    def _locate_documents(self, fragment: int, block: ElementBlock) -> _Documents:
        block = self._policy.prepare_block(block)
        lengths = get_row_lengths(block.batch, self._policy.token_column)[block.row_order]
        is_non_empty = lengths > 0
        rows, lengths = block.row_order[is_non_empty], lengths[is_non_empty]
        token_offsets = compute_prefix_sums(lengths)
        start, stop = self._assignment.item_starts[fragment : fragment + 2].tolist()
        if token_offsets[-1] != stop - start:  # The spans would point outside the block.
            subject = f"tokens in block {self._assignment.fragment_ids[fragment]:,}"
            raise create_count_error(self._context.source, subject, stop - start, int(token_offsets[-1]))
        column_addresses, buffers = [], []
        mapped_buffers = block.mapped_buffers
        for (name, list_type), item_size in zip(self._list_types.items(), self._item_sizes, strict=True):
            lists = conform_array(block.batch[name], list_type)
            tokens = lists.values
            buffer = tokens.buffers()[1]
            item_offsets = tokens.offset + view_offsets(lists)[rows].astype(np.int64)
            addresses = get_address(buffer) + item_offsets * item_size
            if 2 * token_offsets[-1] < len(tokens):
                # Copy the tokens, or a few selected ones would keep the entire block in memory.
                buffer = gather_bytes(addresses, lengths.astype(np.int64) * item_size)
                addresses = get_address(buffer) + token_offsets[:-1] * item_size
                mapped_buffers = ()
            column_addresses.append(addresses)
            buffers.append(buffer)
        return _Documents(column_addresses, start + token_offsets[:-1], buffers, mapped_buffers)

    def _split_documents(self, fragments: list[int], blocks: list[_Documents]) -> Iterator[ElementBlock]:
        """Yield the sequences of each of consecutive `fragments`. They share one record batch."""
        assignment = self._assignment
        element_starts = assignment.element_starts[fragments[0] : fragments[-1] + 2].tolist()
        first_element = element_starts[0]
        document_starts = np.concatenate([block.token_starts for block in blocks])
        sequence_bounds = np.arange(first_element, element_starts[-1] + 1) * assignment.items_per_element
        # A span ends at every document boundary and at every sequence boundary.
        start, stop = document_starts.searchsorted(sequence_bounds[[0, -1]])
        span_bounds = np.sort(np.append(document_starts[start:stop], sequence_bounds), kind="stable")
        span_documents = document_starts.searchsorted(span_bounds[:-1], side="right") - 1
        offsets_in_document = span_bounds[:-1] - document_starts[span_documents]
        addresses_by_column = zip(*(block.addresses for block in blocks), strict=True)
        span_columns = [
            np.concatenate(addresses)[span_documents] + offsets_in_document * item_size
            for addresses, item_size in zip(addresses_by_column, self._item_sizes, strict=True)
        ]
        span_columns.append(np.diff(span_bounds))
        list_offsets = pa.array(span_bounds.searchsorted(sequence_bounds).astype(np.int32))
        lists = [pa.ListArray.from_arrays(list_offsets, values) for values in span_columns]
        batch = pa.record_batch(lists, self._span_schema)
        mapped_buffers = [buffer for block in blocks for buffer in block.mapped_buffers]
        for fragment, (start, stop) in zip(fragments, pairwise(element_starts), strict=True):
            row_order = assignment.order.permute(stop - start, "sequences", fragment) + (
                start - first_element
            )
            yield ElementBlock(batch, row_order, first_element, mapped_buffers, blocks)
            mapped_buffers = []  # The fragments are released together, so the first reports for all.
