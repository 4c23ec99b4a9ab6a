"""Select the batching policy for a dataset's `pack` option."""

from shardmill.loaders.batching.best_fit import BestFitPacking
from shardmill.loaders.batching.concat_then_split import ConcatThenSplitPacking
from shardmill.loaders.batching.pack import Pack
from shardmill.loaders.batching.policy import BatchingPolicy
from shardmill.loaders.batching.rows import RowPolicy


def create_policy(pack: Pack | None) -> BatchingPolicy:
    """Return the policy that implements `pack`.

    Args:
        pack: The dataset's option. None makes each row an element.
    """
    if pack is None:
        return RowPolicy()
    if pack.split:
        return ConcatThenSplitPacking(pack)
    return BestFitPacking(pack)
