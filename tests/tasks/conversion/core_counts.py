"""Convert the same shards on one core and on several, and compare everything that is stored."""

from dataclasses import dataclass, field
from multiprocessing.connection import wait

import psutil

from shardmill.storage.store import Store
from shardmill.table.chunk_entries import read_chunk_table
from shardmill.table.rejects import Reject, read_quarantine
from shardmill.tasks.conversion import jobs
from shardmill.tasks.conversion.batch_processor import BatchProcessor
from shardmill.tasks.executors import executor
from shardmill.tasks.executors.helper_pool import HelperPool
from shardmill.tasks.readers import limits
from tests.support.in_process import ingest

CORE_COUNT = 3
_START_TIMEOUT = 120


@dataclass
class Outcome:
    """What the jobs of a run gave, apart from the random names of files."""

    error: str | None = None
    counts: list = field(default_factory=list)
    chunks: list = field(default_factory=list)
    rejects: list = field(default_factory=list)
    helper_verdicts: list = field(default_factory=list)
    """For each result of a helper, whether it was used."""


def force_helpers(monkeypatch):
    """Start `CORE_COUNT` helpers after the first item, and wait for all of them."""
    start_helpers = HelperPool._start_helpers

    def start_and_wait(pool, exit_stack):
        start_helpers(pool, exit_stack)
        for helper in pool._starting_helpers:
            assert wait([helper.connection], _START_TIMEOUT)

    monkeypatch.setattr(executor, "_worker_core_count", CORE_COUNT)
    monkeypatch.setattr(HelperPool, "_is_start_justified", lambda pool: pool._work_seconds > 0)
    monkeypatch.setattr(HelperPool, "_start_helpers", start_and_wait)


def list_running_descendants():
    descendants = set()
    for process in psutil.Process().children(recursive=True):
        try:
            if process.status() != psutil.STATUS_ZOMBIE:
                descendants.add(process)
        except psutil.NoSuchProcess:
            continue
    return descendants


def convert_shards(directory, monkeypatch, dataset_name, **settings):
    """Ingest `directory/raw` in batches of about 2 KB."""
    outcome = Outcome()
    store = Store(str(directory / dataset_name))
    convert_job, is_outcome_valid = jobs._convert_job, BatchProcessor.is_outcome_valid

    def record_job(*arguments):
        result = convert_job(*arguments)
        checkpoint, record = result.checkpoint, result.checkpoint.record
        outcome.counts += [record.content_hash, record.read_count, record.row_count, record.dropped_count]
        outcome.counts += [record.added_count, record.first_key, record.fields, checkpoint.is_stopped]
        outcome.counts += [checkpoint.seen_columns, checkpoint.skipped_count]
        outcome.chunks += (
            read_chunk_table(result.chunks).select(["columns", "checksum", "blocks"]).to_pylist()
        )
        for name in record.quarantine_files:
            rows = read_quarantine(store, name).select(["position", "reason", "detail", "raw"]).to_pylist()
            outcome.rejects += [Reject(**row) for row in rows]
        return result

    def record_verdict(*arguments):
        outcome.helper_verdicts.append(is_outcome_valid(*arguments))
        return outcome.helper_verdicts[-1]

    with monkeypatch.context() as patch:
        patch.setattr(limits, "BATCH_BYTES", 2000)
        patch.setattr(jobs, "_convert_job", record_job)
        patch.setattr(BatchProcessor, "is_outcome_valid", record_verdict)
        try:
            ingest(directory / "raw", to=directory / dataset_name, **{"max_rejected_rows": "100%"} | settings)
        except Exception as error:
            outcome.error = str(error).replace(dataset_name, "")
    return outcome


def compare_core_counts(directory, monkeypatch, expected_error=None, **settings):
    """Assert that helpers did work, changed nothing and have ended, and return the outcome with them."""
    expected = convert_shards(directory, monkeypatch, "one-core", **settings)
    if expected_error:
        assert expected_error in expected.error
    else:
        assert expected.error is None, expected.error
    initial_descendants = list_running_descendants()
    with monkeypatch.context() as patch:
        force_helpers(patch)
        actual = convert_shards(directory, monkeypatch, "several-cores", **settings)
    for name in ("error", "counts", "rejects", "chunks"):
        assert getattr(actual, name) == getattr(expected, name), (name, actual.error)
    assert any(actual.helper_verdicts)
    assert not expected.helper_verdicts
    assert list_running_descendants() <= initial_descendants
    return actual
