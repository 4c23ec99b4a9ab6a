"""A transform that is passed as a callable, as in a script or a notebook."""

import subprocess
import sys
import threading

import pytest

from shardmill.errors import UsageError
from shardmill.tasks.config.transform import Transform
from tests.support.ingestion import read_ids, write_ids
from tests.support.worker_functions import halve_id

pytestmark = pytest.mark.integration

SCRIPT = """
import re
from shardmill.tasks.pipeline import ingest
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.transforms.fingerprint import compute_fingerprint
{comment}
BLOCKED, DIGITS = {{"one", "two", "{blocked}"}}, re.compile(r"\\d+")

class Scale:
    def __call__(self, number):
        return number * {factor}

def tidy(row, scale=Scale()):
    return None if DIGITS.match(str(row["id"]))[0] in BLOCKED else {{"id": scale(row["id"])}}

settings = Settings(sources="raw", dataset="out", transform=tidy, scheduler="{scheduler}")
print(compute_fingerprint(settings))
if {should_ingest}:
    ingest(settings)
"""


def test_script_function_runs_and_its_fingerprint_covers_its_references(tmp_path, scheduler):
    def run_script(**changes):
        values = {
            "comment": "",
            "blocked": "2",
            "factor": 10,
            "scheduler": scheduler,
            "should_ingest": False,
        } | changes
        (tmp_path / "script.py").write_text(SCRIPT.format(**values))
        return subprocess.run(
            [sys.executable, "script.py"], cwd=tmp_path, stdout=subprocess.PIPE, check=True
        ).stdout

    write_ids(tmp_path / "raw/a.jsonl", [1, 2, 3])
    original = run_script(should_ingest=True)
    assert read_ids(tmp_path / "out") == [10, 30]
    assert run_script(comment="# A note.\n\n") == original
    assert len({original, run_script(blocked="3"), run_script(factor=11)}) == 3


def test_importable_function_equals_its_import_path():
    assert Transform.model_validate(halve_id) == Transform(function="tests.support.worker_functions:halve_id")


def test_lambda_digest_covers_code_and_captured_values():
    def compute_digests(limit):
        functions = (lambda row: row["id"] < limit, lambda row: row["id"] > limit)
        return {
            Transform.model_validate({"function": function, "per": "batch"}).compute_digest()
            for function in functions
        }

    assert compute_digests(1) == compute_digests(1)
    assert len(compute_digests(1) | compute_digests(2)) == 4


def test_unpicklable_function_raises_usage_error():
    lock = threading.Lock()
    with pytest.raises(UsageError, match="cannot be sent to the workers"):
        Transform.parse({"function": lambda row: lock})
