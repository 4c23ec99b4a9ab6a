"""The sdist, the wheel and a git URL, installed in fresh environments with the newest dependencies."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

from shardmill.tasks.executors.release import hash_source_files
from tests.support.ingestion import read_rows
from tests.support.shards import write_jsonl
from tests.tasks.transforms.tokens.sample_tokenizers import (
    encode_with_library,
    generate_edge_case_texts,
    make_added_token,
    make_bpe,
    save_tokenizer,
)

pytestmark = pytest.mark.integration

ROOT = Path(__file__).resolve().parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]
PACKAGES = ("shardmill", "flows", "tasks", "loaders")

EPOCH = """
from shardmill.loaders import StreamingDataLoader, StreamingDataset
loader = StreamingDataLoader(StreamingDataset("dataset", shuffle=True), batch_size=16)
print([row_id for batch in loader for row_id in batch["id"].tolist()])
"""


def run_unchecked(*command, cwd):
    settings = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    return subprocess.run(command, cwd=cwd, env=settings, capture_output=True, text=True, check=False)


def run(*command, cwd):
    process = run_unchecked(*command, cwd=cwd)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("install")
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def clone(directory):
    """A repository that holds the working tree, with nothing that git ignores."""
    clone, listing = directory / "clone", ["ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in run("git", *listing, cwd=ROOT).split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name, follow_symlinks=False)
    run("git", "init", cwd=clone)
    commit_all(clone)
    return clone


def commit_all(repository):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    run("git", "add", ".", cwd=repository)
    run("git", *author, "commit", "--message=Snapshot", cwd=repository)


def get_commit(repository):
    return run("git", "rev-parse", "--short=7", "HEAD", cwd=repository).strip()


@pytest.fixture(scope="module")
def distributions(directory, clone):
    """The sdist, and the wheel that is built from it."""
    run(*UV, "build", "--python", sys.executable, "--out-dir", directory / "dist", cwd=clone)
    return {suffix: next((directory / "dist").glob(f"*.{suffix}")) for suffix in ("tar.gz", "whl")}


def install(environment, requirement, *options):
    run(*UV, "venv", "--python", sys.executable, environment, cwd=environment.parent)
    run(*UV, "pip", "install", "--python", environment, requirement, *options, cwd=environment.parent)
    return environment / "bin"


def install_with_torch(environment, requirement):
    """Install `requirement`, and link the running torch instead of downloading gigabytes."""
    torch, links = importlib.metadata.distribution("torch"), environment / "borrowed"
    excluded = environment.with_suffix(".txt")
    excluded.write_text("torch")
    bin_directory = install(environment, requirement, *torch.requires, "--excludes", excluded)
    # Last, and outside site-packages: an installer that met the links would write through them.
    links.mkdir()
    for name in {file.parts[0] for file in torch.files} - {".."}:
        (links / name).symlink_to(torch.locate_file(name))
    Path(sysconfig.get_path("purelib", "venv", {"base": environment}), "borrowed.pth").write_text(str(links))
    return bin_directory


def list_packages(bin_directory):
    listing = run(*UV, "pip", "list", "--python", bin_directory.parent, "--format=json", cwd=bin_directory)
    return {package["name"] for package in json.loads(listing)}


@pytest.fixture(scope="module")
def converter(directory, distributions):
    return install(directory / "converter", f"shardmill[flows] @ {distributions['whl'].as_uri()}")


@pytest.fixture(scope="module")
def trainer(directory, distributions):
    return install_with_torch(directory / "trainer", f"shardmill[torch] @ {distributions['whl'].as_uri()}")


def ingest(bin_directory, directory):
    write_jsonl(directory / "raw/a.jsonl.zst", [{"id": row_id} for row_id in range(100)])
    report = run(bin_directory / "shardmill", "ingest", "raw", "--to", "dataset", "--json", cwd=directory)
    return json.loads(report)["rows_added"]


def read_epoch(bin_directory, directory):
    return json.loads(run(bin_directory / "python", "-c", EPOCH, cwd=directory))


def list_expected_files(clone):
    """Return the path under shardmill/ of every file of the four source directories."""
    names = run("git", "ls-files", *PACKAGES, cwd=clone).splitlines()
    return {f"shardmill/{name.removeprefix('shardmill/')}" for name in names if (clone / name).is_file()}


def test_the_wheel_holds_the_complete_package_and_nothing_else(distributions, clone):
    with zipfile.ZipFile(distributions["whl"]) as wheel:
        names = set(wheel.namelist())
        declared = wheel.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    metadata = {name for name in names if ".dist-info/" in name}
    assert names - metadata == list_expected_files(clone)
    assert {"shardmill/py.typed", "shardmill/flows/__init__.py", "shardmill/loaders/loader.py"} <= names
    assert any(name.endswith("/LICENSE") for name in metadata)
    assert re.findall(r'Requires-Dist: torch\b.*extra == "(.*)"', declared) == ["torch"]


def test_the_sdist_holds_real_files_and_no_tests(distributions, clone):
    with tarfile.open(distributions["tar.gz"]) as sdist:
        members = sdist.getmembers()
    assert [member.name for member in members if member.issym() or member.islnk()] == []
    names = {member.name.partition("/")[2] for member in members if member.isfile()}
    assert names >= {*list_expected_files(clone), "LICENSE", "README.md"}
    assert {name.partition("/")[0] for name in names if "/" in name} == {"shardmill", "shardmill.egg-info"}


def test_a_wheel_names_its_commit_and_has_the_source_digest_of_its_source_tree(converter, clone, tmp_path):
    assert f"+g{get_commit(clone)}" in run(converter / "shardmill", "--version", cwd=tmp_path)
    program = "from shardmill.tasks.executors.release import SOURCE_DIGEST; print(SOURCE_DIGEST)"
    digest = run(converter / "python", "-c", program, cwd=tmp_path)
    assert digest.strip() == hash_source_files(clone / "shardmill")


@pytest.fixture
def shallow_clone(clone, tmp_path):
    run("git", "clone", "--depth=1", clone.as_uri(), "shallow", cwd=tmp_path)
    return tmp_path / "shallow"


def get_installed_version(bin_directory):
    return run(
        bin_directory / "python", "-c", "import shardmill; print(shardmill.__version__)", cwd=bin_directory
    ).strip()


def test_an_editable_install_of_a_shallow_clone_names_the_current_commit(shallow_clone, tmp_path):
    bin_directory = install(tmp_path / "environment", f"--editable={shallow_clone}", "--no-deps")
    (shallow_clone / "tasks/progress.py").write_text("")
    assert get_installed_version(bin_directory).endswith(f".g{get_commit(shallow_clone)}.dirty")
    commit_all(shallow_clone)
    assert get_installed_version(bin_directory).endswith(f".g{get_commit(shallow_clone)}")


@pytest.mark.parametrize("tag", [None, "v7.1.0"])
def test_an_archive_without_git_has_the_version_of_its_tag_or_the_fallback(shallow_clone, tmp_path, tag):
    if tag:
        run("git", "-c", "tag.gpgsign=false", "tag", tag, cwd=shallow_clone)
    run(
        "git",
        "archive",
        "--prefix=source/",
        "--output",
        tmp_path / "source.tar.gz",
        "HEAD",
        cwd=shallow_clone,
    )
    bin_directory = install(tmp_path / "environment", tmp_path / "source.tar.gz", "--no-deps")
    fallback = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools_scm"][
        "fallback_version"
    ]
    assert get_installed_version(bin_directory) == (tag or fallback).removeprefix("v")


def test_one_extra_ingests_without_torch_and_the_other_trains_without_prefect_or_dask(
    converter, trainer, tmp_path
):
    assert list_packages(converter) & {"prefect", "torch"} == {"prefect"}
    assert list_packages(trainer) & {"dask", "distributed", "prefect", "pyarrow"} == {"pyarrow"}
    assert ingest(converter, tmp_path) == 100
    assert sorted(read_epoch(trainer, tmp_path)) == list(range(100))
    assert json.loads(run(trainer / "shardmill", "info", "dataset", "--json", cwd=tmp_path))["rows"] == 100
    name = run(converter / "python", "-c", "import shardmill.flows as f; print(f.ingest.name)", cwd=tmp_path)
    assert "ingest" in name


def test_a_missing_extra_gives_its_install_command(converter, trainer, tmp_path):
    write_jsonl(tmp_path / "raw/a.jsonl", [{"text": "words"}])
    (tmp_path / "tokens.yaml").write_text("tokenize: openai-community/gpt2")
    ingestion = ["ingest", "raw", "--to", "dataset"]
    for extra, command in [
        ("torch", [converter / "python", "-c", "import shardmill.loaders"]),
        ("tokenizers", [converter / "shardmill", *ingestion, "--config", "tokens.yaml"]),
        ("audio", [trainer / "python", "-c", "import shardmill.media.audio"]),
        ("video", [trainer / "python", "-c", "import shardmill.media.video"]),
        ("flows", [trainer / "python", "-c", "import shardmill.flows"]),
        ("flows", [trainer / "shardmill", *ingestion]),
    ]:
        process = run_unchecked(*command, cwd=tmp_path)
        assert process.returncode != 0
        assert f"pip install 'shardmill[{extra}]'" in process.stderr
        assert command[0].name == "python" or "Traceback" not in process.stderr


@pytest.fixture(scope="module")
def from_git(directory, clone):
    return install_with_torch(directory / "all", f"shardmill[flows,tokenizers,torch] @ git+{clone.as_uri()}")


def test_an_install_from_a_git_url_ingests_and_trains(from_git, tmp_path):
    assert ingest(from_git, tmp_path) == 100
    assert sorted(read_epoch(from_git, tmp_path)) == list(range(100))


def test_the_newest_tokenizers_gives_the_ids_of_the_installed_one_without_transformers(from_git, tmp_path):
    assert list_packages(from_git) & {"tokenizers", "transformers"} == {"tokenizers"}
    assert run(from_git / "python", "-c", "import tokenizers as t; print(t.__version__)", cwd=tmp_path) > "1"
    texts, definition = generate_edge_case_texts(0, 2000), make_bpe([make_added_token("</s>", special=True)])
    template = "{{ messages[0].content }}</s>{% generation %}{{ messages[1].content }}</s>{% endgeneration %}"
    save_tokenizer(tmp_path / "tokenizer", definition, chat_template=template)
    chats = [
        {"text": text, "messages": [{"role": role, "content": text} for role in ("user", "assistant")]}
        for text in texts
    ]
    write_jsonl(tmp_path / "raw/a.jsonl", chats)
    (tmp_path / "tokens.yaml").write_text(
        "tokenize: [tokenizer, {tokenizer: tokenizer, chat: true, to: chat}]"
    )
    run(from_git / "shardmill", "ingest", "raw", "--to", "dataset", "--config", "tokens.yaml", cwd=tmp_path)
    rows = read_rows(tmp_path / "dataset")
    assert [row["tokens"] for row in rows] == encode_with_library(definition, texts, parse=False)
    stop_id = definition["added_tokens"][0]["id"]
    assert all(row["chat"] == [*row["tokens"], stop_id] * 2 for row in rows)
