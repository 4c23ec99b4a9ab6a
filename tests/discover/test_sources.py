"""Resolving files, directories and patterns to shards."""

import json
import os
from pathlib import Path

import pytest

from shardmill.discover.sources import discover_shards
from shardmill.errors import NotFoundError, ShardmillError, StorageError, UsageError
from tests.support.permissions import deny_listing


class SourceDirectory:
    """A directory on disk or on S3. Paths are relative to it."""

    def __init__(self, url, write_file):
        self.url = url
        self._write_file = write_file

    def write_files(self, *names, content=b'{"id": 1}\n'):
        for name in names:
            self._write_file(f"{self.url}/{name}", content)

    def discover_shards(self, *sources, dataset="/nowhere", exclude=()):
        urls = [f"{self.url}/{source}" for source in sources]
        return discover_shards(urls, dataset=dataset, exclude=exclude)

    def strip_prefix(self, urls):
        return [url.removeprefix(f"{self.url}/") for url in urls]


@pytest.fixture(params=["disk", "s3"])
def directory(request, tmp_path):
    if request.param == "s3":
        url = f"{request.getfixturevalue('bucket')}/raw"
        return SourceDirectory(url, request.getfixturevalue("s3").pipe_file)

    def write_local_file(path, content):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content)

    return SourceDirectory(f"{tmp_path}/raw", write_local_file)


def test_shards_are_discovered_in_any_letter_case_and_sorted(directory):
    names = [
        "A.JSONL",
        "b.ndjson.ZST",
        "c.json.gz",
        "d.tar.bz2",
        "e.tgz",
        "f/g.parquet",
        "h.pq",
        "i.jsonl.xz",
    ]
    directory.write_files(*reversed(names), "j.jsonl.zstd")
    assert directory.strip_prefix(directory.discover_shards("").shards) == [*names, "j.jsonl.zstd"]


def test_auxiliary_files_are_listed_as_ignored(directory):
    auxiliary_names = ["_SUCCESS", ".a.jsonl.crc", ".DS_Store", "._a.jsonl", "README.md"]
    directory.write_files(
        "a.jsonl", *auxiliary_names, "_temporary/0/part.jsonl", ".ipynb_checkpoints/a.jsonl"
    )
    directory.write_files("stats.json", "dataset_info.json", content=b'\xef\xbb\xbf{\n "rows": 1\n}')
    discovery = directory.discover_shards("")
    assert directory.strip_prefix(discovery.shards) == ["a.jsonl"]
    assert {*auxiliary_names, "stats.json", "dataset_info.json"} <= set(
        directory.strip_prefix(discovery.ignored)
    )


def test_file_with_rows_is_data_despite_a_side_file_name(directory):
    directory.write_files("teams.jsonl")
    directory.write_files("player_stats.json", content=b'[{"id": 1}]')
    directory.write_files("metadata.json", content=b'{"id": 1}\n{"id": 2}\n')
    assert len(directory.discover_shards("").shards) == 3


def test_img2dataset_directory_gives_only_its_tars(directory):
    directory.write_files("00000.tar", "00000.parquet", "00000_stats.json", "other.tar", "other.parquet")
    assert directory.strip_prefix(directory.discover_shards("").shards) == [
        "00000.tar",
        "other.parquet",
        "other.tar",
    ]


def test_globs_and_braces_match_the_expected_files(directory):
    directory.write_files("t-00.tar", "t-01.tar", "t-02.tar", "x/t-03.tar", "x/y/t-04.tar", "x/y/u.jsonl")
    for pattern, expected in {
        "*.tar": ["t-00.tar", "t-01.tar", "t-02.tar"],
        "t-0[12].tar": ["t-01.tar", "t-02.tar"],
        "*/t-0?.tar": ["x/t-03.tar"],
        "x/**/*.tar": ["x/t-03.tar", "x/y/t-04.tar"],
        "x/*": ["x/t-03.tar", "x/y/t-04.tar", "x/y/u.jsonl"],
        "t-{00..01}.tar": ["t-00.tar", "t-01.tar"],
        "{x/y,x}/*.tar": ["x/t-03.tar", "x/y/t-04.tar"],
    }.items():
        assert directory.strip_prefix(directory.discover_shards(pattern).shards) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("*.tar", r"raw/\*\.tar matches no file"),
        ("gone/*.jsonl", r"gone/\*\.jsonl matches no file"),
        ("p-{0..2}.jsonl", r"no file or directory .*p-1\.jsonl, a member of .*p-\{0\.\.2\}"),
        ("gone", "no file or directory .*gone"),
        ("xml", r"xml gives no shard, only t\.xml"),
        ("xml/t.xml", r"t\.xml gives no shard"),
    ],
)
def test_source_without_shards_raises_even_beside_a_valid_source(directory, source, message):
    directory.write_files("p-0.jsonl", "p-2.jsonl", "xml/t.xml")
    with pytest.raises(NotFoundError, match=message):
        directory.discover_shards("p-0.jsonl", source)


def test_missing_bucket_is_reported_as_such(bucket):
    with pytest.raises(StorageError, match="the bucket does not exist"):
        discover_shards([f"{bucket}-typo/*.tar"])


