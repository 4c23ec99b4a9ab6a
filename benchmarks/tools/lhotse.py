"""Lhotse: a manifest of cuts over individual files, resampled as they load, bucketed by duration."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from lhotse import CutSet, MonoCut, Recording
from lhotse.dataset import DynamicBucketingSampler
from torch.utils.data import DataLoader

from benchmarks.job import BUDGET_SECONDS, SAMPLE_RATE, Job
from benchmarks.shards import read_rows
from benchmarks.tools.collate import Batch, return_unchanged
from benchmarks.tools.decoding import pad_clips

PRELOAD = ("soundfile",)


def convert(job: Job) -> None:
    def iter_cuts() -> Iterator[MonoCut]:
        for row in (row for shard in job.shards for row in read_rows(shard)):
            path = Path(job.path, f"{row['__key__']}.flac")
            path.write_bytes(row["flac"])
            yield Recording.from_file(path).to_cut()

    Path(job.path).mkdir()
    CutSet.from_cuts(iter_cuts()).to_file(Path(job.path, "cuts.jsonl.gz"))


class _Clips:
    def __getitem__(self, cuts: CutSet) -> Batch:
        clips = [torch.from_numpy(cut.load_audio()[0]) for cut in cuts]
        return {"__key__": [cut.id for cut in cuts], **pad_clips(clips)}


def iter_batches(job: Job) -> Iterable[Batch]:
    cuts = CutSet.from_file(Path(job.path, "cuts.jsonl.gz")).resample(SAMPLE_RATE)
    sampler = DynamicBucketingSampler(cuts, max_duration=BUDGET_SECONDS, shuffle=True)
    return DataLoader(
        _Clips(), batch_size=None, sampler=sampler, num_workers=job.workers, collate_fn=return_unchanged
    )
