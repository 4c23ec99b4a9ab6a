"""shardmill, with its defaults: every block is verified. Its conversion is the command line's."""

from collections.abc import Callable, Iterable
from typing import Any

from benchmarks.job import BUDGET_SECONDS, IMAGE_SIDE, SAMPLE_RATE, SEQ_LEN, Job
from shardmill import loaders

PRELOAD = (
    *("s3fs", "numpy.ma", "numpy.random", "pandas", "PIL.Image", "pyarrow.dataset", "cv2", "soundfile"),
    "shardmill.loaders.loader",
)


def iter_batches(job: Job) -> Iterable[dict[str, Any]]:
    settings = {
        "documents": {"pack": loaders.Pack("tokens", SEQ_LEN)},
        "photos": {"decode": {"jpg": loaders.DecodeImage(IMAGE_SIDE, crop="random", flip=True)}},
        "ragged": {"decode": {"vectors": loaders.DecodeArray()}},
    }.get(job.workload_name, {})
    size = {"batch_size": job.workload.batch_size}
    if job.workload_name == "speech":
        settings = {"decode": {"flac": loaders.DecodeAudio(SAMPLE_RATE)}, "pad": loaders.Pad("flac")}
        size = {"budget": loaders.Budget("duration", BUDGET_SECONDS)}
    dataset = loaders.StreamingDataset(job.path, shuffle=True, cache_dir=job.scratch, **settings)
    return loaders.StreamingDataLoader(dataset, **size)


def make_indexer(job: Job) -> Callable[[list[int]], list[dict[str, Any]]]:
    return loaders.StreamingDataset(job.path).__getitem__
