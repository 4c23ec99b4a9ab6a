"""Read the dataset of the `remote_url` fixture, and measure its downloads."""

from shardmill.loaders import StreamingDataLoader, StreamingDataset
from tests.support.loading import collect_ids, flatten

DATASET_BYTES = 6 * 10**6
ALL_IDS = list(range(DATASET_BYTES // 4096))


def make_loader(url, cache_dir, cache_size=10**9, **options):
    options = {"shuffle": True, "shuffle_buffer": "1MB", "version": "latest", **options}
    return StreamingDataLoader(
        StreamingDataset(url, cache_dir=cache_dir, cache_size=cache_size, **options), 32
    )


def measure_epoch_download(loader):
    """Read one epoch, assert that it has every row once, and return the number of bytes fetched."""
    initial_bytes = loader.stats()["bytes_fetched"]
    assert sorted(flatten(collect_ids(loader))) == ALL_IDS
    return loader.stats()["bytes_fetched"] - initial_bytes
