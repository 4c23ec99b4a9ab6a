"""Settings from a YAML file and from keyword arguments."""

import pickle
from pathlib import Path

import pytest

from shardmill.errors import UsageError
from shardmill.tasks.config.column_rule import ColumnRule
from shardmill.tasks.config.settings import Settings, resolve_row_limit
from shardmill.tasks.config.tokenize import Tokenize
from shardmill.tasks.config.transform import Transform
from tests.tasks.row_processing import make_settings

CONFIG = """\
sources: raw/*.jsonl
dataset: données
max_rejected_rows: 0.1%
columns:
  score: {min: 1e-3, max: 10}
  embedding: list<float32,768>
"""


def load_settings(tmp_path, content, **overrides):
    (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Settings.load(tmp_path / "c.yaml", **overrides)


def test_load_overrides_the_file_only_with_options_that_are_set(tmp_path):
    settings = load_settings(tmp_path, CONFIG, sources=(), dataset=tmp_path, workers=None, exclude=("a",))
    assert (settings.sources, settings.dataset, settings.exclude) == (["raw/*.jsonl"], str(tmp_path), ["a"])
    assert settings.columns["score"].min == 0.001
    assert settings.columns["embedding"].type == "list<float32, 768>"
    assert pickle.loads(pickle.dumps(settings)) == settings


def test_load_accepts_a_bom_and_crlf(tmp_path):
    assert load_settings(tmp_path, CONFIG.replace("\n", "\r\n").encode("utf-8-sig")) == load_settings(
        tmp_path, CONFIG
    )


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("worker: 2", 'no setting "worker". Did you mean "workers"'),
        (
            "columns: {x: {requird: true}}",
            'in columns.x, there is no setting "requird". Did you mean "required"',
        ),
        ("columns: {x: flaot32}", 'Did you mean "float32"'),
        ("columns: {x: {type: list<json>}}", "whole column as json"),
        ("columns: {x: {min: 2, max: 1}}", "min is 2, which is above max"),
        ("columns: {x: {min: low}}", "columns.x.min is 'low'"),
        ("columns: {x: {pattern: '('}}", "Invalid regular expression"),
        ("columns: {x: {values: [en, no]}}", "in quotes"),
        ("columns: {x: {type: list<int8, 3>}}", "in quotes"),
        ("columns:\n  x: int8\n  x: string", 'line 5 is not valid YAML: "x" is set twice'),
        ("compression: gzip", "compression is 'gzip': it should be 'auto'"),
        ("max_rejected_rows: -1", "give a count"),
        ("max_rejected_rows: 0.5", "give a count"),
        ("max_rejected_rows: 101%", "give a count"),
        ("allow: {x: [nul]}", "'nulls', 'ragged' or 'type'"),
        ("transform: clean.py:tidy", "module:function"),
        ("keep: [a]\nunique: b", "add it to keep"),
        ("keep: [a", "not valid YAML"),
    ],
)
def test_invalid_setting_error_names_the_file_and_the_fix(tmp_path, lines, message):
    with pytest.raises(UsageError, match=r"c\.yaml") as raised:
        load_settings(tmp_path, f"sources: a\ndataset: b\n{lines}")
    assert message in str(raised.value)


def test_invalid_or_missing_file_raises_usage_error(tmp_path):
    for content, message in (("- a", "name: value"), (CONFIG.encode("latin-1"), "UTF-8"), ("", "is not set")):
        with pytest.raises(UsageError, match=message):
            load_settings(tmp_path, content)
    with pytest.raises(UsageError, match="No such file"):
        Settings.load(tmp_path / "missing.yaml")


def test_error_message_redacts_url_signatures():
    with pytest.raises(UsageError) as raised:
        make_settings(dataset=["https://host.test/a?X-Amz-Signature=secret"])
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("limit", "expected_count"), [(0, 0), ("7", 7), ("0.7%", 7), ("0.15 %", 1), ("100%", 1000)]
)
def test_row_limit_is_a_count_or_a_percentage(limit, expected_count):
    assert resolve_row_limit(make_settings(max_rejected_rows=limit).max_rejected_rows, 1000) == expected_count


@pytest.mark.parametrize("model", [Settings, ColumnRule, Transform, Tokenize])
def test_every_setting_is_described_and_documented(model):
    manual = (Path(__file__).parents[3] / "docs/validation.md").read_text("utf-8")
    assert [name for name in model.model_fields if f"`{name}`" not in manual] == []
    assert all(field["description"] for field in model.model_json_schema()["properties"].values())
