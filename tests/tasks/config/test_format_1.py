"""Format 1 parsed special tokens in a document's text, and appends to its datasets keep doing so."""

from pathlib import Path

import pytest

from shardmill.errors import DatasetError
from shardmill.format.root_lookup import find_root
from shardmill.storage.store import Store
from shardmill.table.commit import commit_update, create_next_root
from shardmill.tasks.executors.auto_executor import AutoExecutor
from shardmill.tasks.maintenance.repair import RepairOptions, repair_sources
from shardmill.tasks.progress import Observer
from tests.support.ingestion import read_rows
from tests.support.shards import write_jsonl

pytestmark = pytest.mark.integration

TOKENIZER = (
    '{"version":"1.0","truncation":null,"padding":null,"added_tokens":[{"id":6,"content":"<end>",'
    '"single_word":false,"lstrip":false,"rstrip":false,"normalized":false,"special":true}],"normalizer":null,'
    '"pre_tokenizer":{"type":"Whitespace"},"post_processor":null,"decoder":null,"model":{"type":"WordLevel",'
    '"vocab":{"?":0,"one":1,"two":2,"<":3,">":4,"end":5},"unk_token":"?"}}'
)
TOKENIZE = {"tokenizer": "tokenizer.json", "end_token": "<end>"}
STORED_SETTINGS = {
    "tokenize": TOKENIZE,
    "keep": ["tokens"],
    "fingerprint": "a1a6fa653965a25149dc94af35b6be6c",
}
"""The settings that release 0.1.0 stored for `TOKENIZE`."""
PARSED_IDS, TEXT_IDS = [1, 6, 2, 6], [1, 3, 5, 4, 2, 6]


@pytest.fixture
def append_shard(ingest, tmp_path, monkeypatch):
    """Appends a shard to a dataset with one document and format 1's settings, and returns all ids."""
    monkeypatch.chdir(tmp_path)
    Path("tokenizer.json").write_text(TOKENIZER)

    def append_shard(name, rebuild=False, **changes):
        write_jsonl(tmp_path / f"raw/{name}.jsonl", [{"text": "one <end> two", "name": name}])
        ingest("raw", to="data", tokenize=TOKENIZE | changes, keep="tokens", rebuild=rebuild)
        return [row["tokens"] for row in read_rows("data")]

    append_shard("a", parse_special_tokens=True)
    commit_update(Store("data"), lambda root: create_next_root(root, "ingest", {}, settings=STORED_SETTINGS))
    return append_shard


@pytest.mark.parametrize("first_changes", [{}, {"parse_special_tokens": True}])
def test_appends_keep_parsing_special_tokens(append_shard, first_changes):
    assert append_shard("b", **first_changes) == [PARSED_IDS] * 2
    assert append_shard("c") == [PARSED_IDS] * 3
    assert append_shard("d", parse_special_tokens=True) == [PARSED_IDS] * 4
    assert find_root(Store("data")).settings["tokenize"]["parse_special_tokens"] is True


def test_changed_settings_are_rejected_before_and_after_an_append(append_shard):
    for name in "bc":
        with pytest.raises(DatasetError, match=r'tokenize was .*"parse_special_tokens": true}, and is now'):
            append_shard(name, parse_special_tokens=False)
        with pytest.raises(DatasetError, match="other settings"):
            append_shard(name, end_token="two")
        append_shard(name)


def test_rebuild_applies_the_current_default_to_every_row(append_shard):
    assert append_shard("b", rebuild=True) == [TEXT_IDS] * 2
    assert append_shard("c") == [TEXT_IDS] * 3


def test_repair_reproduces_the_ids_and_allows_appends(append_shard, scheduler, tmp_path):
    next(tmp_path.glob("data/chunks/*")).unlink()
    with AutoExecutor(scheduler=scheduler) as executor:
        repair_sources(Store("data"), [str(tmp_path / "raw/a.jsonl")], RepairOptions(), executor, Observer())
    assert append_shard("b") == [PARSED_IDS] * 2
