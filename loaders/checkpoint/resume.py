"""Map a saved state to a position in this job's datasets: the same ones, or a changed mixture."""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from shardmill.loaders.checkpoint.state import (
    DatasetState,
    EpochPosition,
    LoaderState,
    MixtureCursors,
    StateError,
    validate_match,
)
from shardmill.loaders.plan.cursor import Cursor
from shardmill.loaders.plan.interleave import Interleave
from shardmill.loaders.scan.dataset_scan import DatasetScan

_MAX_SELECTION_LENGTH = 300
_STRICT_ADVICE = "To change the mixture, and continue with each dataset's unread rows, pass strict=False."


def describe_scan(scan: DatasetScan, element_count: int) -> DatasetState:
    """Return the record that identifies a scan's rows in a saved state.

    Args:
        scan: One dataset, at the version that is read.
        element_count: The elements that it contributes to an epoch.
    """
    return DatasetState(
        url=scan.source.url,
        identity=scan.source.identity,
        version=scan.source.version,
        selection=str(scan.options.selection)[:_MAX_SELECTION_LENGTH],
        digest=scan.selection_counts.digest,
        seq_len=scan.policy.tokens_per_element,
        element_count=element_count,
        size=scan.element_count,
        binning=scan.policy.summary,
    )


def create_interleave(position: EpochPosition, sizes: Sequence[int], counts: Sequence[int]) -> Interleave:
    """Return the interleave of the epoch of `position`.

    Args:
        position: Provides the lane count, the buffer size and any cursors.
        sizes: The elements in one source epoch of each dataset.
        counts: The elements that each dataset contributes to an epoch.
    """
    start = position.mixture_cursors or MixtureCursors(0, list(map(Cursor, range(len(sizes)))), [])
    elapsed_epochs = position.epoch - start.epoch
    return Interleave(
        sizes,
        counts,
        position.lane_count,
        position.buffer_size,
        start.cursors,
        elapsed_epochs,
        position.is_legacy,
    )


class Resumption:
    """What a loaded position implies for each epoch's start. A partly read source epoch keeps its order.

    Args:
        loaded: The position that was restored, or None if no state was loaded.
    """

    def __init__(self, loaded: EpochPosition | None = None) -> None:
        self._loaded = loaded
        # A changed mixture starts in whichever epoch is read first, since a new trainer counts from 0.
        cursors = loaded.mixture_cursors if loaded else None
        self._is_epoch_fixed = not (
            loaded and cursors and (loaded.epoch, loaded.offset) == (cursors.epoch, 0)
        )

    def fix_epoch(self, epoch: int) -> None:
        """Record that `epoch` is being read.

        Args:
            epoch: Counted from 0.
        """
        if self._loaded and self._does_mixture_start_in(self._loaded, epoch):
            self._loaded, self._is_epoch_fixed = _move_to_epoch(self._loaded, epoch), True

    def adjust_start(
        self, start: EpochPosition, sizes: Sequence[int], counts: Sequence[int]
    ) -> EpochPosition:
        """Return `start`, the beginning of an epoch in a new job, as it is after the loaded position.

        Args:
            start: A position at offset 0, with this job's lane count and buffer size.
            sizes: The elements in one source epoch of each dataset.
            counts: The elements that each dataset contributes to an epoch.
        """
        loaded = self._loaded
        if loaded is None:
            return start
        start = replace(start, is_legacy=loaded.is_legacy and start.epoch == loaded.epoch)
        if self._does_mixture_start_in(loaded, start.epoch):
            return replace(start, mixture_cursors=_move_to_epoch(loaded, start.epoch).mixture_cursors)
        cursors = loaded.mixture_cursors
        first_unread_epoch = loaded.epoch + bool(loaded.offset)
        has_partial_epochs = cursors or any(
            count % size for size, count in zip(sizes, counts, strict=True) if size
        )
        has_other_order = (loaded.lane_count, loaded.buffer_size) != (start.lane_count, start.buffer_size)
        if has_partial_epochs and has_other_order and start.epoch >= first_unread_epoch:
            interleave = create_interleave(replace(loaded, epoch=first_unread_epoch), sizes, counts)
            removed = cursors.removed if cursors else []
            cursors = MixtureCursors(first_unread_epoch, interleave.get_cursors_at(0), removed)
        return replace(start, mixture_cursors=cursors)

    def _does_mixture_start_in(self, loaded: EpochPosition, epoch: int) -> bool:
        cursors = loaded.mixture_cursors
        return cursors is not None and (not self._is_epoch_fixed or epoch < cursors.epoch)


def _move_to_epoch(position: EpochPosition, epoch: int) -> EpochPosition:
    cursors = position.mixture_cursors and replace(position.mixture_cursors, epoch=epoch)
    return replace(position, epoch=epoch, offset=0, mixture_cursors=cursors)


