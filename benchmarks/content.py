"""Seeded columns that cost a codec about what real data does: Zipf words and tokens, and true JPEGs."""

import io
from collections.abc import Callable
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import soundfile
from numpy.random import Generator
from PIL import Image

VOCABULARY = 50_257
LATIN = "eeeeeeetttttaaaaooooiiiinnnnsssshhhrrrddllccuummwfgypbvk"
DISTINCT_JPEGS = 256
"""In one shard. They repeat further apart than any tool's compression window."""


@cache
def _compute_zipf_quantiles(exponent: float) -> np.ndarray:
    weights = (np.arange(VOCABULARY) + 2.7) ** -exponent
    return np.searchsorted(np.cumsum(weights / weights.sum()), np.arange(2**20) / 2**20).astype(np.int32)


def draw_zipf(rng: Generator, count: int, exponent: float = 1.0) -> np.ndarray:
    return _compute_zipf_quantiles(exponent)[rng.integers(2**20, size=count, dtype=np.int32)]


@cache
def _build_vocabulary() -> pa.Array:
    """Common words are short. A few end a clause, or need an escape in JSON."""
    rng = np.random.default_rng(0)
    lengths = 1 + rng.poisson(0.8 * np.log(np.arange(VOCABULARY) + 4))
    letters = "".join(rng.choice(list(LATIN), lengths.sum()))
    marks = rng.choice(["", ",", ".", ".\n", '"'], VOCABULARY, p=[0.88, 0.06, 0.04, 0.015, 0.005])
    ends = lengths.cumsum()
    return pa.array(
        [letters[end - length : end] + mark for end, length, mark in zip(ends, lengths, marks, strict=True)]
    )


def build_lists(values: pa.Array | np.ndarray, lengths: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), values)


def build_vectors(values: np.ndarray, width: int) -> pa.Array:
    return build_lists(values, np.full(len(values) // width, width))


def _draw_lengths(rng: Generator, row_count: int, mean: float) -> np.ndarray:
    """Draw log-normal lengths, like those of documents."""
    return 1 + (mean * rng.lognormal(-0.32, 0.8, row_count)).astype(np.int64)


def generate_text(rng: Generator, row_count: int, mean_word_count: float) -> pa.Array:
    lengths = _draw_lengths(rng, row_count, mean_word_count)
    drawn = _build_vocabulary().take(draw_zipf(rng, lengths.sum(), exponent=1.15))
    return pc.binary_join(build_lists(drawn, lengths), " ")


def _generate_image(rng: Generator) -> Image.Image:
    """Generate an image that, like a photograph, has detail at every scale."""
    canvas = np.full((1024, 1024, 3), 128, np.float32)
    for cells, strength, channels in ((8, 0.9, 3), (32, 0.4, 3), (128, 0.25, 1), (512, 0.14, 1)):
        noise = Image.fromarray(rng.integers(256, size=(cells, cells, 3), dtype=np.uint8))
        layer = np.asarray(noise.resize((1024, 1024), Image.Resampling.BICUBIC), np.float32)
        canvas += strength * (layer[..., :channels] - 128)
    return Image.fromarray(canvas.clip(0, 255).astype(np.uint8))


def generate_jpegs(
    rng: Generator, row_count: int, width: int, height: int, quality: int = 85, **options: int
) -> pa.Array:
    image, files = _generate_image(rng), []
    for left, top in rng.integers(1024 - width, size=(min(row_count, DISTINCT_JPEGS), 2)).tolist():
        file = io.BytesIO()
        image.crop((left, top, left + width, top + height)).save(file, "JPEG", quality=quality, **options)
        files.append(file.getvalue())
    return pa.array(files).take(np.arange(row_count) % len(files))


def _generate_speech(rng: Generator, row_count: int) -> pa.Array:
    """Generate modulated harmonics with noise. Durations are log-normal, from 1 to 30 seconds."""
    times = np.arange(30 * 44_100) / 44_100
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(3 * times)) / 44_100
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 12)) * np.sin(9 * times) ** 2
    samples, files = 0.2 * voice + 0.002 * _draw_normal(rng, len(times)), []
    for seconds in rng.lognormal(np.log(6), 0.55, row_count).clip(1, 30):
        file = io.BytesIO()
        soundfile.write(file, samples[: int(seconds * 44_100)], 44_100, format="FLAC")
        files.append(file.getvalue())
    return pa.array(files)


def _draw_normal(rng: Generator, count: int) -> np.ndarray:
    return rng.standard_normal(count, np.float32)


def _generate_ragged_vectors(rng: Generator, row_count: int) -> pa.Array:
    lengths = rng.integers(1, 49, row_count)
    return build_lists(build_vectors(_draw_normal(rng, lengths.sum() * 128), 128), lengths)


def _generate_documents(rng: Generator, row_count: int) -> pa.Array:
    lengths = _draw_lengths(rng, row_count, 600)
    return build_lists(draw_zipf(rng, lengths.sum()), lengths)


CONTENT: dict[str, Callable[[Generator, int], dict[str, pa.Array]]] = {
    "text": lambda rng, row_count: {"text": generate_text(rng, row_count, 388)},
    "gzipped": lambda rng, row_count: {"text": generate_text(rng, row_count, 388)},
    "csv": lambda rng, row_count: {"text": generate_text(rng, row_count, 388)},
    "crawl": lambda _, row_count: {"text": generate_text(np.random.default_rng(0), row_count, 48)},
    "images": lambda rng, row_count: {"jpg": generate_jpegs(rng, row_count, 256, 256)},
    "tokens": lambda rng, row_count: {"tokens": build_vectors(draw_zipf(rng, row_count * 2048), 2048)},
    "large": lambda rng, row_count: {"bin": pa.array([rng.bytes(5_000_000) for _ in range(row_count)])},
    "ragged": lambda rng, row_count: {"vectors": _generate_ragged_vectors(rng, row_count)},
    "photos": lambda rng, row_count: {"jpg": generate_jpegs(rng, row_count, 500, 375, 95, subsampling=0)},
    "speech": lambda rng, row_count: {"flac": _generate_speech(rng, row_count)},
    "loose": lambda rng, row_count: {"jpg": generate_jpegs(rng, row_count, 176, 176)},
    "documents": lambda rng, row_count: {"tokens": _generate_documents(rng, row_count)},
}
"""For each workload, the columns that do not follow from the id."""