def test_auxiliary_files_from_shell_expansion_are_ignored(directory):
    directory.write_files("a.jsonl", "_SUCCESS", "README.md")
    assert directory.strip_prefix(directory.discover_shards("README.md", "_SUCCESS", "a.jsonl").shards) == [
        "a.jsonl"
    ]
    with pytest.raises(NotFoundError, match="gives no shard"):
        directory.discover_shards("README.md")


def test_existing_path_with_special_characters_is_not_a_pattern(directory):
    names = ["d[1]/é ü [x].jsonl", "d[1]/{a,b}.jsonl"]
    directory.write_files(*names, "d1/other.jsonl")
    for source in ("d[1]", "d[1]/*.jsonl"):
        assert directory.strip_prefix(directory.discover_shards(source).shards) == sorted(names)
    for name in names:
        assert directory.strip_prefix(directory.discover_shards(name).shards) == [name]


def test_dataset_files_inside_the_source_directory_are_skipped(directory):
    manifest = f"manifests/{'0' * 32}.chunks.parquet"
    directory.write_files("a.jsonl", "out/versions/0000000001.json", f"out/{manifest}", f"other/{manifest}")
    discovery = directory.discover_shards("", dataset=f"{directory.url}/out")
    assert directory.strip_prefix(discovery.shards) == ["a.jsonl"]
    assert directory.strip_prefix(discovery.ignored) == [f"other/{manifest}"]
    assert len(directory.discover_shards("a.jsonl", "out", dataset=f"{directory.url}/out").shards) == 1


def test_hive_directories_count_only_below_the_source(directory):
    directory.write_files("year=1/split=train/lang=007/a.parquet")
    for source, expected in {
        "year=1": {"split": "train", "lang": "007"},
        "year=1/*/*/*.parquet": {"split": "train", "lang": "007"},
        "year=1/split=train/lang={007,007}/a.parquet": {"lang": "007"},
        "year=1/split=train/lang=007/a.parquet": {},
    }.items():
        [shard] = directory.discover_shards(source).shards.values()
        assert json.loads(shard.partition) == expected


@pytest.mark.parametrize(
    "pattern", ["b.jsonl", "b*", "old", "old/*.jsonl", "*/old/*", "{b,c}.jsonl", "URL/old/"]
)
def test_exclude_accepts_a_name_a_glob_a_directory_or_a_full_path(directory, pattern):
    directory.write_files("a.jsonl", "old/b.jsonl")
    discovery = directory.discover_shards("", exclude=[pattern.replace("URL", directory.url)])
    assert (directory.strip_prefix(discovery.shards), directory.strip_prefix(discovery.excluded)) == (
        ["a.jsonl"],
        ["old/b.jsonl"],
    )


def test_exclude_does_not_match_ancestors_of_the_source(directory):
    directory.write_files("a.jsonl", "raw.jsonl")
    assert directory.strip_prefix(directory.discover_shards("", exclude=["*raw*", "t*"]).shards) == [
        "a.jsonl"
    ]


def test_side_file_is_data_only_if_it_is_the_named_source(directory):
    directory.write_files("a.jsonl", "emptied/stats.json")
    with pytest.raises(NotFoundError, match="emptied gives no shard"):
        directory.discover_shards("a.jsonl", "emptied")
    assert len(directory.discover_shards("emptied/stats.json").shards) == 1


def test_is_missing_is_true_only_for_urls_that_the_sources_match(directory):
    directory.write_files("a.jsonl")
    discovery = directory.discover_shards("*.jsonl", exclude=["skip*"])
    names = ["a.jsonl", "b.jsonl", "b.tar", "sub/b.jsonl", "skip.jsonl"]
    assert [name for name in names if discovery.is_missing(f"{directory.url}/{name}")] == ["b.jsonl"]
    assert not discovery.is_missing(f"{directory.url}2/b.jsonl")


def test_file_reached_by_several_paths_is_discovered_once(tmp_path, monkeypatch):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/a.jsonl").write_text("{}")
    (tmp_path / "raw/loop").symlink_to(tmp_path / "raw")
    (tmp_path / "shortcut").symlink_to(tmp_path / "raw")
    monkeypatch.chdir(tmp_path)
    sources = ["raw", "./raw/*.jsonl", "raw/../raw/a.jsonl", f"file://{tmp_path}/raw", "shortcut"]
    assert list(discover_shards(sources).shards) == [f"{tmp_path}/raw/a.jsonl"]


def test_unlistable_directory_raises(tmp_path):
    (tmp_path / "locked").mkdir()
    (tmp_path / "a.jsonl").write_text("{}")
    with deny_listing("locked"), pytest.raises(StorageError, match=r"list .*locked: Permission"):
        discover_shards([str(tmp_path)])


def test_non_utf8_name_is_rejected(tmp_path):
    (tmp_path / os.fsdecode(b"caf\xe9.jsonl")).write_text("{}")
    with pytest.raises(ShardmillError, match="not UTF-8"):
        discover_shards([str(tmp_path)])


def test_brace_range_above_the_member_limit_is_rejected(monkeypatch):
    monkeypatch.setattr("shardmill.discover.patterns.MAX_MEMBERS", 100)
    with pytest.raises(UsageError, match="more than 100 members"):
        discover_shards(["{0..99999}{0..99999}.tar"])
