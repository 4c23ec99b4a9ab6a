"""Compress temporary values with Arrow's zstd, since that of the standard library is optional in a build."""

import pyarrow as pa

_SIZE_BYTES = 8


def compress_frame(data: bytes | pa.Buffer) -> bytes:
    """Return `data` compressed, after its size.

    Args:
        data: Any bytes.
    """
    return len(data).to_bytes(_SIZE_BYTES) + bytes(pa.compress(data, "zstd"))


def decompress_frame(frame: bytes) -> pa.Buffer:
    """Return the original bytes.

    Args:
        frame: A result of `compress_frame`.
    """
    return pa.decompress(memoryview(frame)[_SIZE_BYTES:], int.from_bytes(frame[:_SIZE_BYTES]), "zstd")
