"""What the scale benchmark measures."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.scale.datasets import create_mixture_datasets, create_small_dataset, create_synthetic_dataset
from benchmarks.scale.deduplication import create_id_shards
from benchmarks.scale.driver import create_large_shards, create_small_shards
from benchmarks.scale.prepared import FILTER, SPLIT, create_prepared_budget, create_prepared_selection
from shardmill.loaders.plan.selection import Selection

TERABYTE = 1e12


class Cell(NamedTuple):
    """One workload, which is measured at `size` and at a tenth of it."""

    name: str
    workload: str
    """A function in this package, as MODULE:FUNCTION, which the measured process imports and calls."""
    create_data: Callable[[Path, float], None]
    """Writes the input of a size into a directory. It is not measured."""
    size: float
    unit: str = "bytes"


CELLS = [
    Cell("first-batch", "loading:read_first_batch", create_synthetic_dataset, 100 * TERABYTE),
    Cell("first-packed-batch", "loading:read_first_packed_batch", create_synthetic_dataset, 100 * TERABYTE),
    Cell(
        "prepared-filter",
        "loading:read_first_filtered_batch",
        partial(create_prepared_selection, Selection(FILTER)),
        100 * TERABYTE,
    ),
    Cell(
        "prepared-split",
        "loading:read_first_split_batch",
        partial(create_prepared_selection, Selection(split=SPLIT)),
        100 * TERABYTE,
    ),
    Cell("prepared-budget", "loading:read_first_budget_batch", create_prepared_budget, 100 * TERABYTE),
    Cell("epoch", "loading:read_epoch", create_synthetic_dataset, 10 * TERABYTE),
    Cell("excluding-filter", "loading:count_excluded_rows", create_synthetic_dataset, TERABYTE),
    Cell("scan-on-1-rank", "loading:count_filtered_rows", create_small_dataset, 10_000, "blocks"),
    Cell("scan-on-8-ranks", "loading:count_filtered_rows_on_ranks", create_small_dataset, 10_000, "blocks"),
    Cell("mixture-first-batch", "loading:read_first_mixture_batch", create_mixture_datasets, 200, "datasets"),
    Cell("mixture-epoch", "loading:read_mixture_epoch", create_mixture_datasets, 200, "datasets"),
    Cell("driver-shards", "driver:run_driver", create_small_shards, 100_000, "shards"),
    Cell("driver-bytes", "driver:run_driver", create_large_shards, 10 * TERABYTE),
    Cell("de-duplication", "deduplication:count_requests", create_id_shards, 1_000_000, "rows"),
]
