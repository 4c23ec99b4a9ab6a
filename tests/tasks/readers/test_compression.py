"""Streaming decompression: concatenation, truncation, corruption and memory bounds."""

import gzip
import struct
import tracemalloc

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import BadShardError
from shardmill.sizes import MiB
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.compression import decompress
from tests.support.effort import get_repeat_count
from tests.support.shards import COMPRESSORS, encode_jsonl
from tests.tasks.readers.helpers import read_shards

ROWS = [{"id": n} for n in range(30)]
HALVES = encode_jsonl(ROWS)[:101], encode_jsonl(ROWS)[101:]
SKIPPABLE_FRAME = struct.pack("<II", 0x184D2A53, 5) + b"index"


def write_shard(tmp_path, suffix, data):
    path = tmp_path / f"a.jsonl{suffix}"
    path.write_bytes(data)
    return path


def compress_without_size(data, **parameters):
    """Return a frame with no content size, as the `zstd` command writes for piped input."""
    parameters = zstandard.ZstdCompressionParameters(**parameters)
    writer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return writer.compress(data) + writer.flush()


@pytest.mark.parametrize("suffix", [".zst", ".zstd", ".gz", ".bz2", ".xz"])
def test_concatenated_frames_or_members_yield_all_rows(tmp_path, suffix):
    parts = [COMPRESSORS[suffix](data) for data in (HALVES[0], b"", HALVES[1])]
    assert read_shards(write_shard(tmp_path, suffix, b"".join(parts))).rows == ROWS


@pytest.mark.parametrize("suffix", [".zst", ".gz", ".bz2", ".xz"])
def test_corrupt_later_frame_is_not_treated_as_end_of_stream(tmp_path, suffix):
    first, second = map(COMPRESSORS[suffix], HALVES)
    with pytest.raises(BadShardError, match="corrupt"):
        read_shards(write_shard(tmp_path, suffix, first + b"?" + second[1:]))


def test_skippable_frames_and_frames_without_a_size_are_read(tmp_path):
    data = (
        SKIPPABLE_FRAME
        + compress_without_size(HALVES[0])
        + SKIPPABLE_FRAME
        + compress_without_size(HALVES[1])
        + SKIPPABLE_FRAME
    )
    assert read_shards(write_shard(tmp_path, ".zst", data)).rows == ROWS


def test_maximum_zstd_window_is_read(tmp_path):
    frame = bytearray(compress_without_size(encode_jsonl(ROWS)))
    frame[5] = (31 - 10) << 3  # What --long=31 declares, without the memory that compressing with it needs.
    assert zstandard.get_frame_parameters(frame).window_size == 2**31
    assert read_shards(write_shard(tmp_path, ".zst", frame)).rows == ROWS


def test_frame_truncated_at_a_line_end_is_rejected(tmp_path):
    writer = zstandard.ZstdCompressor().compressobj()
    data = writer.compress(encode_jsonl(ROWS)) + writer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    with pytest.raises(BadShardError, match="truncated"):
        read_shards(write_shard(tmp_path, ".zst", data))


def test_zstd_checksum_mismatch_rejects_the_shard(tmp_path):
    with pytest.raises(BadShardError, match="checksum"):
        read_shards(
            write_shard(
                tmp_path, ".zst", compress_without_size(encode_jsonl(ROWS), write_checksum=1)[:-4] + bytes(4)
            )
        )


def test_zero_padding_after_gzip_is_ignored(tmp_path):
    assert (
        read_shards(write_shard(tmp_path, ".gz", gzip.compress(encode_jsonl(ROWS)) + bytes(99))).rows == ROWS
    )


@pytest.mark.parametrize(("name", "prefix"), [("a.jsonl.zst", b""), ("a.json.gz", b"[")])
def test_decompression_bomb_is_rejected_in_bounded_memory(tmp_path, monkeypatch, name, prefix):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 4 * MiB)
    compress = COMPRESSORS[name[name.rindex(".") :]]
    (tmp_path / name).write_bytes(compress(prefix + b'{"a": "') + compress(b"a" * 2**24) * 256)
    tracemalloc.start()
    try:
        with pytest.raises(BadShardError, match="limit of 4 MiB"):
            read_shards(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 32 * MiB
    finally:
        tracemalloc.stop()


@settings(max_examples=get_repeat_count(40, 400))
@given(
    contents=st.lists(
        st.tuples(st.binary(max_size=9), st.sampled_from([1, 300, 2**16, 2**19])), min_size=1, max_size=3
    ),
    compress=st.sampled_from(
        [zstandard.compress, compress_without_size, lambda data: gzip.compress(data, 1)]
    ),
    buffer_size=st.integers(1, 5000),
)
def test_output_is_independent_of_input_buffer_size(contents, compress, buffer_size):
    frames = [unit * count for unit, count in contents]
    data = b"".join(map(compress, frames))
    buffers = [data[start : start + buffer_size] for start in range(0, len(data), buffer_size)]
    assert b"".join(decompress(buffers, None)) == b"".join(frames)
