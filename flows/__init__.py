"""The Prefect flows, the stage tasks, and their deployments. Nothing else in shardmill imports Prefect."""

from shardmill.errors import needs_extra

with needs_extra("flows"):
    from shardmill.flows.assets import get_asset_key
    from shardmill.flows.ingestion import ingest
    from shardmill.flows.maintenance import compact, delete, gc, verify
    from shardmill.flows.stages import commit, convert, deduplicate, plan, validate

__all__ = [
    "commit",
    "compact",
    "convert",
    "deduplicate",
    "delete",
    "gc",
    "get_asset_key",
    "ingest",
    "plan",
    "validate",
    "verify",
]
