import json

import pytest
import zstandard

from benchmarks.cells import CELLS
from benchmarks.generate import generate_shards
from benchmarks.publish import describe_machine, format_row, save_rounds

pytestmark = pytest.mark.integration


def read_shards(directory):
    return [path.read_bytes() for path in sorted(directory.iterdir())]


@pytest.mark.parametrize("name", ["text", "images", "ragged"])
def test_generation_is_deterministic(name, tmp_path):
    for attempt in "ab":
        generate_shards(name, 0.0002, tmp_path / attempt)
    assert read_shards(tmp_path / "a") == read_shards(tmp_path / "b")
    assert len(set(read_shards(tmp_path / "a"))) == 4


def test_text_compresses_about_as_english_does(tmp_path):
    generate_shards("text", 0.002, tmp_path)
    shard = read_shards(tmp_path)[0]
    assert 2.4 < len(zstandard.decompress(shard)) / len(shard) < 3.1


def test_a_tenth_of_the_crawl_is_duplicates(tmp_path):
    generate_shards("crawl", 0.0001, tmp_path)
    texts = [
        json.loads(line)["text"]
        for data in read_shards(tmp_path)
        for line in zstandard.decompress(data).splitlines()
    ]
    assert (len(texts), len(set(texts))) == (1000, 900)


def test_ratios_are_taken_within_rounds():
    rounds = [
        {
            "shardmill": {"seconds": shardmill_seconds, "memory": 10**9},
            "hf": {"seconds": peer_seconds, "shuffle": 0.5},
        }
        for shardmill_seconds, peer_seconds in [(1, 3), (2, 4), (10, 10)]
    ]
    assert format_row(CELLS[0], rounds)[-1] == "hf **2.0x** (1.0 to 3.0), shuffling at 50%"


def test_a_cell_is_saved_under_the_machine_that_measured_it_last(tmp_path):
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"first": {"text": [1], "tokens": [2]}, "second": {"text": [3]}}))
    save_rounds(path, "text", [4])
    assert json.loads(path.read_text()) == {"first": {"tokens": [2]}, describe_machine(): {"text": [4]}}
