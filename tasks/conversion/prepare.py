"""Let each format prepare all of its shards of a run together, before any of them is converted."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from shardmill.discover.formats import FormatName
from shardmill.discover.shard import Shard
from shardmill.errors import BadShardError, ChangedError
from shardmill.format.csv.schemas import ColumnTypes
from shardmill.format.root import Root
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.conversion.job_groups import group_jobs, split_group
from shardmill.tasks.conversion.jobs import ConversionJob
from shardmill.tasks.executors.executor import Executor, WorkerKilledError
from shardmill.tasks.planning.compare import Plan
from shardmill.tasks.planning.csv_types import find_established_types
from shardmill.tasks.readers.reading import load_reader


def prepare_shards(plan: Plan, settings: Settings, root: Root | None, executor: Executor) -> list[Shard]:
    """Call `FormatReader.prepare_shards` once for each format of a plan.

    Args:
        plan: The plan of the run.
        settings: The settings of the run.
        root: The root of the version that the plan is based on, or None for a new dataset.
        executor: Runs the work of a format that inspects its shards, as CSV does for its column types.

    Returns:
        The shards of `plan.to_convert`, in the same order.
    """
    shards_by_format: dict[FormatName, list[Shard]] = defaultdict(list)
    for shard in plan.to_convert.values():
        shards_by_format[shard.format].append(shard)
    context = _RunContext(settings, plan, root, executor)
    prepared_by_url = {}
    for format_name, shards in shards_by_format.items():
        for shard in load_reader(format_name).prepare_shards(shards, context):
            prepared_by_url[shard.url] = shard
    return [prepared_by_url[shard.url] for shard in plan.to_convert.values()]


@dataclass(frozen=True)
class _RunContext:
    """Implements `PrepareContext`."""

    settings: Settings
    plan: Plan
    root: Root | None
    executor: Executor

    def find_established_types(self) -> ColumnTypes:
        return find_established_types(self.settings, self.root, self.plan.recorded.values())

    def map_shards[Result](
        self, function: Callable[[Shard], Result], shards: Sequence[Shard]
    ) -> dict[str, Result]:
        self.executor.validate_paths_visible([shards[0].url, shards[-1].url])
        total_bytes = sum(shard.file.size or 0 for shard in shards)
        groups = group_jobs(list(map(ConversionJob, shards)), self.executor.get_parallelism(total_bytes))
        result_by_url: dict[str, Result] = {}
        with suppress(WorkerKilledError):  # Conversion identifies the shard, and rejects it.
            for _, group_results in self.executor.map_unordered(
                _apply_to_group, groups, function, work_nbytes=total_bytes, split_item=split_group
            ):
                result_by_url |= group_results
        return result_by_url


def _apply_to_group[Result](
    jobs: Sequence[ConversionJob], function: Callable[[Shard], Result]
) -> dict[str, Result]:
    result_by_url = {}
    for job in jobs:
        with suppress(BadShardError, ChangedError):
            result_by_url[job.shard.url] = function(job.shard)
    return result_by_url