def restore_same_scans(scans: Sequence[DatasetScan], saved: LoaderState) -> list[DatasetScan]:
    """Return the scans at the state's versions.

    Args:
        scans: This job's datasets, in the order of the mixture.
        saved: The parsed state.

    Raises:
        StateError: If the state is of other datasets, selections or batching policies.
    """
    if len(saved.datasets) != len(scans):
        raise StateError(
            f"Cannot resume: {len(saved.datasets)} datasets in the state, but {len(scans)} here. "
            f"{_STRICT_ADVICE}"
        )
    return list(map(_restore_scan, scans, saved.datasets, strict=True))


def validate_same_weights(saved: LoaderState, counts: list[int]) -> None:
    """Check that each dataset contributes as many elements as in the state.

    Args:
        saved: The parsed state.
        counts: The elements that each dataset contributes to an epoch.

    Raises:
        StateError: If `counts` differs from the saved counts.
    """
    saved_counts = [dataset.element_count for dataset in saved.datasets]
    if saved_counts != counts:
        raise StateError(
            f"Cannot resume: the weights are {_format_weights(saved_counts)} in the state, but "
            f"{_format_weights(counts)} here. {_STRICT_ADVICE}"
        )


def _format_weights(counts: list[int]) -> str:
    return f"{[round(count / max(1, sum(counts)), 4) for count in counts]} of {sum(counts):,} rows"


def restore_changed_scans(
    scans: Sequence[DatasetScan], saved: LoaderState
) -> tuple[list[DatasetScan], list[int | None]]:
    """Return the scans, at the state's versions where it has them, and each one's index in the state.

    Args:
        scans: This job's datasets, in the order of the mixture.
        saved: The parsed state.
    """
    saved_datasets = [*saved.datasets, *(dataset for dataset, _ in _get_removed(saved))]
    restored_scans = []
    saved_indices: list[int | None] = []
    for scan in scans:
        matches = (
            index
            for index, dataset in enumerate(saved_datasets)
            if index not in saved_indices and _has_same_rows(scan, dataset)
        )
        saved_index = next(matches, None)
        saved_indices.append(saved_index)
        restored_scans.append(
            scan if saved_index is None else _restore_scan(scan, saved_datasets[saved_index])
        )
    return restored_scans, saved_indices


def carry_cursors(
    saved: LoaderState, scans: Sequence[DatasetScan], saved_indices: Sequence[int | None]
) -> MixtureCursors:
    """Return a cursor for each result of `restore_changed_scans`. A new dataset starts at its beginning.

    Args:
        saved: The parsed state.
        scans: The restored scans.
        saved_indices: Each scan's index in the state, or None for a new dataset.
    """
    current_sizes = {index: scan.element_count for index, scan in zip(saved_indices, scans, strict=True)}
    sizes = [
        current_sizes.get(index) or dataset.size or dataset.element_count
        for index, dataset in enumerate(saved.datasets)
    ]
    counts = [dataset.element_count for dataset in saved.datasets]
    saved_cursors = create_interleave(saved.position, sizes, counts).get_cursors_at(saved.position.offset)
    entries = [*zip(saved.datasets, saved_cursors, strict=True), *_get_removed(saved)]
    new_keys = itertools.count(1 + max(cursor.key for _, cursor in entries))
    cursors = [Cursor(next(new_keys)) if index is None else entries[index][1] for index in saved_indices]
    removed = [entry for index, entry in enumerate(entries) if index not in saved_indices and entry[0].size]
    return MixtureCursors(saved.position.epoch, cursors, removed)


def _get_removed(saved: LoaderState) -> list[tuple[DatasetState, Cursor]]:
    cursors = saved.position.mixture_cursors
    return cursors.removed if cursors else []


def _has_same_rows(scan: DatasetScan, saved: DatasetState) -> bool:
    if saved.identity != scan.source.identity:
        return False
    return saved.digest == scan.with_version(saved.version).selection_counts.digest


def _restore_scan(scan: DatasetScan, saved: DatasetState) -> DatasetScan:
    source = scan.source
    descriptions = (f"{saved.url} (id {saved.identity})", f"{source.url} (id {source.identity})")
    validate_match("dataset", saved.identity, source.identity, descriptions)
    if scan.options.version not in (None, "latest"):
        validate_match("version", saved.version, source.version)
    scan = scan.with_version(saved.version)
    current = describe_scan(scan, saved.element_count)
    validate_match("selection", saved.digest, current.digest, (saved.selection, current.selection))
    validate_match("seq_len", saved.seq_len, current.seq_len)
    validate_match("grouping", saved.binning, current.binning)
    return scan
