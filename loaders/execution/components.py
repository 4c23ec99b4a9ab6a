"""The parts of a dataset or mixture that its loaders and iterators share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.context import get_spawning_popen
from typing import Any

from shardmill.loaders.checkpoint.epochs import EpochTracker
from shardmill.loaders.checkpoint.planner import CountRule, EpochPlanner
from shardmill.loaders.collate.builder import BatchBuilder
from shardmill.loaders.collate.finisher import StepFinisher, Transform
from shardmill.loaders.collate.rows import RowCollator
from shardmill.loaders.distributed.membership import JobMembership
from shardmill.loaders.distributed.ranks import get_group_ranks
from shardmill.loaders.options import DatasetOptions
from shardmill.loaders.scan.dataset_scan import DatasetScan


@dataclass(frozen=True)
class DatasetComponents:
    """The options, transforms, ranks, planner and epochs of one dataset object."""

    options: DatasetOptions
    transforms: Sequence[Sequence[Transform]]
    """For each dataset, the functions to apply to its rows, in order."""
    membership: JobMembership
    planner: EpochPlanner
    epochs: EpochTracker

    @classmethod
    def create(
        cls,
        scans: Sequence[DatasetScan],
        options: DatasetOptions,
        transforms: Sequence[Sequence[Transform]],
        count_rule: CountRule = list,
    ) -> DatasetComponents:
        """Assemble the components, and validate the options against the columns.

        Args:
            scans: This job's datasets, in the order of the mixture.
            options: The parsed keyword arguments.
            transforms: For each dataset, the functions to apply to its rows, in order.
            count_rule: The mixture's proportions. By default, an epoch has every element once.

        Returns:
            Components whose next epoch is 0.

        Raises:
            UsageError: If an option does not apply to the columns.
        """
        shuffle = bool(options.shuffle)
        membership = JobMembership(scans, options.ranks, options.seed if shuffle else None)
        planner = EpochPlanner(
            membership, count_rule, shuffle, options.seed, options.lanes, options.buffer_size
        )
        components = cls(options, transforms, membership, planner, EpochTracker())
        components.create_builder(scans)
        return components

    def __getstate__(self) -> dict[str, Any]:
        if get_spawning_popen() and get_group_ranks():  # A spawned worker cannot reach the other ranks.
            self.epochs.begin_pass(self.membership.agree_on_epoch)
        return vars(self)

    def create_builder(self, scans: Sequence[DatasetScan]) -> BatchBuilder:
        """Return a builder that applies the `decode`, `pad` and `dataset_column` options.

        Args:
            scans: This job's datasets, in the order of the mixture.
        """
        options = self.options
        return BatchBuilder.create(scans, options.decode or {}, options.pads, options.dataset_column)

    def create_stages(
        self, scans: Sequence[DatasetScan], **finishing: Any
    ) -> tuple[BatchBuilder, StepFinisher]:
        """Return a builder, and the finisher of its steps.

        Args:
            scans: This job's datasets, in the order of the mixture.
            **finishing: Fields of `StepFinisher`.
        """
        builder = self.create_builder(scans)
        collator = RowCollator(
            builder.output_columns, builder.list_columns, has_transform=any(self.transforms)
        )
        finishing.setdefault("skips_failures", self.options.on_error == "skip")
        finisher = StepFinisher(scans, collator, self.transforms, **finishing)
        return replace(
            builder, builds_rows=finisher.needs_rows, needs_seeds=finisher.runs_user_code
        ), finisher
