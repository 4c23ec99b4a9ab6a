"""What is measured. A cell is one job on one workload, with each tool at its best setting."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal

CORES = os.process_cpu_count() or 1
_WORKERS, _THREADS = {"workers": CORES}, {"workers": CORES, "backend": "thread"}


@dataclass(frozen=True)
class Entrant:
    """A tool with its settings."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    """For `shardmill ingest`."""

    @property
    def tool(self) -> str:
        """The module in `benchmarks.tools`."""
        return self.name.partition("-")[0]


@dataclass(frozen=True)
class Cell:
    """A row of the results table."""

    name: str
    title: str
    action: str
    workload: str
    entrants: list[Entrant]
    """The first is shardmill, and the others are compared with it."""
    feature: str | None = None
    store: Literal["disk", "s3", "tmpfs"] = "disk"
    scale: float = 1


SHARDMILL, HF, LITDATA, LANCE = map(Entrant, ("shardmill", "hf", "litdata", "lancedb"))
STREAMING = Entrant("hf-streaming", {"streaming": True})
_FLOOR = Entrant("floor")
_THREADED = Entrant("litdata", _THREADS)
_TOKENISING = Entrant("shardmill", config={"tokenize": {"end_token": "<|endoftext|>"}, "keep": ["tokens"]})
_DECODING = [Entrant(name, _WORKERS) for name in ("hf", "litdata", "webdataset")]
_RESIZED = Entrant("shardmill-resized", config={"resize": {"jpg": 256}})
_SPEECH = [Entrant("hf", _WORKERS), Entrant("lhotse", _WORKERS)]

CELLS = [
    Cell("tokenise", "Raw text to tokens", "ingest", "corpus", [_TOKENISING, HF], "tokenise"),
    Cell("gzip", "jsonl.gz to a dataset", "ingest", "gzipped", [SHARDMILL, HF]),
    Cell("zstd", "jsonl.zst to a dataset", "ingest", "text", [SHARDMILL, HF]),
    Cell("csv", "CSV to a dataset", "ingest", "csv", [SHARDMILL, HF]),
    Cell("tar", "Tar to a dataset", "ingest", "images", [SHARDMILL, HF]),
    Cell("parquet", "Parquet to a dataset", "ingest", "tokens", [SHARDMILL, HF]),
    Cell("zstd-tmpfs", "jsonl.zst, to memory", "ingest", "text", [SHARDMILL, HF, _FLOOR], store="tmpfs"),
    Cell("tar-tmpfs", "Tar, to memory", "ingest", "images", [SHARDMILL, HF], store="tmpfs"),
    Cell("parquet-tmpfs", "Parquet, to memory", "ingest", "tokens", [SHARDMILL, HF, _FLOOR], store="tmpfs"),
    Cell("small", "100 MB of jsonl.zst to a dataset", "ingest", "text", [SHARDMILL, HF], scale=0.05),
    Cell("loose", "Loose JPEGs to a dataset", "ingest", "loose", [SHARDMILL, LITDATA]),
    Cell("unique", "Exact de-duplication", "ingest", "crawl", [SHARDMILL, Entrant("datatrove")]),
    Cell(
        "recipe", "ImageNet's training recipe", "epoch", "photos", [SHARDMILL, _RESIZED, *_DECODING], "decode"
    ),
    Cell("speech", "Speech at 16 kHz, padded", "epoch", "speech", [SHARDMILL, *_SPEECH], "decode"),
    Cell("s3-text", "Text from S3", "epoch", "text", [SHARDMILL, HF, STREAMING, LITDATA], store="s3"),
    Cell(
        "s3-images",
        "Images from S3",
        "epoch",
        "images",
        [SHARDMILL, HF, Entrant("litdata", _WORKERS)],
        store="s3",
    ),
    Cell("text", "Text from disk", "epoch", "text", [SHARDMILL, HF, STREAMING, LANCE]),
    Cell("tokens", "Token rows from disk", "epoch", "tokens", [SHARDMILL, HF, LANCE]),
    Cell("images", "Images from disk", "epoch", "images", [SHARDMILL, HF, _THREADED, LANCE]),
    Cell("ragged", "Ragged lists from disk", "epoch", "ragged", [SHARDMILL, HF]),
    Cell("large", "5 MB rows from disk", "epoch", "large", [SHARDMILL, HF, _THREADED]),
    Cell("packed", "Packed tokens from disk", "epoch", "documents", [SHARDMILL, LITDATA], "packed"),
    Cell("random", "Random access", "random_access", "text", [SHARDMILL, HF, Entrant("mosaic")]),
    Cell("first", "First batch from S3", "first_batch", "text", [SHARDMILL, LITDATA], store="s3"),
    Cell("python", "A step of pure Python", "training", "text", [SHARDMILL]),
    Cell("torch", "A step of small torch calls", "training", "tokens", [SHARDMILL], "torch"),
]
