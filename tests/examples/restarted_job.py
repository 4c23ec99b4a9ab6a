"""A job whose first attempt fails after a new version is committed. Each rank records its version."""

import os
import sys
from pathlib import Path

import torch.distributed as dist

from shardmill.loaders import StreamingDataset
from tests.support.datasets import publish_tables
from tests.support.servers import wait_until

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    # gloo would find the last attempt's addresses in the store, so the ranks synchronize through files.
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    dist.init_process_group("gloo")
    version = StreamingDataset(directory / "dataset").version
    (directory / f"{attempt}-{dist.get_rank()}").symlink_to(str(version))
    wait_until(lambda: len(list(directory.glob(f"{attempt}-?"))) == 2, "the other rank")
    if attempt == "0" and dist.get_rank() == 0:
        publish_tables(directory / "dataset", {"id": range(10, 20)})
        sys.exit(1)
