"""Parsing and validation of a pipelines file."""

import json

import jsonschema
import pytest
import yaml

from shardmill.errors import UsageError
from shardmill.flows.pipelines import list_deployments, read_pipelines
from shardmill.flows.schema import build_pipelines_schema
from shardmill.flows.serving import serve_pipelines, validate_pipelines
from tests.flows.server import DEPLOY_DIRECTORY
from tests.support.ingestion import run_cli

REQUIRED_SETTINGS = "sources: raw, dataset: data"


def write_pipelines(tmp_path, text):
    (tmp_path / "pipelines.yaml").write_text(text)
    return tmp_path / "pipelines.yaml"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("sources: raw", '"dataset" is not set'),
        (f"{REQUIRED_SETTINGS}, crom: '0 2 * * *'", 'Did you mean "cron"'),
        (f"{REQUIRED_SETTINGS}, cron: nightly", "'nightly'.*expected minute, hour"),
        (f"{REQUIRED_SETTINGS}, cron: '0 25 * * *'", "expected minute, hour"),
        (f"{REQUIRED_SETTINGS}, cron: '0 0 2 * * *'", "expected minute, hour"),
        (f"{REQUIRED_SETTINGS}, timezone: Europe/Olso", 'Did you mean "Europe/Oslo"'),
        (f"{REQUIRED_SETTINGS}, after: wbe", 'Did you mean "web"'),
        (f"{REQUIRED_SETTINGS}, concurrency_limit: 0", "concurrency_limit is 0"),
        (f"{REQUIRED_SETTINGS}, gc: {{retention: 30}}", "gc.retention is 30: give a number and a unit"),
        (f"{REQUIRED_SETTINGS}, verify: {{repiar: true}}", 'Did you mean "repair"'),
        (f"{REQUIRED_SETTINGS}, transform: 'nowhere:tidy'", "Cannot import the function"),
        ("dataset: data, sources: 'https://host/a.tar?X-Amz-Signature=dummy-secret'", "secret://BLOCK"),
        (f"{REQUIRED_SETTINGS}, cluster_options: {{env: {{KEY: dummy-secret}}}}", "secret://BLOCK"),
    ],
)
def test_invalid_setting_names_file_pipeline_and_fix(tmp_path, entry, message):
    with pytest.raises(UsageError, match=message) as error_info:
        serve_pipelines(write_pipelines(tmp_path, f"pipelines: {{web: {{{entry}}}}}"), print)
    assert 'pipelines.yaml, pipeline "web"' in str(error_info.value)
    assert "dummy-secret" not in str(error_info.value)


@pytest.mark.parametrize("text", ["", "pipelines:", "pipelines: [a]", f"{{{REQUIRED_SETTINGS}}}"])
def test_invalid_structure_error_shows_example(tmp_path, text):
    with pytest.raises(UsageError, match="pipelines:\n  reviews:"):
        read_pipelines(write_pipelines(tmp_path, text))


def test_unquoted_cron_error_suggests_quotes(tmp_path):
    with pytest.raises(UsageError, match=r"line 3 .* in quotes"):
        read_pipelines(write_pipelines(tmp_path, "pipelines:\n  web:\n    cron: */5 * * * *"))


def test_missing_server_error_names_both_options(tmp_path):
    with pytest.raises(UsageError, match=r"PREFECT_API_URL.*--local-server"):
        serve_pipelines(write_pipelines(tmp_path, f"pipelines: {{web: {{{REQUIRED_SETTINGS}}}}}"), print)


def test_maintenance_deployments_inherit_only_applicable_settings(tmp_path):
    extra_settings = "workers: 3, dry_run: true, credentials_block: keys, gc: {retention: 7d}"
    text = f"pipelines: {{web: {{{REQUIRED_SETTINGS}, {extra_settings}}}}}"
    _, verify, gc, compact, delete = list_deployments(read_pipelines(write_pipelines(tmp_path, text))["web"])
    common = {"dataset": "data", "credentials_block": "keys", "retries": 2}
    assert verify.parameters == compact.parameters == delete.parameters == common | {"workers": 3}
    assert gc.parameters == common | {"retention": "7d"}


def test_validation_needs_no_server(tmp_path):
    assert "ingest/reviews" in run_cli("serve", "--check", DEPLOY_DIRECTORY / "pipelines.yaml").stdout
    cyclic_path = write_pipelines(
        tmp_path, f"pipelines: {{a: {{{REQUIRED_SETTINGS}, after: b}}, b: {{{REQUIRED_SETTINGS}, after: a}}}}"
    )
    with pytest.raises(UsageError, match="forms a cycle"):
        validate_pipelines(cyclic_path)


def test_json_schema_is_current_and_matches_validation():
    schema = json.loads((DEPLOY_DIRECTORY / "pipelines.schema.json").read_text())
    assert schema == build_pipelines_schema(), "Run: shardmill serve --schema > deploy/pipelines.schema.json"
    validator = jsonschema.Draft202012Validator(schema)
    validator.validate(yaml.safe_load((DEPLOY_DIRECTORY / "pipelines.yaml").read_text()))
    expected_validity = {
        "tokenize: gpt2, transform: 'a:b', unique: id, keep: [id], settle: 0": True,
        "columns: {a: int8, b: {audio: true, store: duration}}, allow: {a: nulls}": True,
        "tokenize: [{tokenizer: x}, y]": True,
        "crom: x": False,
        "unique: {column: id, keep: last}": False,
        "columns: {a: {values: 1}}": False,
    }
    for entry, is_valid in expected_validity.items():
        assert (
            validator.is_valid(yaml.safe_load(f"pipelines: {{web: {{{REQUIRED_SETTINGS}, {entry}}}}}"))
            == is_valid
        ), entry


def test_kubernetes_example_has_valid_pipelines_file(tmp_path):
    config_map = next(yaml.safe_load_all((DEPLOY_DIRECTORY / "kubernetes.yaml").read_text()))
    assert read_pipelines(write_pipelines(tmp_path, config_map["data"]["pipelines.yaml"]))[
        "corpus"
    ].max_rejected_shards
