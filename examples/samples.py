"""Small synthetic shards, which the examples use by default.

Each `write_` function fills `directory`, and returns the source or sources to ingest.
"""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

COLOURS = ["red", "green", "blue", "yellow", "purple", "orange", "white", "black"]


def write_corpora(directory: Path) -> list[str]:
    """Write two corpora of JSON Lines: 600 documents of prose, and 200 of code."""
    rng = np.random.default_rng(0)

    def make_prose_line():
        return "The {} boat passed the {} house.".format(*rng.choice(COLOURS, 2))

    def make_code_line():
        return "total = add({}, {})".format(*rng.integers(10, size=2))

    sources = []
    for name, document_count, make_line in [("prose", 600, make_prose_line), ("code", 200, make_code_line)]:
        corpus_directory = directory / name
        corpus_directory.mkdir(parents=True, exist_ok=True)
        with open(corpus_directory / "0.jsonl", "w") as file:
            for _ in range(document_count):
                lines = [make_line() for _ in range(rng.integers(1, 12))]
                print(json.dumps({"text": "\n".join(lines)}), file=file)
        sources.append(str(corpus_directory))
    return sources


def write_chats(directory: Path, chat_count: int) -> str:
    """Write JSON Lines of conversations, in which the assistant repeats a colour."""
    rng = np.random.default_rng(chat_count)
    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / "0.jsonl", "w") as file:
        for _ in range(chat_count):
            messages = []
            for colour in rng.choice(COLOURS, rng.integers(1, 4)):
                messages.append({"role": "user", "content": f"The boat is {colour}. What colour is it?"})
                messages.append({"role": "assistant", "content": f"It is {colour}."})
            print(json.dumps({"messages": messages}), file=file)
    return str(directory)


def write_captioned_images(directory: Path) -> str:
    """Write a WebDataset tar of images, captions and scores. A caption with a low score is random."""
    rng = np.random.default_rng(0)
    directory.mkdir(parents=True, exist_ok=True)
    with tarfile.open(directory / "0.tar", "w") as archive:
        for index in range(1000):
            colour, random_colour = rng.choice(COLOURS, 2)
            similarity = rng.random()
            caption_colour = colour if similarity > 0.3 else random_colour
            jpeg = io.BytesIO()
            Image.new("RGB", rng.integers(40, 90, size=2).tolist(), colour).save(jpeg, "JPEG")
            members = {
                "jpg": jpeg.getvalue(),
                "txt": f"a {caption_colour} picture".encode(),
                "json": json.dumps({"similarity": similarity}).encode(),
            }
            for extension, content in members.items():
                header = tarfile.TarInfo(f"{index:05}.{extension}")
                header.size = len(content)
                archive.addfile(header, io.BytesIO(content))
    return str(directory)


def write_class_directories(directory: Path) -> str:
    """Write a subdirectory of noisy JPEGs for each colour, unless `directory` exists."""
    if directory.exists():
        return str(directory)
    rng = np.random.default_rng(0)
    for colour in COLOURS:
        (directory / colour).mkdir(parents=True)
        for index in range(60):
            width, height = rng.integers(40, 90, size=2).tolist()
            noise = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
            image = Image.blend(Image.new("RGB", (width, height), colour), noise, 0.4)
            image.save(directory / colour / f"{index}.jpg")
    return str(directory)


def write_recordings(directory: Path) -> str:
    """Write FLAC files with transcripts, unless `directory` exists. Each word is half a second of a tone."""
    import soundfile

    if directory.exists():
        return str(directory)
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    sample_rate = 22050
    times = np.arange(sample_rate // 2) / sample_rate
    for index in range(60):
        word_ids = rng.integers(len(COLOURS), size=rng.integers(1, 5))
        waveform = 0.5 * np.sin(1500 * (1 + word_ids[:, None]) * times).ravel()
        soundfile.write(directory / f"{index}.flac", waveform, sample_rate)
        (directory / f"{index}.txt").write_text(" ".join(COLOURS[word_id] for word_id in word_ids))
    return str(directory)


def write_embeddings(directory: Path) -> str:
    """Write Parquet files of 32-dimensional vectors. Each file holds one class, as raw data often does."""
    rng = np.random.default_rng(0)
    directory.mkdir(parents=True, exist_ok=True)
    for label, centre in enumerate(rng.normal(size=(10, 32))):
        vectors = rng.normal(centre, 1.5, (200, 32)).astype(np.float32)
        columns = {
            "id": np.arange(200) + 200 * label,
            "embedding": pa.FixedSizeListArray.from_arrays(vectors.ravel(), 32),
            "label": [label] * 200,
        }
        path = directory / f"{label}.parquet"
        if not path.exists():  # A loader cannot resume on Parquet files that have been rewritten.
            pq.write_table(pa.table(columns), path, row_group_size=50)
    return str(directory)
