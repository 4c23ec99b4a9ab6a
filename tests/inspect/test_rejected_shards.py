"""`info` and the report show the shards that were rejected entirely."""

import pytest
from click.testing import CliRunner

from shardmill.cli import info
from shardmill.errors import StorageError
from shardmill.format.version import Version
from shardmill.inspect.overview import Overview
from shardmill.inspect.page import render_page
from shardmill.storage.store import Store
from tests.support.in_process import ingest
from tests.support.ingestion import write_ids


@pytest.fixture
def url(tmp_path):
    write_ids(tmp_path / "raw/a.jsonl", [1])
    (tmp_path / "raw/<cut>.parquet").write_bytes(b"PAR1")
    ingest(tmp_path / "raw", to=tmp_path / "out", max_rejected_shards=1)
    return tmp_path / "out"


def test_info_and_report_name_the_rejected_shard(url, tmp_path):
    output = CliRunner().invoke(info.command, [str(url)]).output
    assert f"0 rows and 1 shard: {tmp_path}/raw/<cut>.parquet (see shardmill rejects)" in output
    html = render_page(Version.open(url))
    assert '<strong>1</strong><span class="quiet">shards rejected' in html
    assert f"<td>{tmp_path}/raw/&lt;cut&gt;.parquet</td>" in html


def test_rejected_shard_is_listed_until_a_run_covers_its_source_again(url, tmp_path):
    ingest(write_ids(tmp_path / "other/b.jsonl", [2]), to=url)
    assert Overview.from_version(Version.open(url)).shards_rejected == 1
    (tmp_path / "raw/<cut>.parquet").unlink()
    ingest(tmp_path / "raw", to=url)
    assert [Overview.from_version(Version.open(url, version)).shards_rejected for version in (1, 2)] == [1, 0]


def test_store_without_listings_shows_only_the_count(url, monkeypatch):
    def deny_listing(store, directory):
        raise StorageError("Access denied")

    monkeypatch.setattr(Store, "list", deny_listing)
    overview = Overview.from_version(Version.open(url))
    assert (overview.shards_rejected, overview.rejected_shards) == (1, {})
