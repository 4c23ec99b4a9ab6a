"""A new input format is one file and one line of the registry. Tests add both to a copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shardmill
from shardmill.discover.formats import FORMATS, get_format
from shardmill.errors import DatasetError
from shardmill.format.root import get_root_path
from shardmill.tasks.readers.base import FormatReader, TableReader
from shardmill.tasks.readers.reading import load_reader
from tests.support.ingestion import read_rows, run_cli, run_cli_json
from tests.support.shards import write_bytes

pytestmark = pytest.mark.integration

INI_ENTRY = 'InputFormat("ini", "ini:IniReader", suffixes=(".ini",), position_unit="section")'
INI_MODULE = '''
"""INI files. Each section is a row."""

import configparser
from collections.abc import Iterator
from typing import override

from shardmill.errors import BadShardError
from shardmill.tasks.readers.base import FormatReader
from shardmill.tasks.readers.inference import build_batch
from shardmill.tasks.readers.rows import ReadOptions, Rows, wrap_batch
from shardmill.tasks.readers.shard_bytes import ShardBytes


class IniReader(FormatReader):
    @override
    def read_rows(self, shard_bytes: ShardBytes, options: ReadOptions) -> Iterator[Rows]:
        parser = configparser.ConfigParser(interpolation=None)
        with shard_bytes.open_local_path(decompressed=True) as path:
            try:
                parser.read(path, encoding="utf-8")
            except (configparser.Error, UnicodeDecodeError) as error:
                raise BadShardError(f"it is not a valid INI file: {error}") from None
        rows = [{"section": name, **parser[name]} for name in parser.sections()]
        yield wrap_batch(build_batch(rows), first_position=1)
'''

INDEXED_ENTRY = 'InputFormat("indexed", "indexed:IndexedReader", table_marker="index.json")'
INDEXED_MODULE = '''
"""A table format like MDS: index.json lists the shards, and the width of their fixed-size records."""

import json
from dataclasses import dataclass, replace

import pyarrow as pa

from shardmill.discover.shard import Shard, get_table_prefix
from shardmill.storage.listing import stat_file
from shardmill.storage.store import Store
from shardmill.tasks.readers.base import TableReader
from shardmill.tasks.readers.rows import wrap_batch


@dataclass
class IndexedTable:
    url: str
    index: dict

    def list_shards(self):
        for name in self.index["shards"]:
            file = replace(stat_file(f"{self.url}/{name}"), url=get_table_prefix(self.url) + name)
            yield Shard(file, "indexed", table_entry=self.index["width"])


class IndexedReader(TableReader):
    def open_table(self, access_url, options):
        store = Store(access_url, options)
        index = json.loads(bytes(store.read("index.json")))
        return IndexedTable(store.url, index) if "width" in index else None

    def read_rows(self, shard_bytes, options):
        data = b"".join(shard_bytes.open().iter_remaining())
        width = shard_bytes.shard.table_entry
        records = [data[start : start + width] for start in range(0, len(data), width)]
        yield wrap_batch(pa.record_batch({"record": records}), first_position=1)
'''


@pytest.fixture(scope="module")
def extended_package(tmp_path_factory):
    """A directory that contains a copy of the package with the two formats."""
    directory = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(shardmill.__file__).parent, directory / "shardmill")
    (package / "tasks/readers/ini.py").write_text(INI_MODULE)
    (package / "tasks/readers/indexed.py").write_text(INDEXED_MODULE)
    registry = package / "discover/formats.py"
    entries = f"_REGISTRY = (\n    {INI_ENTRY},\n    {INDEXED_ENTRY},\n"
    registry.write_text(registry.read_text().replace("_REGISTRY = (\n", entries))
    return directory


@pytest.fixture
def use_extended_package(extended_package, tmp_path, monkeypatch):
    """Makes subprocesses import the copy."""
    monkeypatch.setenv("PYTHONPATH", str(extended_package), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("use_extended_package")
def test_new_file_format_is_discovered_decompressed_and_ingested_incrementally(write_files):
    write_files({"a.ini": b"[x]\nkey = 1\n", "lang=de/b.ini.zst": b"[y]\nkey = 2\n"})
    assert run_cli_json("ingest", "raw", "--to", "data")["shards_converted"] == 2
    Path("raw/a.ini").rename("raw/renamed.ini")
    write_files({"c.conf": b"[z]\nkey = 3\n"})
    report = run_cli_json("ingest", "raw", "raw/c.conf", "--format", "ini", "--to", "data")
    assert report["shards_converted"] == 1
    assert read_rows("data") == [
        {"section": "x", "key": "1", "lang": None},
        {"section": "y", "key": "2", "lang": "de"},
        {"section": "z", "key": "3", "lang": None},
    ]


@pytest.mark.usefixtures("use_extended_package")
def test_new_file_format_appears_in_head_messages_and_json_schema(write_files):
    write_files({"a.ini": b"[x]\nkey = 1\n", "invalid.ini": b"key = 1\n", "a.xml": b"<a/>"})
    assert run_cli("head", "raw/a.ini").stdout.splitlines()[0] == "section 1"
    assert "invalid.ini: it is not a valid INI file" in run_cli("head", "raw/invalid.ini").stderr
    assert ".ini, " in run_cli("head", "raw/a.xml").stderr
    program = (
        "import json; from shardmill.tasks.config.settings import Settings; "
        "print(json.dumps(Settings.model_json_schema()))"
    )
    schema = json.loads(subprocess.check_output([sys.executable, "-c", program]))
    format_names = schema["properties"]["format"]["anyOf"][0]["enum"]
    assert "ini" in format_names
    assert "indexed" not in format_names


@pytest.mark.usefixtures("use_extended_package")
def test_new_table_format_gives_exactly_the_shards_that_its_index_lists(write_files):
    def write_index(*names):
        write_files({"index.json": json.dumps({"shards": names, "width": 2}).encode()})

    write_files({"0.bin": b"aabb", "1.bin": b"cc", "2.bin": b"dd"})
    write_index("0.bin", "1.bin")
    run_cli_json("ingest", "raw", "--to", "data")
    assert [row["record"] for row in read_rows("data")] == [b"aa", b"bb", b"cc"]

    write_index("1.bin", "2.bin")
    write_bytes(Path("other/index.json"), b'{"written_by": "another tool"}')
    write_bytes(Path("other/a.ini"), b"")
    assert run_cli_json("ingest", "raw", "other", "--to", "data")["shards_converted"] == 2
    assert [row["record"] for row in read_rows("data")] == [b"cc", b"dd"]


@pytest.mark.parametrize("input_format", FORMATS.values(), ids=FORMATS)
def test_entry_names_a_reader_of_its_type(input_format):
    reader = load_reader(input_format.name)
    assert isinstance(reader, FormatReader)
    assert isinstance(reader, TableReader) == (input_format.table_marker is not None)


def test_dataset_marker_is_the_first_root():
    assert get_format("dataset").table_marker == get_root_path(1)


def test_format_recorded_by_a_later_release_asks_for_an_upgrade():
    with pytest.raises(DatasetError, match=r"format='future'\. Upgrade"):
        load_reader("future")
