"""The commands history, tag, gc and verify."""

import json
import subprocess
import sys
from operator import itemgetter

import pytest
from click.testing import CliRunner

from shardmill.cli.main import main
from shardmill.storage.store import Store
from tests.support.versions import backdate_files, commit_source

pytestmark = pytest.mark.integration


@pytest.fixture
def dataset(tmp_path):
    commit_source(Store(tmp_path), [1])
    commit_source(Store(tmp_path), [2, 3], replace=True)
    backdate_files(tmp_path, days=10)
    return str(tmp_path)


def invoke_cli(*args):
    return CliRunner().invoke(main, args, catch_exceptions=False)


def test_history_shows_tags_and_expired_versions(dataset):
    assert invoke_cli("tag", dataset, "paper").output == '"paper" is version 2.\n'
    assert "Nothing to delete" in invoke_cli("gc", dataset).output
    assert "Would expire 1 version: 1." in invoke_cli("gc", dataset, "--retention", "7d", "--dry-run").output
    assert "Expired 1 version: 1." in invoke_cli("gc", dataset, "--retention", "7d").output
    changes = json.loads(invoke_cli("history", dataset, "--json").stdout)
    assert [itemgetter("operation", "rows", "tags", "expired")(change) for change in changes] == [
        ("gc", 2, [], False),
        ("tag", 2, [], False),
        ("ingest", 2, ["paper"], False),
        ("ingest", 1, [], True),
    ]
    assert "(expired)" in invoke_cli("history", dataset).output
    assert len(invoke_cli("history", dataset, "--limit", "2").output.splitlines()) == 3


def test_tag_is_added_moved_listed_and_deleted(dataset):
    assert invoke_cli("tag", dataset, "best", "1").exit_code == 0
    assert invoke_cli("tag", dataset, "best", "2").exit_code == 1
    assert json.loads(invoke_cli("tag", dataset, "best", "2", "--move", "--json").stdout) == {"best": 2}
    assert invoke_cli("tag", dataset).output.split() == ["tag", "version", "best", "2"]
    assert invoke_cli("tag", dataset, "--delete").exit_code == 2
    assert json.loads(invoke_cli("tag", dataset, "best", "--delete", "--json").stdout) == {}


def test_verify_reports_missing_chunk_and_fails(dataset):
    store = Store(dataset)
    store.delete(list(store.list("chunks")))
    result = invoke_cli("verify", dataset, "--json")
    assert result.exit_code == 1
    assert [(entry["cause"], entry["source"]) for entry in json.loads(result.stdout)["damage"]] == [
        ("is missing", "source-2")
    ]


def test_history_tag_and_gc_need_only_the_base_install(dataset):
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys('dask distributed prefect pydantic yaml zstandard'.split()))\n"
        "from shardmill.cli.main import main\n"
        "for name, *arguments in ['history'], ['tag', 'a'], ['gc', '--retention=0'], ['verify'], ['serve']:\n"
        "    print(main([name, sys.argv[1], *arguments], standalone_mode=False) or 0, file=sys.stderr)"
    )
    process = subprocess.run([sys.executable, "-c", script, dataset], capture_output=True, text=True)
    assert [line for line in process.stderr.splitlines() if line.isdigit()] == ["0", "0", "0", "1", "1"]
    assert process.stderr.count("pip install 'shardmill[flows]'") == 2
