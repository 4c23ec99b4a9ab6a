"""`loader.skip`: omitting steps."""

import pytest

from shardmill.loaders import StreamingDataLoader, StreamingDataset
from tests.loaders.mixtures import make_mixture_loaders
from tests.support.loading import collect_ids

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("skip_count", [0, 1, 4, 5, 6, 13])
@pytest.mark.parametrize("step_count", [0, 1, 2, 6])
def test_skip_omits_exactly_the_requested_steps_before_or_during_a_loop(mixture_urls, step_count, skip_count):
    def read_with_skip(steps_to_skip):
        loader, yielded_batches = StreamingDataLoader(StreamingDataset(mixture_urls[1], shuffle=True), 16), []
        loader.skip(steps_to_skip if not step_count else 0)
        while loader.epoch < 4:
            for batch in loader:
                yielded_batches.append(batch["id"].tolist())
                if len(yielded_batches) == step_count:
                    loader.skip(steps_to_skip)
        return yielded_batches

    all_batches = read_with_skip(0)
    assert read_with_skip(skip_count) == all_batches[:step_count] + all_batches[step_count + skip_count :]


def test_state_saved_after_a_skip_resumes_after_the_skipped_steps(mixture_urls):
    all_batches, (loader,) = (
        collect_ids(make_mixture_loaders(mixture_urls, {0: 1, 1: 1}, 1, None)[0]),
        make_mixture_loaders(mixture_urls, {0: 1, 1: 1}, 1, None),
    )
    loader.skip(5)
    assert (
        collect_ids(make_mixture_loaders(mixture_urls, {0: 1, 1: 1}, 1, loader.state_dict())[0])
        == all_batches[5:]
    )
