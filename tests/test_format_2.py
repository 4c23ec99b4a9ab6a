"""Datasets and loader states of format 2. Every later release must read them identically.

Never regenerate these fixtures to make a test pass: users have files like them. A new format gets new ones.
"""

import json
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torchdata.stateful_dataloader import StatefulDataLoader

from shardmill.format.version import Version
from shardmill.loaders import Budget, Mixture, Pack, StreamingDataLoader, StreamingDataset
from tests.support.ingestion import run_cli
from tests.support.loading import collect_ids
from tests.support.shards import write_jsonl
from tests.test_format_1 import make_row

pytestmark = pytest.mark.integration

FIXTURES = Path(__file__).parent / "fixtures" / "format-2"
DATASET = FIXTURES / "dataset"
DERIVED = FIXTURES / "derived"
DELETED_IDS = (7, 300, 499)
REMAINING_IDS = [row_id for row_id in range(500) if row_id not in DELETED_IDS]
SHUFFLE_OPTIONS = {"shuffle": True, "seed": 7, "shuffle_buffer": "2MB"}


def create_budget_loader():
    return StreamingDataLoader(StreamingDataset(DATASET, **SHUFFLE_OPTIONS), budget=Budget("tokens", 24))


def create_packed_loader():
    return StreamingDataLoader(
        StreamingDataset(DATASET, pack=Pack("tokens", 8, split=False), **SHUFFLE_OPTIONS), 6
    )


def create_mixture_loader(weights=(1, 3)):
    """The saved state is from the second stage of a run that began with other weights."""
    parts = [StreamingDataset(url, columns=["id"]) for url in (DATASET, DERIVED)]
    return StreamingDataLoader(Mixture(parts, weights=list(weights), epoch_size=120, **SHUFFLE_OPTIONS), 6)


def test_every_version_yields_its_rows():
    assert list(StreamingDataset(DATASET, version="first")) == [make_row(row_id) for row_id in range(400)]
    assert list(StreamingDataset(DATASET)) == list(map(make_row, REMAINING_IDS))
    assert list(StreamingDataset(DERIVED)) == [{"id": row_id} for row_id in REMAINING_IDS]
    history = json.loads(run_cli("history", DATASET, "--json").stdout)
    assert [entry["operation"] for entry in history] == ["compact", "delete", "ingest", "tag", "ingest"]
    assert [upstream.version for upstream in Version.open(DERIVED).root.lineage] == [5]


@pytest.mark.parametrize(
    ("state_name", "create_loader", "column"),
    [
        ("budget", create_budget_loader, "id"),
        ("packed", create_packed_loader, "tokens"),
        ("staged", create_mixture_loader, "id"),
    ],
)
def test_state_resumes_with_the_same_batches(state_name, create_loader, column):
    saved = json.loads((FIXTURES / f"{state_name}.json").read_text())
    loader = create_loader()
    loader.load_state_dict(saved["state"])
    assert collect_ids(loader, column) == saved["rest"]


def make_rank_loader(rank, state=None):
    datasets = [StreamingDataset(url, columns=["id"], version="latest") for url in (DATASET, DERIVED)]
    mixture = Mixture(datasets, weights=[3, 1], epoch_size=130, rank=rank, world_size=4, **SHUFFLE_OPTIONS)
    loader = StreamingDataLoader(mixture, 2)
    if state:
        loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("rank", range(4))
def test_mixture_on_several_ranks_keeps_its_order_until_the_epoch_ends(rank):
    saved = json.loads((FIXTURES / "ranks.json").read_text())
    loader = make_rank_loader(rank, saved["state"])
    first_batches = collect_ids(islice(loader, 2))
    loader = make_rank_loader(rank, loader.state_dict())
    assert first_batches + collect_ids(loader) == saved["rest"][rank]
    new_loader = make_rank_loader(rank)
    new_loader.set_epoch(1)
    assert collect_ids(loader) == collect_ids(new_loader)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")
def test_stateful_data_loader_resumes_with_the_same_batches():
    saved = json.loads((FIXTURES / "stateful.json").read_text())
    dataset = StreamingDataset(
        DATASET, columns=["id"], version="latest", rank=1, world_size=2, **SHUFFLE_OPTIONS
    )
    loader = StatefulDataLoader(dataset, 6, num_workers=2)
    loader.load_state_dict(saved["state"])
    assert collect_ids(loader) == saved["rest"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_state_in_a_distributed_checkpoint_resumes_after_conversion(tmp_path):
    saved = json.loads((FIXTURES / "staged.json").read_text())
    dcp.save({"loader": saved["state"]}, checkpoint_id=tmp_path / "checkpoint", no_dist=True)
    dcp_to_torch_save(tmp_path / "checkpoint", tmp_path / "checkpoint.pt")
    loader = create_mixture_loader()
    loader.load_state_dict(torch.load(tmp_path / "checkpoint.pt")["loader"])
    assert collect_ids(loader) == saved["rest"]


def test_append_restores_no_duplicate_or_deleted_row(ingest, tmp_path):
    dataset_copy = shutil.copytree(DATASET, tmp_path / "dataset")
    assert run_cli("verify", dataset_copy).returncode == 0
    new_shard = write_jsonl(
        tmp_path / "more.jsonl", [make_row(3), make_row(501) | {"id": 300}, make_row(500)]
    )
    report = ingest(new_shard, to=dataset_copy, unique={"column": "text", "keep": "first"})
    assert (report.rows_duplicate, report.rows_deleted) == (1, 1)
    assert StreamingDataset(dataset_copy)[-2:] == [make_row(498), make_row(500)]
