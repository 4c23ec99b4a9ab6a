"""The example readers."""

import gzip
import json
import struct
from itertools import accumulate
from pathlib import Path

import pytest
import zstandard

from tests.support.ingestion import read_rows
from tests.support.media import make_tone
from tests.support.shards import write_bytes


@pytest.fixture(autouse=True)
def _run_in_examples_directory(monkeypatch):
    monkeypatch.chdir(Path(__file__).resolve().parents[2] / "examples")


def test_common_voice_reader_joins_clips_to_their_rows(tmp_path, ingest):
    clip = write_bytes(tmp_path / "clips/a.mp3", make_tone(0.5, 32000, "MP3")).read_bytes()
    table = write_bytes(tmp_path / "train.tsv", b'path\tsentence\tage\na.mp3\t"Yes, she said.\t\n')
    rules = {"mp3": {"audio": True, "store": "duration"}}
    ingest(table, to=tmp_path / "data", reader="readers:common_voice", columns=rules)
    assert read_rows(tmp_path / "data") == [
        {"path": "a.mp3", "sentence": '"Yes, she said.', "mp3": clip, "duration": 0.5}
    ]


def test_mds_reader_decodes_fixed_and_variable_size_values(tmp_path, ingest):
    columns = {"column_names": ["id", "text"], "column_encodings": ["int", "str"], "column_sizes": [8, None]}
    header = json.dumps(columns).encode()
    rows = [struct.pack("<Iq", 2, -1) + b"ab", struct.pack("<Iq", 0, 7)]
    offsets = accumulate(map(len, rows), initial=16 + len(header))
    write_bytes(tmp_path / "shard.00000.mds", b"".join([struct.pack("<4I", 2, *offsets), header, *rows]))
    ingest(tmp_path / "*.mds", to=tmp_path / "data", reader="readers:mds")
    assert read_rows(tmp_path / "data") == [{"id": -1, "text": "ab"}, {"id": 7, "text": ""}]


@pytest.mark.parametrize(("suffix", "compress"), [("zstd", zstandard.compress), ("gz", gzip.compress)])
def test_mds_reader_decodes_arrays_in_compressed_shards(tmp_path, ingest, suffix, compress):
    values = struct.pack("<2h", 7, -8)
    cells = {
        "ndarray:int16:1,2": values,
        "ndarray:int16": struct.pack("<B2B", 2 << 2, 1, 2) + values,
        "ndarray": struct.pack("<2B2H", 17, 2 << 2 | 1, 1, 2) + values,
    }
    columns = {
        "column_names": ["a", "b", "c"],
        "column_encodings": list(cells),
        "column_sizes": [4, None, None],
    }
    header = json.dumps(columns).encode()
    row = struct.pack("<2I", *map(len, list(cells.values())[1:])) + b"".join(cells.values())
    offsets = struct.pack("<3I", 1, 12 + len(header), 12 + len(header) + len(row))
    (tmp_path / f"shard.00000.mds.{suffix}").write_bytes(compress(offsets + header + row))
    ingest(tmp_path / "*.mds*", to=tmp_path / "data", reader="readers:mds")
    assert read_rows(tmp_path / "data") == [{name: [[7, -8]] for name in "abc"}]
