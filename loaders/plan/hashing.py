"""Pseudorandom functions that use only hashes and raw generator bits, which NumPy keeps stable."""

from collections.abc import Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardmill.loaders.plan.arrays import Counts, Indices


def derive_seed(*components: int | str) -> int:
    """Return a 64-bit hash of `components`, independent of the hash of any other components.

    Args:
        *components: Their text is hashed, in order, so `1` and `"1"` are the same.
    """
    return xxhash.xxh3_64_intdigest("/".join(map(str, components)).encode())


def hash_integers(values: Counts, seed: int | NDArray[np.uint64] = 0) -> NDArray[np.uint64]:
    """Return the SplitMix64 hash of each integer.

    Args:
        values: They are converted to uint64.
        seed: One for all values, or one for each.
    """
    bits: NDArray[np.uint64] = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits += np.asarray(seed, np.uint64)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def generate_permutation(count: int, seed: int) -> Indices:
    """Return a random permutation of `range(count)`.

    Args:
        count: The length of the permutation.
        seed: A non-negative integer, such as a result of `derive_seed`.
    """
    keys = np.asarray(np.random.PCG64(seed).random_raw(count), np.uint64)
    return sort_indices_by_key(np.arange(count, dtype=np.min_scalar_type(count)), keys, count)


def iter_random_keys(count: int, seed: int, slice_length: int) -> Iterator[NDArray[np.uint64]]:
    """Yield the keys by which `generate_permutation` sorts, in consecutive slices.

    Args:
        count: The length of the permutation.
        seed: Its seed.
        slice_length: The length of each slice but the last.
    """
    generator = np.random.PCG64(seed)
    for start in range(0, count, slice_length):
        yield np.asarray(generator.random_raw(min(slice_length, count - start)), np.uint64)


def sort_indices_by_key(indices: Counts, keys: NDArray[np.uint64], count: int) -> Indices:
    """Return some indices of a permutation, in its order.

    Args:
        indices: Distinct values of `range(count)`, of an unsigned type.
        keys: The key of each. The result overwrites them.
        count: The length of the permutation.
    """
    # Each index is stored in the low bits of its key, because sort is much faster than argsort.
    index_mask = np.uint64((1 << count.bit_length()) - 1)
    keys &= ~index_mask
    keys |= indices
    keys.sort()
    keys &= index_mask
    return keys.view(np.int64)
