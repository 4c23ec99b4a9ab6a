"""Resuming a dataset under torchdata's `StatefulDataLoader`."""

from itertools import islice

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.loaders.numbered_rows import open_shuffled_version_1
from tests.support.loading import collect_ids, write_numbered_dataset

pytestmark = [
    pytest.mark.integration,
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital"),
]


@pytest.mark.parametrize("worker_count", [0, 2])
def test_resume_from_any_step_continues_into_the_next_epoch(tmp_path, worker_count):
    url = write_numbered_dataset(tmp_path, 70)

    def make_loader():
        return StatefulDataLoader(open_shuffled_version_1(url), 16, num_workers=worker_count)

    loader = make_loader()
    first_epoch, second_epoch, third_epoch = collect_ids(loader), collect_ids(loader), collect_ids(loader)
    for step_count in range(1, len(second_epoch) + 1):
        loader, resumed = make_loader(), make_loader()
        assert collect_ids(loader) == first_epoch
        list(islice(loader, step_count))
        resumed.load_state_dict(loader.state_dict())
        assert collect_ids(resumed) + collect_ids(resumed) == second_epoch[step_count:] + third_epoch

    loader, resumed = make_loader(), make_loader()
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert collect_ids(resumed) == second_epoch
