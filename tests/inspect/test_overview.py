"""`shardmill info`."""

import json
import random
import subprocess
import sys

import pyarrow as pa
import pytest

from shardmill.storage.store import Store
from tests.inspect.sample_data import publish_all_types, run_command
from tests.support.datasets import publish_tables

pytestmark = pytest.mark.integration


def read_profiles(*arguments):
    document = json.loads(run_command("info", *arguments, "--json"), parse_constant=int)
    return {field["name"]: field for field in document["fields"]}


def test_statistics_are_exact_for_every_type_and_read_no_chunk(dataset_url):
    store = Store(publish_all_types(dataset_url))
    store.delete(store.list("chunks"))
    profiles = read_profiles(dataset_url)
    expected_ranges = {
        "id": (-(2**63), 2**63 - 1),
        "half": (0.5, "inf"),
        "flag": (False, True),
        "price": ("9.50", "10.25"),
        "day": ("1999-01-01", "2020-01-02"),
        "wider": (0.5, 1e300),
        "late": (7, 8),
    }
    assert {
        name: (profiles[name]["low"], profiles[name]["high"]) for name in expected_ranges
    } == expected_ranges
    assert (profiles["nan"]["has_nan"], profiles["nan"]["low"], profiles["mixed"]["low"]) == (
        True,
        None,
        None,
    )
    expected_nulls = {"id": 2, "wider": 0, "late": 3, "nothing": 5, "meta": 3, "meta.a": 4, "meta.b.c": 4}
    assert {name: profiles[name]["nulls"] for name in expected_nulls} == expected_nulls
    assert [profiles["tokens"][key] for key in ("shortest", "longest", "length")] == [0, 3, 3]


def test_statistics_over_many_blocks_and_versions_match_the_rows(tmp_path):
    rng = random.Random(0)

    def make_values():
        return [rng.choice([None, rng.randint(-999, 999)]) for _ in range(rng.randint(1, 90))]

    values_by_commit = []
    for _ in range(3):
        sources = [make_values(), make_values()]
        tables = [{"x": pa.array(values, pa.int64())} for values in sources]
        publish_tables(tmp_path, *tables, block_bytes=100)
        values_by_commit.append(sources[0] + sources[1])
    for version in (1, 3):
        rows = [value for values in values_by_commit[:version] for value in values]
        non_null_values = [value for value in rows if value is not None]
        profile = read_profiles(tmp_path, "--version", version)["x"]
        assert (profile["low"], profile["high"]) == (min(non_null_values), max(non_null_values))
        assert profile["nulls"] == rows.count(None)


def test_json_has_version_rows_and_types(tmp_path):
    publish_tables(tmp_path, {"id": [1, 2], "e": [[0.5, 1.0], [1.0, 2.0]]})
    document = json.loads(run_command("info", tmp_path, "--json"))
    assert (document["version"], document["rows"]) == (1, 2)
    assert document["columns"] == {"id": "int64", "e": "list<float64>"}
    assert "tensor [batch, 2]" in run_command("info", tmp_path)


def test_info_escapes_control_characters_in_names(tmp_path):
    output = run_command("info", publish_all_types(tmp_path))
    assert "\x1b[31m" not in output
    assert r"\x1b[31m\u202e" in output


def test_commands_handle_an_empty_dataset_and_a_plain_directory(tmp_path):
    assert "is not a shardmill dataset" in run_command("info", tmp_path, status=1)
    publish_tables(tmp_path, {"x": []})
    assert "0 from 1 source" in run_command("info", tmp_path)
    assert "no rows" in run_command("head", tmp_path)
    assert "Wrote" in run_command("report", tmp_path, "-o", tmp_path / "page.html")


def test_commands_need_only_the_base_installation(tmp_path):
    publish_tables(tmp_path, {"id": [1]})
    program = f"""
import sys
sys.modules.update(dict.fromkeys("dask distributed prefect pydantic torch yaml zstandard".split()))
from shardmill.cli.main import main
for command in ("info", "head", "report"):
    assert main([command, {str(tmp_path)!r}], standalone_mode=False) is None
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path, capture_output=True)
