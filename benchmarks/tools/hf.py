"""Hugging Face datasets, memory-mapped or streaming, always a whole batch at a time in its Arrow format.

torch is imported only to read, so that a timed conversion does not pay for it.
"""

import os
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets
import fsspec
import numpy as np

from benchmarks.job import Job

PRELOAD = ("s3fs", "torchvision.transforms.v2", "benchmarks.tools.collate", "soundfile", "soxr")
BUILDERS = {"csv": "csv", "jsonl.gz": "json", "jsonl.zst": "json", "tar": "webdataset", "parquet": "parquet"}
BUFFER_BATCHES = 40
"""About the 10,000 rows that its guide shuffles."""

datasets.disable_progress_bars()


def convert(job: Job) -> None:
    """`load_dataset` leaves Arrow files in its cache. They are moved out, since saving would copy them."""
    builder, settings = BUILDERS[job.workload.suffix], {"cache_dir": job.scratch, "num_proc": os.cpu_count()}
    if job.workload_name == "speech":  # Its Audio feature decodes with torchcodec, which is slower.
        dtypes = {"__key__": "string", "__url__": "string", "flac": "binary"}
        settings["features"] = datasets.Features(
            {name: datasets.Value(dtype) for name, dtype in dtypes.items()}
        )
    dataset = datasets.load_dataset(builder, data_files=job.shards, split="train", **settings)
    if job.feature == "tokenise":
        encode = partial(_encode, job.options["tokenizer"])
        dataset = dataset.map(encode, batched=True, num_proc=os.cpu_count(), remove_columns=["text"])
    os.makedirs(job.path)
    for file_index, file in enumerate(dataset.cache_files):
        os.rename(file["filename"], f"{job.path}/data-{file_index:05}.arrow")


@cache
def _load_tokenizer(directory: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(f"{directory}/tokenizer.json").compile()


def _encode(directory: str, batch: dict[str, list[str]]) -> dict[str, list[np.ndarray]]:
    """Use the fastest call of `tokenizers`. transformers would only add overhead."""
    tokenizer = _load_tokenizer(directory)
    end = [tokenizer.token_to_id("<|endoftext|>")]
    ids = (np.from_dlpack(row.ids_dlpack) for row in tokenizer.encode_batch(batch["text"]))
    return {"tokens": [np.concatenate((row, end), dtype=np.uint16, casting="unsafe") for row in ids]}


def _open(job: Job) -> datasets.Dataset:
    if job.endpoint:  # As `load_from_disk` does, but with every file in flight at once.
        fsspec.filesystem("s3").get(f"{job.path}/*", f"{job.scratch}/")
    files = sorted(Path(job.scratch if job.endpoint else job.path).glob("data-*.arrow"))
    return datasets.concatenate_datasets([datasets.Dataset.from_file(str(file)) for file in files])


def iter_batches(job: Job) -> Iterable[dict[str, Any]]:
    from torch.utils.data import DataLoader

    from benchmarks.tools.collate import from_table

    size, collate = job.workload.batch_size, partial(from_table, job)
    if job.options.get("streaming"):
        stream = datasets.load_dataset(
            "arrow", data_files=f"{job.path}/*.arrow", split="train", streaming=True
        )
        stream = stream.with_format("arrow")
        stream = stream.shuffle(
            0, buffer_size=BUFFER_BATCHES * size, max_buffer_input_shards=stream.num_shards
        )
        return map(collate, stream.iter(size))
    dataset = _open(job).with_format("arrow")
    order = np.random.default_rng(0).permutation(len(dataset)).tolist()
    steps = [order[start : start + size] for start in range(0, len(order), size)]
    return DataLoader(dataset, batch_size=None, sampler=steps, num_workers=job.workers, collate_fn=collate)


def make_indexer(job: Job) -> Callable[[list[int]], list[dict[str, Any]]]:
    return _open(job).__getitems__
