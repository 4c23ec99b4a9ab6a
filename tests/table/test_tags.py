import pytest

from shardmill.errors import DatasetError, UsageError
from shardmill.format.root_lookup import find_root
from shardmill.storage.store import Store
from shardmill.table import tags
from shardmill.table.commit import create_next_root
from shardmill.table.gc import collect_garbage
from shardmill.table.tags import delete_tag, set_tag
from tests.support.ingestion import read_ids
from tests.support.versions import commit_source, wait_for_clock_tick


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    commit_source(store, [1])
    commit_source(store, [2], replace=True)
    return store


def test_tag_keeps_its_version_after_later_commits(store):
    assert set_tag(store, "v1.0") == 2
    commit_source(store, [3])
    assert read_ids(store.url, "v1.0") == [2]
    assert read_ids(store.url) == [2, 3]


def test_tag_moves_only_with_move(store):
    set_tag(store, "best", 1)
    with pytest.raises(DatasetError, match=r"is on version 1\. Pass --move"):
        set_tag(store, "best", 2)
    set_tag(store, "best", 2, move=True)
    assert find_root(store).tags == {"best": 2}


def test_repeating_a_tag_publishes_nothing(store):
    set_tag(store, "best", 1)
    set_tag(store, "best", "1")
    assert find_root(store).version == 3


@pytest.mark.parametrize("name", ["latest", "7", "-7", "", "a b", "a\n", "x" * 101])
def test_invalid_or_ambiguous_name_is_rejected(store, name):
    with pytest.raises(UsageError, match="cannot be a tag"):
        set_tag(store, name)


@pytest.mark.parametrize("version", [0, 3, -1])
def test_nonexistent_version_cannot_be_tagged(store, version):
    with pytest.raises(DatasetError, match="has no version"):
        set_tag(store, "best", version)


def test_deleting_a_misspelt_tag_suggests_the_existing_one(store):
    set_tag(store, "paper")
    with pytest.raises(DatasetError, match='Did you mean "paper"'):
        delete_tag(store, "papre")


def test_version_that_expires_during_the_commit_cannot_be_tagged(store, monkeypatch):
    def collect_then_create_root(*arguments, **changes):
        collect_garbage(store, "0")
        return create_next_root(*arguments, **changes)

    wait_for_clock_tick(store)
    monkeypatch.setattr(tags, "create_next_root", collect_then_create_root)
    with pytest.raises(DatasetError, match="has expired"):
        set_tag(store, "late", 1)
    assert find_root(store).tags == {}
