"""The part of a run that differs between an ingestion and a repair."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, override

from shardmill.discover.discovery import Discovery
from shardmill.storage.file import StorageOptions
from shardmill.table.records import Catalog
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.conversion.base_version import BaseVersion
from shardmill.tasks.conversion.checkpoints import ConversionResult
from shardmill.tasks.conversion.converter import Converter
from shardmill.tasks.conversion.prepare import prepare_shards
from shardmill.tasks.executors.executor import Executor
from shardmill.tasks.planning.compare import Plan
from shardmill.tasks.planning.planner import plan_ingest


@dataclass(frozen=True, repr=False)
class RunContext:
    """The services that a strategy uses.

    Attributes:
        settings: The run's settings, as the caller passed them.
        catalog: Reads the dataset's shard records.
        converter: Converts and hashes shards, and holds the checkpoints.
        executor: Runs the parallel work.
        source_options: The fsspec options of the sources.
    """

    settings: Settings
    catalog: Catalog
    converter: Converter
    executor: Executor
    source_options: StorageOptions | None


class RunStrategy(ABC):
    """Selects and converts the shards of a run."""

    operation: ClassVar[str]
    """The operation's name in the dataset's history."""
    reproduces_rows: ClassVar[bool]
    """Whether each converted shard has exactly the rows of its previous conversion.

    If so, the dataset keeps its columns, and de-duplication does not read those shards' old hash files.
    """

    @abstractmethod
    def plan_shards(self, context: RunContext, base: BaseVersion) -> tuple[Discovery, Plan]:
        """Decide which shards to convert, rename and prune.

        Args:
            context: The run's services.
            base: The newest version.

        Returns:
            The listing of the sources, and the plan.
        """

    @abstractmethod
    def convert_shards(
        self, context: RunContext, base: BaseVersion, plan: Plan
    ) -> dict[str, list[ConversionResult]]:
        """Convert the shards of `plan.to_convert`.

        Args:
            context: The run's services.
            base: The version that `plan` was made for.
            plan: The result of `plan_shards`.

        Returns:
            For each shard's URL, the results of its jobs in row order.
        """


class IngestStrategy(RunStrategy):
    """Converts the new and changed shards of the sources, and reuses checkpoints."""

    operation = "ingest"
    reproduces_rows = False

    @override
    def plan_shards(self, context: RunContext, base: BaseVersion) -> tuple[Discovery, Plan]:
        store = context.catalog.store
        base.validate_settings(store.url)
        context.converter.checkpoints.load_files()
        return plan_ingest(
            context.settings,
            context.catalog.read_version_records(base.root),
            base.root,
            context.converter.hash_shards,
            context.source_options,
            store.options,
            context.executor,
        )

    @override
    def convert_shards(
        self, context: RunContext, base: BaseVersion, plan: Plan
    ) -> dict[str, list[ConversionResult]]:
        shards = prepare_shards(plan, context.settings, base.root, context.executor)
        return context.converter.convert_shards(base, shards)
