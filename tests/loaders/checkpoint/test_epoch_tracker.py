"""The epoch rules as a state machine, checked against real loaders on one to three ranks."""

import json
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from torch.utils.data import DataLoader

from shardmill.loaders import StreamingDataLoader, StreamingDataset
from tests.support.loading import collect_ids, flatten, write_numbered_dataset

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:This DataLoader will create")]

ROW_COUNT, GLOBAL_BATCH_SIZE = 60, 12
STEPS_PER_EPOCH = ROW_COUNT // GLOBAL_BATCH_SIZE


@cache
def get_dataset_directory():
    directory = tempfile.TemporaryDirectory()
    write_numbered_dataset(directory.name, ROW_COUNT)
    return directory


def open_dataset(**options):
    """`lanes` is fixed, so a step has the same rows on any world size."""
    return StreamingDataset(
        get_dataset_directory().name, **{"shuffle": True, "lanes": 6, "version": 1, **options}
    )


@cache
def get_expected_steps(epoch):
    loader = StreamingDataLoader(open_dataset(), GLOBAL_BATCH_SIZE)
    loader.set_epoch(epoch)
    return list(map(sorted, collect_ids(loader)))


def take_step(iterators):
    return sorted(flatten(next(batches)["id"].tolist() for batches in iterators))


@dataclass
class EpochModel:
    """The expected state of one loader. Positions are (epoch, completed step count)."""

    next_epoch: int = 0
    loaded: tuple | None = None
    saved: tuple = (0, 0)
    is_unfinished: bool = False

    @property
    def start_position(self):
        return self.loaded if self.loaded and self.loaded[0] == self.next_epoch else (self.next_epoch, 0)


class JobStateMachine(RuleBasedStateMachine):
    @initialize(world_size=st.integers(1, 3))
    def start(self, world_size):
        self.datasets = [open_dataset(rank=rank, world_size=world_size) for rank in range(world_size)]
        self.loaders, self.model, self.iterators = self.make_loaders(), EpochModel(), None

    def make_loaders(self):
        return [
            StreamingDataLoader(dataset, GLOBAL_BATCH_SIZE // len(self.datasets)) for dataset in self.datasets
        ]

    def advance(self):
        epoch, step_index = self.position
        assert take_step(self.iterators) == get_expected_steps(epoch)[step_index]
        self.position = self.model.saved = (epoch, step_index + 1)
        self.model.next_epoch, self.model.is_unfinished = epoch + 1, step_index + 1 < STEPS_PER_EPOCH
        if step_index + 1 == STEPS_PER_EPOCH:
            assert [list(batches) for batches in self.iterators] == [[]] * len(self.iterators)
            self.model.loaded = self.iterators = None

    @precondition(lambda self: not self.iterators)
    @rule()
    def begin_pass(self):
        self.iterators, self.position = list(map(iter, self.loaders)), self.model.start_position
        self.advance()
        if self.iterators:
            self.advance()

    @precondition(lambda self: self.iterators)
    @rule()
    def read_step(self):
        self.advance()

    @rule()
    def close_iterators(self):
        for batches in self.iterators or ():
            batches.close()
        self.iterators = None

    @precondition(lambda self: self.model.start_position[1] < STEPS_PER_EPOCH - 1)
    @rule()
    def peek_first_batch(self):
        epoch, step_index = self.model.start_position
        assert take_step(map(iter, self.loaders)) == get_expected_steps(epoch)[step_index]
        if not self.model.is_unfinished:
            self.model.saved = (epoch, step_index + 1)

    @rule(step_count=st.integers(1, STEPS_PER_EPOCH))
    def read_with_a_second_loader(self, step_count):
        other_loaders = self.make_loaders()
        [epoch] = {loader.epoch for loader in other_loaders}
        iterators = list(map(iter, other_loaders))
        assert [take_step(iterators) for _ in range(step_count)] == get_expected_steps(epoch)[:step_count]

    @rule(row_count=st.integers(1, ROW_COUNT // 3))
    def read_rows_on_one_rank(self, row_count):
        assert len(list(islice(self.datasets[0], row_count))) == row_count

    @precondition(lambda self: not self.iterators)
    @rule(epoch=st.integers(0, 3), on_dataset=st.booleans())
    def set_epoch(self, epoch, on_dataset):
        if self.model.loaded == (epoch, STEPS_PER_EPOCH):
            return
        for target in self.datasets if on_dataset else self.loaders:
            target.set_epoch(epoch)
        self.model.next_epoch, self.model.is_unfinished = epoch, False
        self.model.saved = self.model.start_position

    @rule(world_size=st.integers(1, 3))
    def save_and_load_in_a_new_job(self, world_size):
        [state_json] = {json.dumps(loader.state_dict()) for loader in self.loaders}
        epoch, step_index = self.model.saved
        self.close_iterators()
        self.start(world_size)
        for loader in self.loaders:
            loader.load_state_dict(json.loads(state_json))
        self.model = EpochModel(
            epoch + (step_index == STEPS_PER_EPOCH), (epoch, step_index), (epoch, step_index)
        )
        assert {loader.epoch for loader in self.loaders} == {self.model.next_epoch}

    def teardown(self):
        self.close_iterators()


TestJobStateMachine = JobStateMachine.TestCase


TestJobStateMachine.settings = settings(max_examples=50, stateful_step_count=16)


def test_each_epoch_is_a_different_permutation_of_all_rows():
    assert (
        sorted(flatten(get_expected_steps(0)))
        == sorted(flatten(get_expected_steps(1)))
        == list(range(ROW_COUNT))
    )
    assert get_expected_steps(0) != get_expected_steps(1)


LOADER_FACTORIES = {
    "streaming": StreamingDataLoader,
    "plain": DataLoader,
    "drop_last": partial(DataLoader, drop_last=True),
    "workers": partial(DataLoader, num_workers=2),
    "persistent": partial(DataLoader, num_workers=2, persistent_workers=True),
}


@pytest.mark.parametrize("loader_name", LOADER_FACTORIES)
def test_truncated_epochs_differ_and_peeking_does_not_advance_the_epoch(loader_name):
    def read_epochs(should_peek):
        loader, epoch_ids = LOADER_FACTORIES[loader_name](open_dataset(lanes=None, batch_size=7), 7), []
        for _ in range(3):
            if should_peek:
                next(iter(loader))
            epoch_ids.append(tuple(flatten(collect_ids(islice(loader, ROW_COUNT // 7)))))
        return epoch_ids

    assert len(set(expected := read_epochs(should_peek=False))) == 3
    assert read_epochs(should_peek=True) == expected
