"""Any sequence of operations produces the same rows as a reference model in plain Python."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from shardmill.format import block
from shardmill.format.version import Version
from shardmill.storage.store import Store
from shardmill.table.gc import collect_garbage
from shardmill.tasks.commit import publishing
from shardmill.tasks.config.transform import Transform
from shardmill.tasks.conversion import chunk_writer
from shardmill.tasks.dedup import unique
from shardmill.tasks.maintenance.verify import verify_dataset
from shardmill.tasks.report import RunFailedError
from tests.support.effort import get_repeat_count
from tests.support.in_process import InProcessCluster, compact, delete, ingest
from tests.support.ingestion import read_rows, read_stored_bytes
from tests.support.shards import write_jsonl
from tests.support.versions import backdate_files

pytestmark = pytest.mark.integration

EXAMPLE_COUNT = get_repeat_count(12, 30)
URLS = [f"<url {index}>" for index in range(10)]
ROWS = st.lists(
    st.fixed_dictionaries({"url": st.sampled_from(URLS), "text": st.sampled_from([*"abcdefgh", None])}),
    min_size=1,
    max_size=9,
)
TRANSFORM = "tests.tasks.test_stateful_model:transform_row"


def transform_row(row):
    return None if row["text"] == "a" else {"url": row["url"], "loud": f"{row['text']}!"}


class DatasetStateMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp())
        self.raw = self.directory / "raw"
        self.data = self.directory / "data"
        self.derived = self.directory / "derived"
        self.sources = {}
        self.deleted_urls = set()
        self.write_count = 0

    def teardown(self):
        shutil.rmtree(self.directory)

    def list_expected_rows(self):
        """Return each expected row with its source."""
        seen_texts = set()
        rows = []
        for source, source_rows in self.sources.items():
            for row in source_rows:
                is_duplicate = self.mode == "first" and row["text"] is not None and row["text"] in seen_texts
                seen_texts.add(row["text"])
                if not is_duplicate and row["url"] not in self.deleted_urls:
                    rows.append((str(source), row))
        return rows

    def write_source(self, path, rows):
        self.write_count += 1
        rows = [row | {"id": f"{self.write_count}.{row_index}"} for row_index, row in enumerate(rows)]
        self.sources[write_jsonl(path or self.raw / f"{self.write_count:03}.jsonl", rows)] = rows

    def ingest(self, **options):
        unique_rule = {"first": {"column": "text", "keep": "first"}, "fail": "id", "none": None}[self.mode]
        parallelism = 1 + self.write_count % 3
        ingest(
            self.raw,
            to=self.data,
            unique=unique_rule,
            columns={"text": "string"},
            cluster=InProcessCluster(parallelism),
            **options,
        )

    @initialize(
        mode=st.sampled_from(["first", "first", "fail", "none"]),
        shards=st.lists(ROWS, min_size=3, max_size=4),
    )
    def initialize_dataset(self, mode, shards):
        self.mode = mode
        self.append(shards)

    @rule(shards=st.lists(ROWS, min_size=1, max_size=3))
    def append(self, shards):
        for rows in shards:
            self.write_source(None, rows)
        self.ingest()

    @precondition(lambda self: self.mode == "fail" and self.list_expected_rows())
    @rule(choice_index=st.integers(0, 99))
    def append_duplicate(self, choice_index):
        source, row = self.list_expected_rows()[choice_index % len(self.list_expected_rows())]
        duplicate_source = write_jsonl(self.raw / "copy.jsonl", [row])
        with pytest.raises(
            RunFailedError, match=f'"{row["id"]}" is in {source} and again in {duplicate_source}'
        ):
            self.ingest()
        duplicate_source.unlink()

    @rule(choice_index=st.integers(0, 99), rows=ROWS, also_prune=st.booleans())
    def replace(self, choice_index, rows, also_prune):
        self.write_source(list(self.sources)[choice_index % len(self.sources)], rows)
        if also_prune and len(self.sources) > 1:
            self.prune(choice_index + 1)
        else:
            self.ingest()

    @precondition(lambda self: len(self.sources) > 1)
    @rule(choice_index=st.integers(0, 99))
    def prune(self, choice_index):
        path = list(self.sources)[choice_index % len(self.sources)]
        path.unlink()
        del self.sources[path]
        self.ingest(prune=True)

    @rule()
    def rebuild(self):
        self.ingest(rebuild=True)

    @rule(urls=st.sets(st.sampled_from(URLS), min_size=1, max_size=2))
    def delete(self, urls):
        old_row_count = len(self.list_expected_rows())
        self.deleted_urls |= urls
        assert delete(self.data, "url", *sorted(urls)).rows_deleted == old_row_count - len(
            self.list_expected_rows()
        )

    @rule(includes_derived=st.booleans())
    def compact(self, includes_derived):
        for dataset in (
            (self.data, self.derived) if includes_derived and self.derived.exists() else (self.data,)
        ):
            compact(dataset)

    @rule()
    def derive(self):
        ingest(self.data, to=self.derived, transform=TRANSFORM, max_dropped_rows="100%")
        assert read_rows(self.derived) == list(
            filter(None, (transform_row(row) for _, row in self.list_expected_rows()))
        )

    @rule(choice_index=st.integers(0, 99), subdirectory=st.sampled_from(["chunks", "hashes"]))
    def repair(self, choice_index, subdirectory):
        self.run_gc()
        deletions = {deletion.hashes for deletion in Version.open(self.data).root.deletions}
        if files := sorted(
            path for path in self.data.glob(f"{subdirectory}/*") if path.stem not in deletions
        ):
            # They have random names, so only their content gives an order that repeats.
            sorted(files, key=Path.read_bytes)[choice_index % len(files)].write_bytes(b"damaged")
            report = verify_dataset(
                str(self.data), InProcessCluster(), repair=True, transform=Transform(function=TRANSFORM)
            )
            assert report.damage
            assert report.ok, report.unrepaired

    @rule()
    def run_gc(self):
        backdate_files(self.data, 1)
        collect_garbage(Store(self.data), "0")
        stored_bytes = read_stored_bytes(self.data)
        assert not [url for url in self.deleted_urls if url.encode() in stored_bytes]

    @invariant()
    def assert_matches_model(self):
        version = Version.open(self.data)
        rows = self.list_expected_rows()
        assert read_rows(self.data) == [row for _, row in rows]
        assert [version.get_row_origin(row)[0] for row in range(len(rows))] == [source for source, _ in rows]
        assert not verify_dataset(str(self.data), InProcessCluster()).damage


def test_operations_match_reference_model(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(block, "BLOCK_BYTES", 64)
    monkeypatch.setattr(chunk_writer, "CHUNK_BYTES", 150)
    monkeypatch.setattr(unique, "HASHES_PER_TASK", 8)
    monkeypatch.setattr(publishing, "MIN_SUPERSEDED_BYTES", 1)
    run_state_machine_as_test(
        DatasetStateMachine, settings=settings(max_examples=EXAMPLE_COUNT, stateful_step_count=20)
    )
