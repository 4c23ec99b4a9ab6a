"""Transforms and rules end to end, through `shardmill ingest --config` in a subprocess."""

import json
import sys
from pathlib import Path

import pytest

import shardmill
from shardmill.tasks.transforms.user_function import OutputBatchBuilder
from tests.inspect.sample_data import run_command
from tests.support import ingestion
from tests.support.shards import write_jsonl

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def scheduler():
    with ingestion.run_thread_cluster() as address:
        yield address


def run_ingest_command(config, *options, status=0):
    Path("config.yaml").write_text(f"sources: raw\ndataset: data\n{config}")
    process = ingestion.run_cli("ingest", "--config", "config.yaml", *options)
    assert process.returncode == status, process.stderr
    assert "Traceback" not in process.stderr
    return process.stdout + process.stderr


def read_stored_rows():
    return shardmill.to_arrow("data").read_all().to_pylist()


def test_transform_tokenize_and_rules_are_counted_and_changed_code_requires_a_rebuild():
    code = "def lines(row):\n    return [row | {'text': line} for line in row['text'].splitlines()]\n"
    Path("cleaning.py").write_text(code)
    texts = ["Hello\n world", "", None, "Hello"]
    write_jsonl("raw/a.jsonl", [{"text": text, "n": 100 * index} for index, text in enumerate(texts)])
    config = """
transform: cleaning:lines
tokenize: {tokenizer: openai-community/gpt2, end_token: "<|endoftext|>"}
columns: {n: uint8}
keep: [n, tokens]
max_rejected_rows: 50%
"""
    run_ingest_command(config)
    assert read_stored_rows() == [{"n": 0, "tokens": [15496, 50256]}, {"n": 0, "tokens": [995, 50256]}]
    info = json.loads(run_command("info", "data", "--json"))
    assert info["columns"] == {"n": "uint8", "tokens": "list<uint16>"}
    assert (info["rows"], info["rows_rejected"], info["rows_dropped"]) == (2, 2, 1)
    run_command("report", "data")
    assert "the transform raised AttributeError" in Path("data-report.html").read_text("utf-8")

    Path("cleaning.py").write_text(code.replace("line}", "line.strip()}"))
    assert "--rebuild" in run_ingest_command(config, status=1)
    run_ingest_command(config, "--rebuild")
    assert read_stored_rows()[1]["tokens"] == [6894, 50256]


def test_allow_hint_permits_the_append_without_reconverting_old_shards(scheduler):
    config = f"scheduler: {scheduler}\nunique: id"
    write_jsonl("raw/a.jsonl", [{"id": "a", "label": 1}])
    run_ingest_command(config)
    write_jsonl("raw/b.jsonl", [{"id": "b", "label": None}])
    allow_line = "allow: {label: [nulls]}"
    assert allow_line in run_ingest_command(config, status=1)
    assert json.loads(run_ingest_command(f"{config}\n{allow_line}", "--json"))["shards_converted"] == 1

    write_jsonl("raw/c.jsonl", [{"id": "a", "label": 3}])
    error_output = run_ingest_command(config, status=1)
    assert f'"a" is in {Path.cwd()}/raw/a.jsonl and again in {Path.cwd()}/raw/c.jsonl' in error_output
    assert read_stored_rows() == [{"id": "a", "label": 1}, {"id": "b", "label": None}]


def test_misspelt_setting_or_column_publishes_nothing(scheduler):
    write_jsonl("raw/a.jsonl", [{"label": 1}])
    assert 'Did you mean "columns"' in run_ingest_command("colums: {}", status=2)
    assert 'Did you mean "label"' in run_ingest_command(
        "columns: {lable: {required: true}}", "--scheduler", scheduler, status=2
    )
    assert "is not a shardmill dataset" in run_command("info", "data", status=1)


def test_row_lost_after_a_transform_fails_the_count_check(scheduler, monkeypatch):
    Path("doubling.py").write_text("def twice(row): return [row, row]")
    write_jsonl("raw/a.jsonl", [{"id": 1}, {"id": 2}])
    build_batch = OutputBatchBuilder.build_batch
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr(
        OutputBatchBuilder, "build_batch", lambda *arguments: build_batch(*arguments).slice(1)
    )
    with pytest.raises(shardmill.ShardmillError, match=r"a\.jsonl"):
        ingestion.run_ingestion("raw", to="data", transform="doubling:twice", scheduler=scheduler)
    assert "is not a shardmill dataset" in run_command("info", "data", status=1)
