"""The settings that a dataset stores, their fingerprint, and their consumers."""

import json
import sys
from datetime import date
from pathlib import Path

import jsonschema
import pytest

from shardmill.errors import DatasetError, UsageError
from shardmill.format.vocabulary import Vocabulary
from shardmill.loaders import Mixture, StreamingDataset
from shardmill.tasks import pipeline
from shardmill.tasks.config.settings import LABEL_RULES_KEY, Settings
from shardmill.tasks.transforms import fingerprint
from shardmill.tasks.transforms.fingerprint import build_stored_settings, compute_fingerprint
from shardmill.tasks.transforms.tokens import files
from tests.inspect.sample_data import run_command
from tests.support.ingestion import read_rows
from tests.support.shards import write_jsonl
from tests.tasks.row_processing import make_settings
from tests.tasks.transforms.tokens.sample_tokenizers import (
    encode_with_library,
    make_added_token,
    make_bpe,
    make_unigram,
    save_tokenizer,
)

pytestmark = pytest.mark.integration

GPT2 = "openai-community/gpt2"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
MESSAGES = [{"role": "user", "content": "the 7"}, {"role": "assistant", "content": "in 42"}]


@pytest.fixture
def entries(tmp_path):
    chat = {
        "tokenizer": save_tokenizer(
            tmp_path / "chat", make_bpe([make_added_token("<|end|>", special=True)]), chat_template=TEMPLATE
        ),
        "chat": True,
    }
    return [
        save_tokenizer(tmp_path / "text", make_unigram()),
        chat | {"to": "a"},
        chat | {"to": "b", "column": "text"},
    ]


def test_fingerprint_depends_only_on_settings_that_change_rows():
    run_only_settings = make_settings(
        workers=3, compression="lz4", unique="x", allow={"x": "nulls"}, max_rejected_rows=5
    )
    assert compute_fingerprint(run_only_settings) == compute_fingerprint(make_settings())
    variants = [
        {},
        {"key_split": "last"},
        {"keep": "x"},
        {"columns": {"x": "int8"}},
        {"columns": {"x": {"min": 0}}},
    ]
    assert len({compute_fingerprint(make_settings(**overrides)) for overrides in variants}) == len(variants)


def test_restore_inverts_build_stored_settings():
    settings = make_settings(
        compression="lz4", key_split="last", transform="json:loads", columns={"x": {"shape": [None, 3]}}
    )
    stored = json.loads(json.dumps(build_stored_settings(settings)))
    assert Settings.restore(stored, sources="raw", dataset="data") == settings
    assert stored["fingerprint"] == compute_fingerprint(settings)


def make_closure(limit):
    class Scale:
        factor = 2

    excluded = {"a", "b"}

    def clean(row, scale=Scale):
        return None if row["x"] in excluded else {"x": limit * scale.factor}

    return clean


