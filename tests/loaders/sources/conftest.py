"""A dataset on the S3 server, for tests of remote reads and the cache."""

import pytest

from tests.loaders.sources.remote_dataset import DATASET_BYTES
from tests.support.loading import write_incompressible_dataset


@pytest.fixture
def remote_url(bucket):
    return write_incompressible_dataset(f"{bucket}/data", DATASET_BYTES // 10**6)
