"""Measure one cell, in a process of its own: `python -m benchmarks.gpu.measure CELL ENTRANT...`."""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import torch
import torchvision

from benchmarks.gpu.loaders import SEQ_LEN, Batches, iter_shardmill, iter_webdataset

Step = Callable[[dict[str, Any]], object]

_SECONDS = float(os.environ.get("BENCH_SECONDS", 4))
_BATCH_SIZES = {"packed": 32, "gpt2": 8}
_MODEL_JOBS = {"resnet18": "recipe", "resnet50": "recipe", "gpt2": "packed"}
_WARMUP_STEPS = 48
"""More than any entrant prefetches."""


def create_training_step(model_name: str, batch_size: int) -> tuple[Step, dict[str, Any]]:
    """Return an eager bf16 step, and a batch for it that is already on the GPU."""
    if model_name == "gpt2":
        from transformers import GPT2Config, GPT2LMHeadModel

        model = GPT2LMHeadModel(GPT2Config()).cuda()
        resident_batch = {"tokens": torch.randint(50_000, (batch_size, SEQ_LEN), device="cuda")}

        def compute_loss(batch: dict[str, Any]) -> torch.Tensor:
            tokens = batch["tokens"].cuda(non_blocking=True)
            return model(tokens, labels=tokens).loss
    else:
        torch.backends.cudnn.benchmark = True
        model = getattr(torchvision.models, model_name)().cuda().to(memory_format=torch.channels_last)
        images = torch.randint(256, (batch_size, 3, 224, 224), dtype=torch.uint8, device="cuda")
        resident_batch = {"jpg": images, "cls": torch.randint(1000, (batch_size,), device="cuda")}

        def compute_loss(batch: dict[str, Any]) -> torch.Tensor:
            images = (
                batch["jpg"].cuda(non_blocking=True).to(torch.bfloat16, memory_format=torch.channels_last)
            )
            return torch.nn.functional.cross_entropy(
                model(images / 255), batch["cls"].cuda(non_blocking=True)
            )

    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def run_step(batch: dict[str, Any]) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = compute_loss(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step, resident_batch


def measure_steps_per_second(batches: Iterator[Any], run_step: Step, warmup_steps: int) -> float:
    def read_clock() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    for batch in itertools.islice(batches, warmup_steps):
        run_step(batch)
    start, step_count = read_clock(), 0
    for batch in batches:
        run_step(batch)
        step_count += 1
        if time.perf_counter() - start > _SECONDS:
            break
    return step_count / (read_clock() - start)


def open_entrant(job: str, entrant: str, batch_size: int, stats: dict[str, Any]) -> Batches:
    tool, *settings = entrant.split("+")
    if tool == "webdataset":
        return iter_webdataset(batch_size, "pin" in settings)
    return iter_shardmill("resized" if "resized" in settings else job, batch_size, settings, stats)


def measure_cell(cell: str, entrants: list[str]) -> Iterator[dict[str, Any]]:
    batch_size = _BATCH_SIZES.get(cell, 256)
    run_step, resident_batch = create_training_step(cell, batch_size) if cell in _MODEL_JOBS else (len, None)
    for entrant in entrants:
        result: dict[str, Any] = {"cell": cell, "entrant": entrant}
        stats: dict[str, Any] = {}
        if resident_batch:  # Measured beside each entrant, since the GPU's clock drifts as it warms.
            ceiling = measure_steps_per_second(itertools.repeat(resident_batch), run_step, 10)
            result["ceiling"] = round(batch_size * ceiling)
        with closing(open_entrant(_MODEL_JOBS.get(cell, cell), entrant, batch_size, stats)) as batches:
            if cell == "bytes":
                result["bytes_per_row"] = sum(map(len, next(batches)["jpg"])) // batch_size
            warmup_steps = 3 if cell == "bytes" else _WARMUP_STEPS
            result["rows_per_second"] = round(
                batch_size * measure_steps_per_second(batches, run_step, warmup_steps)
            )
        if cell == "recipe" and "device" in entrant:
            result["device_bytes"] = torch.cuda.max_memory_reserved()
        stages = stats.get("seconds_by_stage", {})
        yield result | {"seconds_by_stage": {stage: round(seconds, 1) for stage, seconds in stages.items()}}


if __name__ == "__main__":
    for measurement in measure_cell(sys.argv[1], sys.argv[2:]):
        print(json.dumps(measurement), flush=True)
