"""Small shards for tests. Each writer compresses according to the suffix, and returns the path."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

COMPRESSORS = {
    ".bz2": bz2.compress,
    ".gz": gzip.compress,
    ".tgz": gzip.compress,
    ".xz": lzma.compress,
    ".zst": zstandard.compress,
    ".zstd": zstandard.compress,
}


def write_bytes(path, data):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(COMPRESSORS.get(path.suffix.lower(), bytes)(data))
    return path


def encode_jsonl(rows):
    """Encode a line for each row. A row of bytes is written unchanged."""
    lines = (row if isinstance(row, bytes) else json.dumps(row, ensure_ascii=False).encode() for row in rows)
    return b"".join(line + b"\n" for line in lines)


def write_jsonl(path, rows):
    return write_bytes(path, encode_jsonl(rows))


def encode_tar(members, tar_format=tarfile.PAX_FORMAT):
    """Archive `(name, content)` pairs or a dict of them, and `TarInfo`s for links and directories.

    Content that is neither bytes nor text is written as JSON.
    """
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w", format=tar_format) as archive:
        for member in members.items() if isinstance(members, dict) else members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
                continue
            name, content = member
            if not isinstance(content, bytes):
                content = (content if isinstance(content, str) else json.dumps(content)).encode()
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return sink.getvalue()


def write_tar(path, members, tar_format=tarfile.PAX_FORMAT):
    return write_bytes(path, encode_tar(members, tar_format))


def write_parquet(path, data, **options):
    """Write a table, a dict of columns, or a list of rows that have the same keys."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(data, pa.Table):
        data = pa.Table.from_pylist(data) if isinstance(data, list) else pa.table(data)
    pq.write_table(data, path, **options)
    return Path(path)
