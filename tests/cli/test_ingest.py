"""The commands ingest and rejects, and the command group."""

import base64
import json
import os
import pty
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest
from click.testing import CliRunner

from shardmill.cli.ingest import is_prefect_api_configured
from shardmill.cli.main import COMMANDS, main
from shardmill.cli.terminal import print_table
from tests.support.ingestion import (
    SHARDMILL_EXECUTABLE,
    read_ids,
    run_cli,
    run_cli_json,
    run_thread_cluster,
    write_ids,
)
from tests.support.shards import write_jsonl, write_tar

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def invoke_cli(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False, color=True)


def run_script(code):
    with open("script.py", "w") as file:
        file.write(textwrap.dedent(code))
    return subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=False)


def test_json_flag_prints_only_one_document(tmp_path):
    write_ids("raw/a.jsonl", [1, 2])
    (tmp_path / "transforms.py").write_text(
        "print('hi')\ndef double(row):\n    return {'id': 2 * row['id']}\n"
    )
    (tmp_path / "c.yaml").write_text("transform: transforms:double\n")
    process = run_cli("ingest", "raw", "--to", "out", "--config", "c.yaml", "--json")
    expected = {"version": 1, "rows_added": 2, "rows_rejected": 0, "shards_converted": 1, "shards_skipped": 0}
    assert expected.items() <= json.loads(process.stdout).items()
    assert (process.returncode, set(process.stderr.split()), read_ids("out")) == (0, {"hi"}, [2, 4])


def test_ingest_runs_in_event_loop_without_main_guard_or_prefect():
    write_ids("raw/a.jsonl", [1])
    process = run_script("""
        import asyncio, sys
        from shardmill.cli.main import main

        async def run_cell():
            main(["ingest", "raw", "--to", "out"], standalone_mode=False)

        asyncio.run(run_cell())
        assert not {"prefect", "torch"} & set(sys.modules)
    """)
    assert (process.returncode, process.stderr, process.stdout.count("Published version 1")) == (0, "", 1)


def test_terminal_shows_progress_bar_and_summary():
    write_ids("raw/a.jsonl", range(1000))
    controller_fd, terminal_fd = pty.openpty()
    command = [SHARDMILL_EXECUTABLE, "ingest", "raw", "--to", "out"]
    output = b""
    with subprocess.Popen(
        command, stdout=terminal_fd, stderr=terminal_fd, env={**os.environ, "TERM": "xterm"}
    ):
        os.close(terminal_fd)
        with suppress(OSError), open(controller_fd, "rb", buffering=0) as file:
            while data := file.read(4096):
                output += data
    assert b"11.9 kB of 11.9 kB, 1,000 rows, 1/1 shards" in output
    assert b"Rows: 1,000 added" in output


def test_help_skips_slow_imports_and_missing_extra_is_named():
    process = run_script("""
        import sys
        from shardmill.cli.main import main

        for arguments in (["--help"], ["ingest", "--help"], ["rejects", "--help"]):
            main(arguments, standalone_mode=False)
        assert not {"pyarrow", "pydantic", "rich"} & set(sys.modules)
        sys.modules.update(dict.fromkeys(["braceexpand", "dask", "prefect", "pydantic", "yaml", "zstandard"]))
        main(["rejects", "out"], standalone_mode=False)
        main(["ingest", "raw", "--to", "out"])
    """)
    assert all(f"  {name} " in process.stdout for name in COMMANDS)
    rejects, ingest = process.stderr.splitlines()
    assert "not a shardmill dataset" in rejects
    assert (process.returncode, "pip install 'shardmill[flows]'" in ingest) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("ingest raw", 2, "--to DATASET"),
        ("ingest raw --to out --max-rejected-rows many", 2, "many"),
        ("ingest raw --to out --config gone.yaml", 2, "gone.yaml"),
        ("ingest raw --to http://127.0.0.1/out", 2, "HTTP is read-only"),
        ("ingest raw --to out", 1, "no file or directory raw"),
        ("injest", 2, "No such command"),
    ],
)
def test_usage_error_exits_with_2_and_invalid_input_with_1(arguments, status, message):
    result = invoke_cli(*arguments.split())
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr


def test_failed_first_run_prints_report_and_escaped_rejects():
    line = b"\x1b[2J[red]\xff"
    write_jsonl("raw/\x1b[31ma.jsonl", [{"id": 1}, *[line] * 7])
    write_jsonl("raw/b.tar", [b"version https://git-lfs.github.com/spec/v1"])
    with run_thread_cluster() as address:
        failed = invoke_cli("ingest", "raw", "--to", "out", "--scheduler", address, "--json")
    report = json.loads(failed.stdout)
    assert (failed.exit_code, report["version"], report["rows_rejected"]) == (1, None, 7)
    output = invoke_cli("rejects", "out").stdout
    assert all(text in output for text in ("7 rows: ", r"\x1b[2J[red]\xff", "and 2 more", "Git LFS"))
    assert "\x1b" not in output + failed.stderr
    shard, *rows = json.loads(invoke_cli("rejects", "out", "--json").stdout)
    assert [shard["position"], *(row["position"] for row in rows)] == [None, *range(2, 9)]
    assert base64.b64decode(rows[0]["raw_base64"]).rstrip() == line


def test_table_is_aligned_and_escapes_control_characters(capsys):
    print_table(["name", "rows"], [["漢字", 1], ["a\n\x1b", 200]], right_aligned=["rows"])
    assert capsys.readouterr().out.splitlines() == ["name     rows", "漢字        1", r"a\n\x1b   200"]


@pytest.mark.parametrize(
    ("name", "text", "environment", "expected"),
    [
        ("profiles.toml", "", {}, False),
        ("profiles.toml", "", {"PREFECT_API_URL": "u"}, True),
        ("profiles.toml", 'active = "a"\n[profiles.a]\nPREFECT_API_URL = "u"', {}, True),
        (
            "profiles.toml",
            'active = "a"\n[profiles.a]\nPREFECT_API_URL = "u"',
            {"PREFECT_API_URL": ""},
            False,
        ),
        ("profiles.toml", 'active = "a"\n[profiles.b]\nPREFECT_API_URL = "u"', {}, False),
        (
            "profiles.toml",
            'active = "a"\n[profiles.b]\nPREFECT_API_URL = "u"',
            {"PREFECT_PROFILE": "b"},
            True,
        ),
        ("prefect.toml", '[api]\nurl = "u"', {}, True),
        ("pyproject.toml", '[tool.prefect]\napi.url = "u"', {}, True),
        ("pyproject.toml", "not toml", {}, False),
    ],
)
def test_prefect_api_is_detected_in_each_settings_source(
    tmp_path, monkeypatch, name, text, environment, expected
):
    (tmp_path / name).write_text(text)
    for variable, value in {"PREFECT_HOME": str(tmp_path), **environment}.items():
        monkeypatch.setenv(variable, value)
    assert is_prefect_api_configured() == expected


def test_rejected_tar_sample_shows_key_and_members(tmp_path):
    write_tar(tmp_path / "a.tar", {"dogs/7.jpg": b"x" * 2000, "dogs/7.cls": "beagle"})
    assert run_cli("ingest", tmp_path / "a.tar", "--to", tmp_path / "out").returncode == 1
    expected = "sample dogs/7: dogs/7.jpg (2.0 kB), dogs/7.cls (6 B)"
    assert run_cli("rejects", tmp_path / "out").stdout.splitlines()[-1] == f"    {expected}"
    assert run_cli_json("rejects", tmp_path / "out")[0]["raw"] == expected
