"""Open and transform the datasets that `write_numbered_dataset` publishes."""

import os
import random

import numpy as np
import torch

from shardmill.loaders import StreamingDataset

ROW_COUNT = 211
"""The size of the `numbered_url` fixture. It is prime, so no batch size or world size divides it."""


def open_shuffled(url, **options):
    return StreamingDataset(url, **{"shuffle": True, "shuffle_buffer": "5kB", "version": "latest", **options})


def open_shuffled_version_1(url, **options):
    return open_shuffled(url, version=1, **options)


def add_row_noise(row):
    """Draw from the global generators of Python, NumPy and torch, and record the process id."""
    return {
        "id": row["id"],
        "noise": random.random() + np.random.rand() + torch.rand(()).item(),
        "pid": os.getpid(),
    }
