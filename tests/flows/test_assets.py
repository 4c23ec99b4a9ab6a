"""Datasets as Prefect assets."""

import pytest
from prefect import flow
from prefect.assets import Asset, materialize

from shardmill.flows import commit, convert, deduplicate, delete, get_asset_key, ingest, plan, validate
from shardmill.flows.assets import list_upstream_keys
from tests.support.servers import wait_until


def wait_for_materializations(api, key, count):
    def list_events():
        events = api.list_events("prefect.asset.materialization.succeeded", key)
        return len(events) >= count and events

    return wait_until(list_events, f"{count} materializations of {key}")


def list_upstream_assets(event):
    related = event["related"]
    return [item["prefect.resource.id"] for item in related if item["prefect.resource.role"] == "asset"]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("/data/reviews/", "file:///data/reviews"),
        ("file:///data/reviews", "file:///data/reviews"),
        ("s3://bucket/data/", "s3://bucket/data"),
        ("s3://bucket/my data/{0..9}.tar", "s3://bucket/my~20data/~7B0..9~7D.tar"),
        ("https://user:secret@host/a.tar?token=secret#secret", "https://host/a.tar"),
        ("s3://key:se/cret@bucket/data", "s3://bucket/data"),
        ("secret://vendor", "secret://vendor"),
    ],
)
def test_asset_key_is_valid_and_has_no_credentials(url, expected):
    assert Asset(key=get_asset_key(url)).key == expected


def test_long_urls_have_distinct_valid_keys():
    first, second = (Asset(key=get_asset_key(f"s3://bucket/{'x' * 600}/{name}")) for name in "ab")
    assert first.key != second.key


def test_many_sources_are_represented_by_their_directories():
    sources = [f"s3://bucket/{directory}/{index}.tar" for directory in "ab" for index in range(100)]
    assert list_upstream_keys(sources) == ["s3://bucket/a", "s3://bucket/b"]


def test_published_versions_are_materializations_with_lineage(api, parameters, tmp_path):
    @materialize(f"file://{tmp_path}/model")
    def train_model(report):
        return report.version

    @flow
    def derive_and_train():
        planned = plan(parameters["dataset"], tmp_path / "derived", scheduler=parameters["scheduler"])
        train_model(commit(validate(deduplicate(convert(planned)))))

    ingest(**parameters)
    assert not ingest(**parameters).published
    derive_and_train()
    values_path = tmp_path / "values.txt"
    values_path.write_text("1")
    delete(parameters["dataset"], column="id", values=values_path, scheduler=parameters["scheduler"])

    ingested, deleted = wait_for_materializations(api, f"file://{tmp_path}/data", 2)
    assert ingested["payload"] == {"version": 1, "rows": 2, "rows_added": 2, "rows_removed": 0}
    assert deleted["payload"] == {"version": 2, "rows": 1, "rows_added": 0, "rows_removed": 1}
    assert list_upstream_assets(ingested) == [f"file://{tmp_path}/raw"]
    [derived] = wait_for_materializations(api, f"file://{tmp_path}/derived", 1)
    assert list_upstream_assets(derived) == [f"file://{tmp_path}/data"]
    [trained] = wait_for_materializations(api, f"file://{tmp_path}/model", 1)
    assert list_upstream_assets(trained) == [f"file://{tmp_path}/derived"]
