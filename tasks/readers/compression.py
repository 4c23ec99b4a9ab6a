"""Streaming decompression in bounded memory, which reads all frames or members and detects truncation."""

import bz2
import lzma
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from isal import igzip_lib

from shardmill.errors import BadShardError, needs_extra
from shardmill.format.content_sniffing import SNIFF_BYTES, create_wrong_format_error
from shardmill.tasks.readers.stream import ByteStream

_OUTPUT_BUFFER_BYTES = 2**19
_INPUT_BUFFER_BYTES = 2**16
"""Small, because the standard decompressors copy their unused input at the end of each member."""
_MAX_WINDOW_BYTES = 2**31

_SIGNATURES = {
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "gzip": re.compile(rb"\x1f\x8b"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"),
    "xz": re.compile(rb"\xfd7zXZ\0"),
}
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": partial(igzip_lib.IgzipDecompressor, flag=igzip_lib.DECOMP_GZIP),
    "bzip2": bz2.BZ2Decompressor,
    "xz": partial(lzma.LZMADecompressor, lzma.FORMAT_XZ, memlimit=_MAX_WINDOW_BYTES),
}
_DECOMPRESSION_ERRORS: tuple[Any, ...] = (OSError, igzip_lib.IsalError, lzma.LZMAError)

_SENTINEL = b"\xffshardmill's end mark" * 16
"""Repetitive, so that its compressed frame never contains it literally."""


def decompress(buffers: Iterable[bytes], expected_codec: str | None) -> Generator[bytes]:
    """Decompress a stream. Its signature determines the codec, as it does for `tar`.

    Args:
        buffers: The stored bytes.
        expected_codec: The codec that the file name implies. If None, uncompressed input is passed through.

    Yields:
        The decompressed bytes.

    Raises:
        BadShardError: If the data is truncated or corrupt, or is uncompressed despite `expected_codec`.
    """
    stream = ByteStream(buffers)
    prefix = stream.peek(SNIFF_BYTES)
    codec = next((name for name, signature in _SIGNATURES.items() if signature.match(prefix)), None)
    if codec == "zstd":
        yield from _decompress_zstd(stream)
    elif codec:
        yield from _decompress_members(stream, codec)
    elif expected_codec:
        raise create_wrong_format_error(f"{expected_codec} data", prefix)
    else:
        yield from stream.iter_remaining()


def _decompress_members(stream: ByteStream, codec: str) -> Iterator[bytes]:
    """Decompress concatenated members. The standard file readers treat a corrupt later one as the end."""
    pending_input = b""
    while pending_input := pending_input or stream.read(_INPUT_BUFFER_BYTES):
        pending_input = pending_input.lstrip(b"\0")  # Padding between members.
        if not pending_input:
            continue
        decompressor = _DECOMPRESSORS[codec]()
        while not decompressor.eof:
            if decompressor.needs_input and not pending_input:
                pending_input = stream.read(_INPUT_BUFFER_BYTES)
                if not pending_input:
                    raise _create_truncation_error(codec)
            try:
                output = decompressor.decompress(pending_input, _OUTPUT_BUFFER_BYTES)
            except _DECOMPRESSION_ERRORS as error:
                raise _create_corruption_error(codec, error) from None
            pending_input = b""
            yield output
        pending_input = decompressor.unused_data


def _decompress_zstd(stream: ByteStream) -> Iterator[bytes]:
    """Decompress concatenated frames.

    The library treats truncation as the end of the stream. A sentinel frame is therefore appended to the
    input, and decodes only if the frame before it is complete.
    """
    with needs_extra("flows"):
        import zstandard

    is_input_exhausted = False

    def iter_input() -> Iterator[bytes]:
        nonlocal is_input_exhausted
        yield from filter(None, stream.iter_remaining())
        is_input_exhausted = True
        yield zstandard.compress(_SENTINEL)

    input_buffers = iter_input()
    source: Any = SimpleNamespace(read=lambda size: next(input_buffers, b""))
    decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES)
    reader = decompressor.stream_reader(source, read_across_frames=True)
    final_output = b""
    try:
        for output in iter(partial(reader.read, _OUTPUT_BUFFER_BYTES), b""):
            if is_input_exhausted:
                final_output += output
            else:
                yield output
    except zstandard.ZstdError as error:
        if is_input_exhausted:
            raise _create_truncation_error("zstd") from None
        raise _create_corruption_error("zstd", error) from None
    if not final_output.endswith(_SENTINEL):
        raise _create_truncation_error("zstd")
    yield final_output.removesuffix(_SENTINEL)


def _create_truncation_error(codec: str) -> BadShardError:
    return BadShardError(f"it is truncated: its {codec} stream is incomplete. Download or write it again.")


def _create_corruption_error(codec: str, cause: object) -> BadShardError:
    return BadShardError(f"its {codec} data is corrupt ({cause}). Download or write it again.")
