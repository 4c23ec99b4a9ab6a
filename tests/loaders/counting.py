"""Datasets and probes for the tests of counting scans."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pyarrow as pa

from shardmill.loaders.sources.chunks import ChunkSource
from tests.support.datasets import publish_tables

CHUNK_ROW_COUNT = 60


def make_token_table(first_id):
    ids = np.arange(first_id, first_id + CHUNK_ROW_COUNT)
    tokens = [[row_id] * (1 + row_id * 7 % 13) for row_id in ids.tolist()]
    return pa.table({"id": ids, "score": ids % 5, "tokens": tokens})


def append_token_chunks(url, chunk_indices):
    """Publish a version with a new chunk of several blocks for each index."""
    tables = [make_token_table(index * CHUNK_ROW_COUNT) for index in chunk_indices]
    return publish_tables(url, *tables, block_bytes=800)


@contextmanager
def record_scanned_blocks():
    """Yield a list that receives the index of each block that this process scans."""
    scanned_blocks, scan_blocks = [], ChunkSource.scan_blocks

    def record_scan(source, block_indices, *arguments):
        scanned_blocks.extend(block_indices.tolist())
        return scan_blocks(source, block_indices, *arguments)

    with mock.patch.object(ChunkSource, "scan_blocks", record_scan):
        yield scanned_blocks
