"""Detect that Accelerate would shard a dataset that already shards itself."""

import sys

from torch.utils.data import IterableDataset


def is_resharded_by_accelerate() -> bool:
    """Return whether a `DataLoader` that Accelerate has prepared is iterating over an iterable dataset."""
    accelerate_state = sys.modules.get("accelerate.state")
    if accelerate_state is None:
        return False
    data_loader = accelerate_state.GradientState().active_dataloader
    return isinstance(getattr(data_loader, "dataset", None), IterableDataset)
