"""Build mixtures of the datasets in the `mixture_urls` fixture."""

from functools import partial

from shardmill.loaders import Mixture, StreamingDataset
from tests.support.loading import make_rank_loaders

MIXTURE_ROW_COUNTS = {0: 150, 1: 90, 2: 7}


def make_mixture(urls, weights, epoch_size=60, **options):
    """`weights` maps the index of each dataset to include to its weight."""
    datasets = [StreamingDataset(urls[dataset_index], version=1) for dataset_index in weights]
    options = {"shuffle": True, "shuffle_buffer": "6kB", **options}
    return Mixture(datasets, weights=list(weights.values()), epoch_size=epoch_size, **options)


def make_mixture_loaders(urls, weights, world_size, state, strict=False):
    """Return one loader for each rank, resumed from `state` unless it is None."""
    loaders = make_rank_loaders(partial(make_mixture, urls, weights), world_size, 3)
    for loader in loaders if state else ():
        loader.load_state_dict(state, strict=strict)
    return loaders
