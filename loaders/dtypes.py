"""Convert NumPy arrays to tensors, including the dtypes that NumPy lacks.

Subprocesses build batches without importing torch, in the dtypes of `shardmill.format.dtypes`.
"""

from typing import Any

from numpy.typing import NDArray
lazy import torch


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """Return a tensor that shares the memory of `array`, or a copy if that is read-only.

    Args:
        array: If its dtype is structured, the name of its single field is that of the torch dtype.
    """
    if not array.flags.writeable:
        array = array.copy()
    if array.dtype.names is None:
        return torch.from_numpy(array)
    [dtype_name] = array.dtype.names
    return torch.from_numpy(array[dtype_name]).view(getattr(torch, dtype_name))