@pytest.mark.parametrize(
    ("overrides", "expected_fingerprint"),
    [
        (
            {"transform": {"function": "pinned_cleaning:clean", "depends_on": "lists"}},
            "bdd482f10c092e198814755318c2b84f",
        ),
        ({"reader": "pinned_cleaning:clean"}, "6a9b5e4a1a0653c3c7ac13bae613dd8c"),
        ({"transform": make_closure(3)}, "d9524f22d21f2bb5c6edc49b01d97956"),
        (
            {
                "key_split": "last",
                "csv": {"delimiter": ";"},
                "resize": {"jpg": 64},
                "columns": {"jpg": {"image": True, "store": "width"}, "id": "int8"},
                "keep": ["jpg", "id"],
                "unique": {"column": "id", "keep": "first"},
            },
            "828ed68cea4e1eeb4325c80ab7df5d6a",
        ),
    ],
)
def test_fingerprint_equals_the_one_in_existing_datasets(
    tmp_path, monkeypatch, overrides, expected_fingerprint
):
    """A different value would make every append to such a dataset fail."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("pinned_limits.py").write_text("LIMIT = 3\n")
    Path("pinned_cleaning.py").write_text("from pinned_limits import LIMIT\ndef clean(row): return row\n")
    Path("lists").mkdir()
    Path("lists/words.txt").write_text("one\n")
    assert compute_fingerprint(make_settings(**overrides)) == expected_fingerprint


def test_single_tokenize_entry_has_one_stored_form():
    explicit_defaults = {"tokenizer": GPT2, "column": "text", "parse_special_tokens": False, "chat": False}
    for tokenize in (GPT2, [GPT2], explicit_defaults):
        assert build_stored_settings(make_settings(tokenize=tokenize)) == {
            "tokenize": {"tokenizer": GPT2},
            "vocabulary": "24a6da05169e00e3273303df5aa53e05",
            "fingerprint": "b35f6b03e66680071ca484d265a83e63",
        }


def test_tokenize_list_is_restored_with_the_vocabulary_of_each_column(entries):
    stored = json.loads(json.dumps(build_stored_settings(make_settings(tokenize=entries))))
    assert build_stored_settings(Settings.restore(stored, sources="raw", dataset="data")) == stored
    vocabularies = Vocabulary.list_from_settings(stored)
    text, first_chat, second_chat = vocabularies
    assert [(vocabulary.column, vocabulary.labels) for vocabulary in vocabularies] == [
        ("tokens", None),
        ("a", "messages_labels"),
        ("b", "text_labels"),
    ]
    assert (first_chat.matches(second_chat), first_chat.matches(text)) == (True, False)


def test_info_shows_token_columns_and_a_changed_template_is_rejected(entries, ingest, tmp_path):
    write_jsonl(tmp_path / "raw/a.jsonl", [{"text": "a", "messages": MESSAGES}] * 3)
    settings = {"to": tmp_path / "data", "tokenize": entries[:2], "keep": ["a", "labels"]}
    ingest(tmp_path / "raw", **settings)
    token_count = sum(len(row["a"]) for row in read_rows(tmp_path / "data"))
    name = entries[1]["tokenizer"]
    assert json.loads(run_command("info", tmp_path / "data", "--json"))["tokens"] == [
        {"column": "a", "tokenizer": name, "count": token_count, "labels": "labels"}
    ]
    assert f'tokens    {token_count} in "a", by {name}, with labels in "labels"' in run_command(
        "info", tmp_path / "data"
    )
    (tmp_path / "chat/chat_template.jinja").write_text(f"{TEMPLATE}.")
    with pytest.raises(DatasetError, match="chat template has changed"):
        ingest(tmp_path / "raw", **settings)


def test_registered_downloads_are_used_only_if_they_exist(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_downloads", {})
    local_file = tmp_path / "local.json"
    local_file.write_text("{}")
    files.register_downloads(
        {("a/b", "tokenizer.json"): local_file, (GPT2, "tokenizer.json"): tmp_path / "missing.json"}
    )
    assert files.read_definition("a/b") == b"{}"
    assert b"<|endoftext|>" in files.read_definition(GPT2)


def test_deployment_schema_accepts_every_form_of_tokenize(entries):
    from shardmill.flows import ingest

    schema = ingest.parameters.model_dump_for_openapi()
    for tokenize in (None, [], entries, *entries):
        jsonschema.validate({"sources": ["raw"], "dataset": "data", "tokenize": tokenize}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"sources": ["raw"], "dataset": "data", "tokenize": [7]}, schema)


def test_mixture_compares_vocabularies_and_not_tokenizer_names(ingest, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "some words"}])
    for name, model in (("a", make_bpe()), ("b", make_bpe()), ("c", make_unigram())):
        ingest(source, to=tmp_path / name, tokenize=save_tokenizer(tmp_path / f"tokenizer-{name}", model))
    a, b, c = (StreamingDataset(tmp_path / name) for name in "abc")
    assert len(Mixture([a, b])) == 2
    with pytest.raises(UsageError, match="one id would mean two tokens"):
        Mixture([a, c])


def set_today(monkeypatch, today):
    """Replace the driver's clock. Workers must take the date from the settings."""
    monkeypatch.setattr(fingerprint, "date", type("FixedDate", (date,), {"today": lambda: today}))


