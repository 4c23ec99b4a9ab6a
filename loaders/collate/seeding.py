"""Seed the user's functions, without disturbing the random state of the training loop."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(seed: int) -> None:
    """Seed the global generators of `random`, NumPy and torch's CPU.

    Args:
        seed: An unsigned 64-bit integer.
    """
    random.seed(seed)
    np.random.seed((seed ^ seed >> 32) & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore, on exit, the generators that `seed_generators` changes."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
