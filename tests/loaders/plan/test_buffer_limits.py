"""The restrictions that keep a mixture of many datasets within the memory bound."""

import pytest

from shardmill.loaders.plan.buffer_limits import BufferDemand, BufferLimits, choose_buffer_limits
from shardmill.sizes import MiB

# docs/performance.md allows 1.3 times the buffer and 300 MB, of which blocks may take 96 MiB.
MAX_BYTES_FOR_64_MIB = (1.3 * 64 + 96) * MiB


def create_demands(dataset_count, buffer_mib, **fields):
    defaults = {"data_nbytes": 10**12, "block_nbytes": MiB, "has_bins": False, "spans_blocks": False}
    demand = BufferDemand(buffer_mib * MiB // dataset_count, **defaults | fields)
    return dict.fromkeys(range(dataset_count), demand)


@pytest.mark.parametrize(
    "demands",
    [
        create_demands(80, 640, spans_blocks=True),
        create_demands(30, 1),
        create_demands(5, 640, block_nbytes=200 * MiB),
        create_demands(1000, 64, data_nbytes=50_000, block_nbytes=50_000),
    ],
    ids=["default buffer", "small buffer", "large row groups", "small datasets"],
)
def test_mixture_with_few_or_small_blocks_has_no_restrictions(demands):
    assert choose_buffer_limits(demands, shuffle=True) == BufferLimits()


def test_read_ahead_is_disabled_before_blocks_are_sliced():
    assert choose_buffer_limits(create_demands(80, 64), shuffle=True) == BufferLimits(reads_ahead=False)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("dataset_count", [200, 1000])
def test_two_slices_of_every_dataset_fill_the_bound(dataset_count, shuffle):
    limits = choose_buffer_limits(create_demands(dataset_count, 64), shuffle)
    assert len(limits.sliced_datasets) == dataset_count
    assert 2 * dataset_count * limits.slice_nbytes == pytest.approx(MAX_BYTES_FOR_64_MIB, rel=1e-3)


def test_dataset_with_a_large_part_of_the_buffer_is_not_sliced():
    demands = create_demands(200, 32) | {200: create_demands(1, 32)[0]}
    limits = choose_buffer_limits(demands, shuffle=True)
    assert limits.sliced_datasets == frozenset(range(200))
    assert 32 * MiB + 2 * 200 * limits.slice_nbytes <= MAX_BYTES_FOR_64_MIB


@pytest.mark.parametrize("fields", [{"has_bins": True}, {"block_nbytes": 100 * MiB}])
def test_pools_and_large_row_groups_are_not_sliced(fields):
    demands = create_demands(200, 64, **fields)
    assert choose_buffer_limits(demands, shuffle=True) == BufferLimits(reads_ahead=False)
