"""Local datasets that the tests of several loader stages read."""

import os

import pytest

from shardmill.loaders.execution import executor_choice
from tests.loaders.mixtures import MIXTURE_ROW_COUNTS
from tests.loaders.numbered_rows import ROW_COUNT
from tests.support.loading import write_numbered_dataset


@pytest.fixture(scope="module")
def numbered_url(tmp_path_factory):
    return write_numbered_dataset(tmp_path_factory.mktemp("data"), ROW_COUNT)


@pytest.fixture(scope="module")
def mixture_urls(tmp_path_factory):
    """URLs by dataset index. The ids of dataset `i` start at `1000 * i`."""
    return {
        index: write_numbered_dataset(tmp_path_factory.mktemp("data"), row_count, first_id=1000 * index)
        for index, row_count in MIXTURE_ROW_COUNTS.items()
    }


@pytest.fixture
def use_subprocesses(monkeypatch):
    """Read in subprocesses wherever that is possible, however small the dataset."""
    monkeypatch.setattr(executor_choice, "_are_subprocesses_faster", lambda *_: True)


@pytest.fixture
def use_threads(monkeypatch):
    """Read in this process, for a test that patches or inspects it."""
    monkeypatch.setattr(executor_choice, "_are_subprocesses_faster", lambda *_: False)


@pytest.fixture(params=["use_threads", "use_subprocesses"])
def each_executor(request):
    request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def select_executor(request):
    """`SHARDMILL_SUBPROCESSES=1` runs the loader's tests on that executor, unless they select one."""
    if os.environ.get("SHARDMILL_SUBPROCESSES"):
        request.getfixturevalue("use_subprocesses")
