"""An end-to-end demo: write raw shards, ingest them through the Prefect flow, and train from them.

There is one small task for each shard format. Every shard holds a single class, as raw data often does,
and the loader's shuffle mixes them.
"""

import io
import json
import os
import shutil
import sys
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import zstandard
from PIL import Image

DEFAULT_DIRECTORY = Path(__file__).resolve().parents[1] / ".demo"
OUTPUT_DIRECTORY = Path(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_DIRECTORY
CLASS_COUNT = 4
ROWS_PER_SHARD = 500
FEATURE_COUNT = 64
EPOCH_COUNT = 3
TOPICS = ["rain wind cloud frost", "bread salt oven broth", "goal team match coach", "chord tune drum choir"]

# Set before Prefect is imported: the demo has its own Prefect home, and sends no telemetry.
OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
os.environ.setdefault("PREFECT_HOME", str(OUTPUT_DIRECTORY / "prefect"))
os.environ.setdefault("DO_NOT_TRACK", "1")

from shardmill.flows import ingest  # noqa: E402
from shardmill.loaders import StreamingDataLoader, StreamingDataset  # noqa: E402

rng = np.random.default_rng(0)


def write_images(stem, label):
    """Write a WebDataset tar of noisy 8x8 images, in which the class selects a brighter row of pixels."""
    with tarfile.open(f"{stem}.tar", "w") as archive:
        for row_index in range(ROWS_PER_SHARD):
            pixels = rng.integers(0, 160, (8, 8), dtype=np.uint8)
            pixels[2 * label] += 90
            png = io.BytesIO()
            Image.fromarray(pixels).save(png, "png")
            for extension, data in (("png", png.getvalue()), ("cls", str(label).encode())):
                member = tarfile.TarInfo(f"{label}-{row_index:04d}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def write_texts(stem, label):
    """Write zstd-compressed JSON Lines of random words, which favour the class's topic."""
    words = " ".join([*TOPICS, *[TOPICS[label]] * 3]).split()
    rows = ({"text": " ".join(rng.choice(words, 12)), "cls": label} for _ in range(ROWS_PER_SHARD))
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    Path(f"{stem}.jsonl.zst").write_bytes(zstandard.compress(lines.encode()))


def write_vectors(stem, label):
    """Write a Parquet file of embeddings, normally distributed around the class's centre."""
    centre = rng.normal(0, 0.4, FEATURE_COUNT)
    vectors = rng.normal(centre, 1, (ROWS_PER_SHARD, FEATURE_COUNT)).astype("float32")
    pq.write_table(pa.table({"vector": list(vectors), "cls": [label] * ROWS_PER_SHARD}), f"{stem}.parquet")


def decode_pixels(batch):
    """Return each image's pixels, scaled to the range from -1 to 1."""
    images = np.stack([np.asarray(Image.open(io.BytesIO(png))) for png in batch["png"]])
    return torch.from_numpy(images).flatten(1) / 128 - 1


def count_words(batch):
    """Return each text's word counts, hashed into `FEATURE_COUNT` bins."""
    word_ids = [
        [zlib.crc32(word.encode()) % FEATURE_COUNT for word in text.split()] for text in batch["text"]
    ]
    return torch.nn.functional.one_hot(torch.tensor(word_ids), FEATURE_COUNT).sum(1).float()


TASKS = {
    "images": (write_images, decode_pixels),
    "texts": (write_texts, count_words),
    "vectors": (write_vectors, lambda batch: batch["vector"]),
}


def train(dataset, extract_features):
    """Train a classifier, and return the first step's loss, followed by each epoch's mean loss."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURE_COUNT, 32), torch.nn.ReLU(), torch.nn.Linear(32, CLASS_COUNT)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    loader = StreamingDataLoader(StreamingDataset(dataset, shuffle=True, seed=0), batch_size=64)
    losses = []
    for _ in range(EPOCH_COUNT):
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(model(extract_features(batch)), batch["cls"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return [losses[0], *np.reshape(losses, (EPOCH_COUNT, -1)).mean(axis=1)]


def main():
    """Write, ingest and train on each task's shards."""
    for name, (write_shard, extract_features) in TASKS.items():
        shards = OUTPUT_DIRECTORY / "shards" / name
        dataset = OUTPUT_DIRECTORY / "datasets" / name
        shutil.rmtree(dataset, ignore_errors=True)
        shards.mkdir(parents=True, exist_ok=True)
        for label in range(CLASS_COUNT):
            write_shard(shards / f"part-{label}", label)

        print(f"Ingesting {os.path.relpath(shards)} through the Prefect flow ...", flush=True)
        report = ingest(sources=[shards], dataset=dataset)
        print(*report.lines(), sep="\n")

        losses = train(dataset, extract_features)
        print(f"  Loss over {EPOCH_COUNT} epochs:", " -> ".join(f"{loss:.2f}" for loss in losses), end="\n\n")
        if not losses[-1] < losses[0] / 2:
            sys.exit(f"The loss on {name} did not fall by half.")
    print(f"Every model learned. Inspect a dataset with: shardmill info {os.path.relpath(dataset)}")


if __name__ == "__main__":
    main()