def repair_chunks(dataset):
    for path in (dataset / "chunks").rglob("*"):
        if path.is_file():
            path.unlink()
    run_command("verify", dataset, "--repair")


def test_template_date_is_that_of_the_first_run_in_appends_and_repairs(
    entries, ingest, tmp_path, monkeypatch
):
    (tmp_path / "chat/chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + TEMPLATE)
    dataset = tmp_path / "data"
    tokenize = entries[1]
    for day in (1, 2):
        set_today(monkeypatch, date(2020, 3, day))
        write_jsonl(tmp_path / f"raw/{day}.jsonl", [{"day": day, "messages": MESSAGES}])
        ingest(tmp_path / "raw", to=dataset, tokenize=tokenize)
    rows = read_rows(dataset)
    [date_ids] = encode_with_library(make_bpe(), ["01 Mar 2020"])
    assert [row["a"][: len(date_ids)] for row in rows] == [date_ids] * 2
    repair_chunks(dataset)
    assert read_rows(dataset) == rows
    with pytest.raises(DatasetError, match=r"2020-03-01.*2021-01-01"):
        ingest(tmp_path / "raw", to=dataset, tokenize=tokenize | {"date": "2021-01-01"})


def test_chats_labelled_under_earlier_rules_are_repaired_but_not_appended_to(entries, ingest, tmp_path):
    dataset = tmp_path / "data"
    write_jsonl(tmp_path / "raw/a.jsonl", [{"messages": MESSAGES}])
    # Stored settings without the rules' version are those of an earlier release.
    old_settings = Settings.restore(
        {"tokenize": entries[1], "vocabulary": ""}, sources=tmp_path / "raw", dataset=dataset, workers=1
    )
    assert LABEL_RULES_KEY not in build_stored_settings(old_settings)
    pipeline.ingest(old_settings)
    rows = read_rows(dataset)
    repair_chunks(dataset)
    assert read_rows(dataset) == rows
    with pytest.raises(DatasetError, match=r"labelled by an earlier release.*--rebuild"):
        ingest(tmp_path / "raw", to=dataset, tokenize=entries[1])
    ingest(tmp_path / "raw", to=dataset, tokenize=entries[1], rebuild=True)
    ingest(tmp_path / "raw", to=dataset, tokenize=entries[1])
    assert read_rows(dataset) == rows


def test_vocabulary_is_inherited_by_derived_datasets(ingest, tmp_path):
    def get_tokenizers(name):
        return [
            entry["tokenizer"]
            for entry in json.loads(run_command("info", tmp_path / name, "--json"))["tokens"]
        ]

    first = save_tokenizer(tmp_path / "first", make_bpe())
    second = save_tokenizer(tmp_path / "second", make_bpe(without="\u0104"))
    for name, tokenizer in (("a", first), ("b", second)):
        ingest(
            write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}] * 2),
            to=tmp_path / name,
            tokenize=tokenizer,
        )
    ingest(tmp_path / "a", to=tmp_path / "unique", unique={"column": "text", "keep": "first"})
    ingest(tmp_path / "unique", to=tmp_path / "copy")
    assert get_tokenizers("unique") == get_tokenizers("copy") == [first]
    with pytest.raises(UsageError, match="one id would mean two tokens"):
        Mixture([StreamingDataset(tmp_path / name) for name in ("copy", "b")])
    with pytest.raises(UsageError, match="one id would mean two tokens"):
        ingest(tmp_path / "b", to=tmp_path / "copy")
    sources = tmp_path / "a", tmp_path / "b"
    with pytest.raises(UsageError, match="one id would mean two tokens"):
        ingest(*sources, to=tmp_path / "merged")
    ingest(*sources, to=tmp_path / "texts", keep=["text"])
    ingest(*sources, to=tmp_path / "retokenised", tokenize=second)
    assert (get_tokenizers("texts"), get_tokenizers("retokenised")) == ([], [second])
