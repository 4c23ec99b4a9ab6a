"""`loader.trace`: the source rows of a step."""

from itertools import islice

import pyarrow.compute as pc
import pytest

from shardmill.errors import UsageError
from shardmill.loaders import Budget, Mixture, Pack, StreamingDataset
from tests.loaders.mixtures import make_mixture_loaders
from tests.support.datasets import publish_tables
from tests.support.loading import collect_ids, make_rank_loaders, run_steps

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("pack", "batching"),
    [
        (None, {"batch_size": 4}),
        (None, {"batch_size": 7, "pad_last": True}),
        (None, {"batch_size": None, "budget": Budget("tokens", 30)}),
        (Pack("tokens", 12), {"batch_size": 2}),
        (Pack("tokens", 12, split=False), {"batch_size": 1}),
    ],
    ids=["rows", "pad_last", "budget", "concat_then_split", "best_fit"],
)
def test_trace_lists_every_row_of_a_step(tmp_path, pack, batching):
    def make_table(first_id):
        return {
            "id": range(first_id, first_id + 20),
            "tokens": [[n] * (1 + n % 5) for n in range(first_id, first_id + 20)],
        }

    urls = [
        publish_tables(tmp_path / str(n), make_table(n + 1), make_table(n + 21), block_bytes=200)
        for n in (0, 100)
    ]

    def make_dataset(**options):
        datasets = [StreamingDataset(url, version=1, filter=pc.field("id") != 5, pack=pack) for url in urls]
        return Mixture(datasets, shuffle=True, **options)

    loaders = make_rank_loaders(make_dataset, 2, **batching)
    for step, batches in enumerate(zip(*loaders, strict=True)):
        origins = loaders[0].trace(step)
        for rank, batch in enumerate(batches):
            if pack:
                yielded_ids = batch["tokens"][batch["position_ids"] == 0]
            else:
                yielded_ids = batch["id"][batch.get("__valid__", slice(None))]
            rank_origins = [origin for origin in origins if origin["rank"] == rank]
            assert [
                100 * urls.index(entry["dataset"]) + entry["row"] + 1 for entry in rank_origins
            ] == yielded_ids[yielded_ids > 0].tolist()
        for origin in origins:
            assert (origin["source"], origin["source_row"]) == (
                f"source-1-{origin['row'] // 20}",
                origin["row"] % 20 + 1,
            )
    with pytest.raises(UsageError, match="an epoch has"):
        loaders[0].trace(len(loaders[0]))


def test_trace_matches_the_batches_after_a_resume_on_another_world_size(mixture_urls):
    *_, (_, state) = islice(run_steps(make_mixture_loaders(mixture_urls, {0: 1}, 3, None)), 3)
    [loader] = make_mixture_loaders(mixture_urls, {0: 1}, 1, state)
    batches = collect_ids(loader)
    assert [
        [origin["row"] for origin in loader.trace(step)] for step in range(len(loader))[-len(batches) :]
    ] == batches
