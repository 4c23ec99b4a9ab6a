"""Turn raw shards into validated chunk datasets, and stream them into PyTorch."""

from shardmill.arrow import to_arrow
from shardmill.errors import ShardmillError
lazy from shardmill.version import VERSION as __version__

__all__ = ["ShardmillError", "__version__", "to_arrow"]
