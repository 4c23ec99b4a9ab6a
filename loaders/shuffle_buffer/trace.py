"""Find the stored rows of a step, by loading its elements with as few columns as possible."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TypedDict

from shardmill.loaders.plan.steps import Steps
from shardmill.loaders.scan.epoch_plan import EpochPlan
from shardmill.loaders.shuffle_buffer.address_table import (
    DATASET_INDEX_COLUMN,
    TRACKED_INDEX_COLUMN,
    TableLayout,
)
from shardmill.loaders.shuffle_buffer.epoch_stream import EpochStream
from shardmill.loaders.sources.read_context import ReadContext


class RowOrigin(TypedDict):
    """One row of a traced step: the rank that received it, its dataset's URL, and its source's URL."""

    rank: int
    dataset: str
    row: int
    """The row's index in the dataset, before any selection."""
    source: str
    source_row: int
    """The row's one-based index among the stored rows of its source."""


def trace_step(
    plan: EpochPlan, steps: Steps, step: int, rank: int, context: ReadContext
) -> Iterator[RowOrigin]:
    """Yield the origin of each row in the batch of `rank` at `step`, excluding padding.

    Args:
        plan: The epoch to read.
        steps: The steps of all ranks.
        step: An index into `steps`.
        rank: The consumer whose batch is traced.
        context: Provides the thread pools, the cache and the counters.
    """
    positions, _ = steps.get_positions(rank, range(step, step + 1))
    positions = positions[: steps.get_valid_count(rank, step)]
    if not len(positions):
        return
    scans = [scan.with_tracing() for scan in plan.scans]
    policy = scans[0].policy
    layout = TableLayout(policy, policy.get_tracing_columns(), is_tracked=True)
    stream = EpochStream(replace(plan, scans=scans), layout, context)
    gather_plan = stream.load_elements(stream.locate(positions))
    if gather_plan.has_bins:
        gather_plan = gather_plan.expand_bins([steps.get_row_slice(rank, step)] * len(positions))
    tracking = gather_plan.gather_tracking_columns(gather_plan.slots, gather_plan.element_indices)
    gather = partial(gather_plan.gather, 0, len(positions))
    offsets, row_indices = policy.trace_rows(tracking[TRACKED_INDEX_COLUMN], gather)
    dataset_indices = tracking[DATASET_INDEX_COLUMN][offsets]
    for dataset_index, row_index in zip(dataset_indices.tolist(), row_indices.tolist(), strict=True):
        source = scans[dataset_index].source
        source_url, source_index = source.get_row_origin(row_index)
        yield RowOrigin(
            rank=rank, dataset=source.url, row=row_index, source=source_url, source_row=source_index + 1
        )
