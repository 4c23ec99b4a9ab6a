"""datatrove's exact de-duplication, in its three stages, from jsonl.zst to uncompressed JSON Lines."""

import os
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import exact_dedup as exact
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

from benchmarks.job import Job


def convert(job: Job) -> None:
    config, cores = exact.ExactDedupConfig(content_getter=lambda document: document.text), os.cpu_count()
    reader, signatures, duplicates = (
        JsonlReader(str(Path(job.shards[0]).parent)),
        f"{job.scratch}/s",
        f"{job.scratch}/c",
    )
    stages = [
        [reader, exact.ExactDedupSignature(signatures, config, finder_workers=cores)],
        [exact.ExactFindDedups(signatures, duplicates, config)],
        [reader, exact.ExactDedupFilter(duplicates, config), JsonlWriter(job.path, compression=None)],
    ]
    for stage_index, steps in enumerate(stages):
        LocalPipelineExecutor(
            steps, tasks=cores, logging_dir=f"{job.scratch}/{stage_index}", start_method="fork"
        ).run()
