"""NumPy files, and lists of numbers, as tensors."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from numpy.typing import NDArray

from shardmill.format.dtypes import BFLOAT16
from shardmill.loaders.decode.decoder import Decoder


@dataclass(frozen=True)
class DecodeArray(Decoder):
    """Decodes a `.npy` file, which is never unpickled, or a list of numbers, into a tensor.

    Args:
        shape: The shape that every value must have. With it, a batch is one tensor.
        bfloat16: Whether a file of untyped 2-byte items holds bfloat16. `numpy.save` writes the bfloat16
            arrays of JAX and ml_dtypes that way, without their dtype.
    """

    shape: tuple[int, ...] | None = None
    bfloat16: bool = False

    @property
    @override
    def stacks(self) -> bool:
        return self.shape is not None

    @override
    def decode(self, data: bytes, seed: int) -> NDArray[Any]:
        array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        self.validate_shape(array.shape)
        if array.dtype == np.dtype("V2"):
            if not self.bfloat16:
                raise TypeError(
                    "its 2-byte items have no dtype. For bfloat16, set DecodeArray(bfloat16=True)"
                )
            return array.view(BFLOAT16)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"its dtype is {array.dtype}, which no tensor can hold")
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def validate_shape(self, shape: Sequence[int]) -> None:
        """Check an array's shape against the `shape` option, if that is set.

        Args:
            shape: The shape of one decoded value.

        Raises:
            ValueError: If the two differ.
        """
        if self.shape is not None and tuple(shape) != tuple(self.shape):
            raise ValueError(f"its shape is {tuple(shape)}, and not {self.shape}")
