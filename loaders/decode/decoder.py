"""The decoder protocol. A custom decoder is a subclass with one method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.loaders.dtypes import to_tensor
from shardmill.loaders.plan.hashing import derive_seed
from shardmill.media.files import get_file_bytes


class Decoder(ABC):
    """Turns one file's bytes into a tensor. A subclass runs on several threads of the training process."""

    @abstractmethod
    def decode(self, data: bytes, seed: int) -> Any:
        """Decode one file.

        Args:
            data: The file's bytes.
            seed: The source of any randomness. All columns of a row get the same seed.

        Returns:
            Any value. A NumPy array becomes a tensor.
        """

    @property
    def stacks(self) -> bool:
        """Whether all results have one shape, so that a batch is one tensor."""
        return False

    @property
    def pad_axis(self) -> int | None:
        """The axis whose length varies, which `Pad` fills."""
        return 0

    def __call__(self, value: Any, seed: int = 0) -> Any:
        """Decode a column's value, which is a file, a null, or a list of those, into tensors."""
        return convert_arrays(decode_value(self, value, seed))


def decode_value(decoder: Decoder, value: Any, seed: int) -> Any:
    """Decode a column's value, and leave arrays as arrays.

    Args:
        decoder: Decodes each file.
        value: A file, a null, or a list of those.
        seed: The row's seed. Each item of a list gets one that is derived from it.

    Returns:
        The decoder's results, in the structure of `value`. Arrays are contiguous and writable.

    Raises:
        ValueError: If a value names a file, but does not hold its bytes.
    """
    if isinstance(value, list):
        return [decode_value(decoder, item, derive_seed(seed, index)) for index, item in enumerate(value)]
    if value is None:
        return None
    data = get_file_bytes(value)
    if data is None:
        raise ValueError("it names a file, but does not hold its bytes")
    result = decoder.decode(data, seed)
    if isinstance(result, np.ndarray):
        return np.require(result, requirements=["C", "W"])
    return result


def convert_arrays(value: Any, convert: Callable[[NDArray[Any]], Any] = to_tensor) -> Any:
    """Convert the arrays in a result of `decode_value` to tensors.

    Args:
        value: An array, any other object, or a list of those.
        convert: Turns one array into a tensor.

    Returns:
        The same structure, with all other objects unchanged.
    """
    if isinstance(value, list):
        return [convert_arrays(item, convert) for item in value]
    return convert(value) if isinstance(value, np.ndarray) else value


def draw_uniform(seed: int, purpose: str) -> float:
    """Return a number in [0, 1) that is independent of that for any other `seed` or `purpose`.

    Args:
        seed: The row's seed, from which all random choices are derived.
        purpose: Names the random choice, such as `"flip"`.
    """
    return (derive_seed(purpose, seed) >> 11) / 2**53
