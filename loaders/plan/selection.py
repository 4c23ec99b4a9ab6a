"""Which rows of a dataset are read: those that match the filter and the split, and then a subset of them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.errors import UsageError
from shardmill.loaders.plan.arrays import Counts, Indices, scale_exact
from shardmill.loaders.plan.filters import evaluate_filter, find_referenced_columns
from shardmill.loaders.plan.hashing import derive_seed, generate_permutation
from shardmill.loaders.plan.split import Split
from shardmill.offsets import compute_prefix_sums


@dataclass(frozen=True)
class Selection:
    """The `filter`, `split` and `subset` options of a dataset.

    Args:
        filter: A boolean pyarrow expression.
        split: One of the splits that `Split.by` returns.
        subset: A row count, or a fraction of the matching rows.

    Raises:
        UsageError: If `split` is not a `Split`, or `subset` is out of range.
    """

    filter: pc.Expression | None = None
    split: Split | None = None
    subset: int | float | None = None

    def __post_init__(self) -> None:
        if self.split is not None and not isinstance(self.split, Split):
            raise UsageError(
                f'split is {self.split!r}. Expected one of the splits from Split.by("key", 0.9, 0.1).'
            )
        is_count = type(self.subset) is int and self.subset > 0
        is_fraction = isinstance(self.subset, float) and 0 < self.subset <= 1
        if not (self.subset is None or is_count or is_fraction):
            raise UsageError(
                f"subset is {self.subset!r}. Expected a positive row count, or a fraction in (0, 1.0]."
            )

    def __str__(self) -> str:
        options = [f"{name}={value}" for name, value in vars(self).items() if value is not None]
        return ", ".join(options) or "all rows"

    @property
    def has_predicate(self) -> bool:
        """Whether the selection depends on the rows' values."""
        return self.filter is not None or self.split is not None

    @property
    def selects_all_rows(self) -> bool:
        return not self.has_predicate and self.subset is None

    def find_predicate_columns(self, schema: pa.Schema) -> list[str]:
        """Return the columns that the filter and the split read.

        Args:
            schema: All columns of the dataset.
        """
        names = []
        if self.filter is not None:
            names += find_referenced_columns(self.filter, schema)
        if self.split:
            names.append(self.split.column)
        return list(dict.fromkeys(names))

    def select_rows(self, block_index: int, slices: Iterable[pa.RecordBatch], quota: int | None) -> Indices:
        """Return the ascending indices of a block's selected rows.

        Args:
            block_index: Seeds the choice of the subset.
            slices: The block's rows in order, with the predicate's columns.
            quota: The block's part of the subset, or None for all matching rows.
        """
        rows = np.flatnonzero(np.concatenate(list(map(self._compute_mask, slices))))
        if quota is None or quota >= len(rows):
            return rows
        permutation = generate_permutation(len(rows), derive_seed("subset", block_index))
        return np.sort(rows[permutation[:quota]])

    def allocate_quotas(self, match_counts: Counts) -> Counts:
        """Distribute the subset over the blocks, in proportion to their `match_counts`.

        Args:
            match_counts: The rows of each block that match the filter and the split.

        Returns:
            The number of rows to select from each block.

        Raises:
            UsageError: If some rows match, but fewer than `subset`.
        """
        if self.subset is None:
            return match_counts
        total = int(match_counts.sum())
        if not total:
            return match_counts
        requested = round(self.subset * total) if isinstance(self.subset, float) else self.subset
        if requested > total:
            raise UsageError(f"subset is {requested:,} rows, but only {total:,} rows are available.")
        return np.diff(scale_exact(compute_prefix_sums(match_counts), requested, total))

    def _compute_mask(self, batch: pa.RecordBatch) -> NDArray[np.bool_]:
        if self.filter is None:
            mask = np.ones(batch.num_rows, bool)
        else:
            mask = evaluate_filter(self.filter, pa.table(batch))
        if self.split:
            return mask & self.split.compute_mask(batch)
        return mask
