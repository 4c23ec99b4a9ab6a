"""The requests of de-duplication, with tasks that hold few hashes, so that small data needs many of them."""

import math
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.storage.store import Store
from shardmill.tasks.dedup import unique
from tests.support.in_process import ingest

HASHES_PER_TASK = 2**14
"""A 128th of the default."""
_ROWS_PER_SHARD = HASHES_PER_TASK // 2


def create_id_shards(directory: Path, row_count: float) -> None:
    """Write shards of random ids, of which about a ninth repeat an earlier one."""
    directory.mkdir()
    ids = np.random.default_rng(0).integers(0, 4 * row_count, math.ceil(row_count))
    for start in range(0, len(ids), _ROWS_PER_SHARD):
        pq.write_table(pa.table({"id": ids[start : start + _ROWS_PER_SHARD]}), directory / f"{start}.parquet")


def count_requests(url: str, directory: Path) -> dict[str, int]:
    """Ingest with `unique`, with all tasks in this process, and count the requests to the dataset."""
    request_counts = Counter[str]()
    run_request = Store._run

    def record_request(store: Store, operation: str, name: str, *arguments: Any, **options: Any) -> Any:
        request_counts.update(requests=1, chunk_requests=int(name.startswith("chunks/")))
        return run_request(store, operation, name, *arguments, **options)

    with (
        mock.patch.object(unique, "HASHES_PER_TASK", HASHES_PER_TASK),
        mock.patch.object(Store, "_run", record_request),
    ):
        ingest(directory, to=directory.with_name("dataset"), unique={"column": "id", "keep": "first"})
    return request_counts
