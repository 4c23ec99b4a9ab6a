"""`Mixture`: several datasets as one stream, with one order, one cache limit and one state."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, Unpack

from shardmill.errors import UsageError
from shardmill.loaders.dataset import StreamingDataset, StreamingDatasetBase
from shardmill.loaders.execution.components import DatasetComponents
from shardmill.loaders.options import DatasetKeywords, DatasetOptions, parse_integer
from shardmill.loaders.plan.proportions import Proportions
from shardmill.loaders.scan.compatibility import validate_compatible
from shardmill.loaders.scan.dataset_scan import DatasetScan
from shardmill.loaders.sources.block_source import BlockSource
from shardmill.threads import map_concurrently


class Mixture(StreamingDatasetBase):
    """Datasets with the same columns, interleaved so that their proportions hold in every step.

    Args:
        datasets: Each keeps its own version, selection, packing and transform. Packed sequences count as
            rows.
        weights: Each dataset's share of an epoch. A dataset continues where it stopped in the last epoch.
        epoch_size: The rows in an epoch, with `weights`. By default, as many as all the datasets hold.
        repeats: In place of `weights`: how often each dataset's rows come in an epoch. Once by default.
        **options: As for `StreamingDataset`. One that is not set is taken from the datasets. `transform` runs
            after a dataset's own. `dataset_column` names a column to add, with the index of each row's
            dataset.

    Raises:
        UsageError: The proportions are invalid, or the datasets differ in their columns, tokenizer or
            options.

    Example:
        >>> mixture = Mixture([web, code], weights=[0.8, 0.2], shuffle=True)
    """

    def __init__(
        self,
        datasets: Sequence[StreamingDataset],
        *,
        weights: Sequence[float] | None = None,
        epoch_size: int | None = None,
        repeats: Sequence[float] | None = None,
        **options: Unpack[DatasetKeywords],
    ) -> None:
        if not datasets or not all(isinstance(dataset, StreamingDataset) for dataset in datasets):
            raise UsageError("A mixture needs a list of StreamingDatasets.")
        if repeats is not None and (weights is not None or epoch_size is not None):
            raise UsageError("Set either repeats, or weights with an epoch_size.")
        if epoch_size is not None and weights is None:
            raise UsageError("epoch_size needs weights.")
        proportions = Proportions(
            _parse_proportions("weights", weights, len(datasets)),
            _parse_proportions("repeats", repeats, len(datasets)),
            None if epoch_size is None else parse_integer("epoch_size", epoch_size, 1),
        )
        keywords = _inherit_options(datasets, dict(options))
        parsed = DatasetOptions.from_keywords(keywords, ["weights", "epoch_size", "repeats"])
        scans = []
        sources: dict[tuple[str, str], BlockSource] = {}
        for dataset in datasets:
            [scan] = dataset.components.planner.scans
            scan_options = replace(scan.options, referenced_columns=parsed.referenced_columns)
            # Selections of one version share its manifests.
            source = sources.setdefault((scan.source.url, scan.source.commit), scan.source)
            scans.append(DatasetScan(scan_options, parsed.cache_options, parsed.shuffle, source))
        validate_compatible(scans)
        transforms = [dataset.components.options.transforms + parsed.transforms for dataset in datasets]
        self.components = DatasetComponents.create(scans, parsed, transforms, proportions.count_elements)
        # Planning visits the datasets serially, which would cost a round trip for each manifest.
        scans_by_version = {(scan.source.url, scan.source.commit): scan for scan in scans}
        list(map_concurrently(_load_manifests, scans_by_version.values()))

    def __repr__(self) -> str:
        return f"Mixture({[scan.source.url for scan in self.components.planner.scans]})"


def _load_manifests(scan: DatasetScan) -> None:
    """Read the manifests that planning needs. Counts that may require a scan are left until they are used."""
    source, token_column = scan.source, scan.policy.token_column
    if not isinstance(source.version, int):  # Parquet files have no manifests.
        return
    _ = source.block_nbytes
    has_statistics = token_column and source.get_stored_name(token_column) == token_column
    if has_statistics and scan.options.selection.selects_all_rows:
        _ = scan.selection_counts


def _parse_proportions(name: str, values: Sequence[float] | None, dataset_count: int) -> list[float] | None:
    if values is None:
        return None
    if len(values) != dataset_count or not all(0 <= value < math.inf for value in values) or not any(values):
        raise UsageError(
            f"{name} is {values}. Expected {dataset_count} numbers, none negative and not all 0."
        )
    return list(map(float, values))


def _inherit_options(datasets: Sequence[StreamingDataset], keywords: dict[str, Any]) -> dict[str, Any]:
    for name in {field.name for field in fields(DatasetOptions)}.difference(keywords, ["transform"]):
        first, *others = (getattr(dataset.components.options, name) for dataset in datasets)
        for other in others:
            if other != first:
                raise UsageError(
                    f"{name} is {first!r} in one dataset and {other!r} in another. Set it on the Mixture."
                )
        keywords[name] = first
    return keywords
