"""The data under test. A row's id determines its class, so the ids suffice to check a run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

CLASS_COUNT = 1000
SEED_COUNT = 16
"""Content repeats after this many shards, under new ids."""

ColumnType = Literal["int64", "str", "bytes", "vector", "ragged"]
"""In a batch, numbers and vectors are tensors, and the rest are lists."""


@dataclass(frozen=True)
class Workload:
    """A synthetic dataset. The base counts apply at a scale of 1."""

    suffix: Literal["csv", "jsonl.gz", "jsonl.zst", "tar", "parquet", "files"]
    base_row_count: int
    columns: Mapping[str, ColumnType]
    summary: str
    batch_size: int = 256
    base_shard_count: int = 80
    config: dict[str, Any] = field(default_factory=dict)
    """For `shardmill ingest`."""

    @property
    def id_column(self) -> str:
        return next(iter(self.columns))

    def count_shards(self, scale: float) -> int:
        return max(4, round(self.base_shard_count * scale))

    def count_rows_per_shard(self, scale: float) -> int:
        return math.ceil(self.base_row_count * scale / self.count_shards(scale))

    def count_rows(self, scale: float) -> int:
        return self.count_shards(scale) * self.count_rows_per_shard(scale)

    def get_classes(self, ids: np.ndarray, scale: float) -> np.ndarray:
        """Return the class of each id. Rows are sorted by class, the worst case for a streaming shuffle."""
        return ids * CLASS_COUNT // self.count_rows(scale)


_TEXT: dict[str, ColumnType] = {"id": "int64", "label": "int64", "text": "str"}
_IMAGE: dict[str, ColumnType] = {"__key__": "str", "cls": "int64", "jpg": "bytes"}
_UNIQUE = {"unique": {"column": "text", "keep": "first"}}
_DURATION = {"columns": {"flac": {"audio": True, "store": "duration"}}}

WORKLOADS = {
    "corpus": Workload("jsonl.zst", 0, {"text": "str"}, "Debian's dictionaries, manuals and source code"),
    "text": Workload("jsonl.zst", 800_000, _TEXT, "documents of 2.4 kB"),
    "gzipped": Workload("jsonl.gz", 800_000, _TEXT, "the same"),
    "csv": Workload("csv", 200_000, _TEXT, "a quarter of the same", base_shard_count=20),
    "crawl": Workload(
        "jsonl.zst", 10_000_000, _TEXT, "documents of 300 B, a tenth of them copies", config=_UNIQUE
    ),
    "images": Workload("tar", 100_000, _IMAGE, "JPEGs of 16 kB, undecoded"),
    "loose": Workload("files", 200_000, _IMAGE, "JPEGs of 8 kB, each a file", base_shard_count=16),
    "photos": Workload("tar", 9_600, _IMAGE, "JPEGs of 500 x 375 and 95 kB, about as in ImageNet", 64, 16),
    "speech": Workload(
        "tar", 1_600, {"__key__": "str", "flac": "bytes"}, "7 s of 44.1 kHz FLAC", 16, 16, _DURATION
    ),
    "tokens": Workload("parquet", 320_000, {"id": "int64", "tokens": "vector"}, "2,048 int32"),
    "documents": Workload("parquet", 800_000, {"id": "int64", "tokens": "ragged"}, "about 600 tokens", 32),
    "ragged": Workload("parquet", 80_000, {"id": "int64", "vectors": "ragged"}, "1 to 48 x 128 float32"),
    "large": Workload("tar", 400, {"__key__": "str", "bin": "bytes"}, "rows of 5 MB", 4),
}
