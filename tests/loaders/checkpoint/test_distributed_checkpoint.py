"""States through `torch.distributed.checkpoint`, which loads only the keys that a fresh state has."""

from itertools import islice

import pytest
import torch.distributed.checkpoint as dcp

from shardmill.loaders import StreamingDataLoader
from tests.loaders.mixtures import make_mixture
from tests.support.loading import collect_ids

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:torch.distributed is")]

WEIGHTS = {0: 1, 1: 1}


def make_loader(urls, weights, world_size=1):
    return StreamingDataLoader(make_mixture(urls, weights, rank=0, world_size=world_size), 5)


@pytest.mark.parametrize(
    ("earlier_weights", "earlier_world_size"), [({0: 4, 1: 1}, 1), (WEIGHTS, 2), ({0: 1, 1: 1, 2: 1}, 3)]
)
def test_it_resumes_like_load_state_dict_after_any_change(
    mixture_urls, tmp_path, earlier_weights, earlier_world_size
):
    earlier = make_loader(mixture_urls, earlier_weights, earlier_world_size)
    list(earlier)
    loader, expected, restored = (make_loader(mixture_urls, WEIGHTS) for _ in range(3))
    loader.load_state_dict(earlier.state_dict(), strict=False)
    list(islice(loader, 3))
    dcp.save({"loader": loader}, checkpoint_id=tmp_path, no_dist=True)
    expected.load_state_dict(loader.state_dict())
    dcp.load({"loader": restored}, checkpoint_id=tmp_path, no_dist=True)
    assert restored.state_dict() == loader.state_dict()
    assert collect_ids(restored) + collect_ids(restored) == collect_ids(expected) + collect_ids(expected)
