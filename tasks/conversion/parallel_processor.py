"""Run the `BatchProcessor` of one shard on several cores, with exactly the outcome of one core.

Helper processes take the next batches speculatively, under the processor's current state. An outcome is used
only if it holds under the state that the earlier batches really left. Otherwise, and after any failure of a
helper, this process computes it. The state rarely changes after a shard's first batch.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from shardmill.errors import UsageError
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.conversion.batch_processor import BatchProcessor, ProcessedRows, ProcessorState
from shardmill.tasks.executors.helper_pool import HelperPool
from shardmill.tasks.readers.rows import Rows, make_columnless_batch
from shardmill.tasks.transforms.fingerprint import compute_fingerprint
from shardmill.tasks.transforms.tokens.files import Downloads, get_downloads, register_downloads


@dataclass(frozen=True)
class _HelperResult:
    processed: ProcessedRows
    row_counts: list[int]
    initial_state: ProcessorState
    final_state: ProcessorState
    seen_names: set[str]


class ParallelProcessor:
    """Transforms and validates the rows of one shard, in helper processes too once that is worthwhile.

    Args:
        create_processor: A picklable factory of the `BatchProcessor` of each process.
        settings: The settings that it uses.
        settings_fingerprint: Their fingerprint when the run began. A helper with another one is not used.

    Attributes:
        read_options: See `BatchProcessor`.
        seen_names: See `BatchProcessor`.

    Raises:
        UsageError: If a function or tokenizer that `settings` names cannot be loaded.
    """

    def __init__(
        self, create_processor: Callable[[], BatchProcessor], settings: Settings, settings_fingerprint: str
    ) -> None:
        self._processor = create_processor()
        self.read_options = replace(self._processor.read_options, defer_parsing=True)
        self.seen_names = self._processor.seen_names
        create_function = partial(
            _create_helper_function, create_processor, settings, settings_fingerprint, get_downloads()
        )
        self._pool = HelperPool[Rows, _HelperResult](create_function, __name__)
        # A custom reader may share objects and module state with the transform. Media files use threads.
        self._may_use_helpers = not settings.reader if settings.transform else bool(settings.tokenize)

    def iter_steps(self, row_stream: Iterable[Rows]) -> Generator[tuple[Rows, Callable[[], ProcessedRows]]]:
        """Schedule the rows of the shard. Closing the generator ends the helpers.

        Args:
            row_stream: The rows, which were read with `read_options`.

        Yields:
            Each `Rows`, which no transform has modified yet, and a function that returns its outcome. Call
            that once before advancing. It raises the errors of `BatchProcessor`.
        """
        with closing(self._pool.map(row_stream, self._build_argument)) as results:
            for rows, result in results:
                yield rows, partial(self._get_outcome, rows, result)

    def _build_argument(self, rows: Rows) -> tuple[Rows, ProcessorState]:
        return replace(rows, get_raw_record=_omit_raw_record), self._processor.get_state()

    def _get_outcome(self, rows: Rows, result: _HelperResult | None) -> ProcessedRows:
        if not self._may_use_helpers:
            return self._processor(rows)
        if result is None or not self._processor.is_outcome_valid(result.processed, result.initial_state):
            with self._pool.measure_work():
                return self._processor(rows)
        new_reject_count = result.final_state.reject_count - result.initial_state.reject_count
        reject_count = self._processor.get_state().reject_count + new_reject_count
        self._processor.set_state(replace(result.final_state, reject_count=reject_count))
        self.seen_names.update(result.seen_names)
        if not rows.parse_deferred:
            _restore_raw_records(result.processed, rows)
        batches = map(_restore_length, result.processed.batches, result.row_counts, strict=True)
        return replace(result.processed, batches=list(batches))


def _restore_length(batch: pa.RecordBatch, row_count: int) -> pa.RecordBatch:
    """Pickling loses the length of a batch that has no columns."""
    return batch if batch.num_columns else make_columnless_batch(row_count)


def _omit_raw_record(position: int) -> bytes:
    """Replace a reader's `get_raw_record`, whose pickle would hold a second copy of the rows."""
    return b""


def _restore_raw_records(processed: ProcessedRows, rows: Rows) -> None:
    reader_positions = {reject.position for reject in rows.rejects}
    for index, reject in enumerate(processed.rejects):
        if reject.position not in reader_positions:
            processed.rejects[index] = replace(reject, raw=rows.get_raw_record(reject.position))


def _create_helper_function(
    create_processor: Callable[[], BatchProcessor],
    settings: Settings,
    settings_fingerprint: str,
    downloads: Downloads,
) -> Callable[[tuple[Rows, ProcessorState]], _HelperResult]:
    register_downloads(downloads)
    processor = create_processor()
    if compute_fingerprint(settings) != settings_fingerprint:
        raise UsageError("The transform or tokenizer has changed since the run began.")

    def process_rows(argument: tuple[Rows, ProcessorState]) -> _HelperResult:
        rows, state = argument
        processor.set_state(state)
        processor.seen_names.clear()
        processed = processor(replace(rows, batch=_restore_length(rows.batch, len(rows.positions))))
        row_counts = [batch.num_rows for batch in processed.batches]
        return _HelperResult(processed, row_counts, state, processor.get_state(), processor.seen_names)

    return process_rows
