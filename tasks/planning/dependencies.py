"""Convert an unchanged shard again if a file that its reader read with `read_dependency` has changed."""

from collections.abc import Mapping
from dataclasses import replace

import msgspec

from shardmill.discover.dependencies import refresh_dependencies
from shardmill.discover.shard import Shard
from shardmill.tasks.planning.compare import Plan


def plan_dependencies(plan: Plan, shards: Mapping[str, Shard], prune: bool) -> None:
    """Compare the dependencies of the shards that a plan would keep with their records.

    Args:
        plan: The plan, which is updated in place.
        shards: The listed shards, by URL.
        prune: Whether a deleted dependency counts as a change. As with a deleted shard, no rows are lost
            without it.
    """
    for shard_key, recorded in plan.recorded.items():
        record = plan.updated_records.get(shard_key, recorded)
        if not record.dependencies or shard_key in plan.to_convert or record.url not in shards:
            continue
        shard = shards[record.url]
        dependencies = refresh_dependencies(shard.file, record.dependencies, allow_missing=not prune)
        if dependencies is None:
            plan.updated_records.pop(shard_key, None)
            plan.to_convert[shard_key] = replace(shard, partition=record.partition)
        elif dependencies != record.dependencies:
            plan.updated_records[shard_key] = msgspec.structs.replace(record, dependencies=dependencies)
