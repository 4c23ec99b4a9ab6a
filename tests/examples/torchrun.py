"""Start a job under torchrun, with all of its sockets on loopback.

By default, torchrun's store listens on every interface. So this file, as a program, first opens that store
on a loopback socket, and then runs torchrun's own `main`, which shares it.
"""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@contextmanager
def start_job(rank_count, module, *arguments, log, restarts=0):
    """Run `python -m MODULE ARGUMENTS` on each rank, and yield the launcher's process."""
    command = [
        sys.executable,
        "-m",
        __name__,
        f"--nproc-per-node={rank_count}",
        f"--max-restarts={restarts}",
        "-m",
        module,
        *map(str, arguments),
    ]
    loopback_interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    variables = {"GLOO_SOCKET_IFNAME": loopback_interface, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with (
        open(log, "w") as log_file,
        subprocess.Popen(
            command, cwd=ROOT, env=os.environ | variables, stdout=log_file, stderr=log_file
        ) as launcher,
    ):
        try:
            yield launcher
        finally:
            launcher.terminate()  # It terminates its ranks.


def run_job(rank_count, module, *arguments, log, restarts=0):
    """Run a job as `start_job` does, and assert that it succeeds."""
    with start_job(rank_count, module, *arguments, log=log, restarts=restarts) as launcher:
        assert launcher.wait() == 0, log.read_text()[-6000:]


if __name__ == "__main__":
    from torch.distributed import TCPStore
    from torch.distributed.run import main

    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
