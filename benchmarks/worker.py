"""A tool's process: `python -m benchmarks.worker TOOL [JOB]`.

With a job, it converts and exits, so that its imports are timed too. Otherwise it imports once, and forks for
each job on its standard input. The replies are the child's id and then its metrics, a line each.
"""

import atexit
import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
import traceback
from types import ModuleType

from benchmarks.job import Job

TIMEOUT = 600


def serve(tool: ModuleType) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever the tools print goes to the log.
    actions, *_ = map(importlib.import_module, ("benchmarks.actions", *tool.PRELOAD))
    gc.freeze()  # Or the first collection in each fork would copy every imported object's page.
    for line in sys.stdin:
        if pid := os.fork():
            print("{}" if os.waitpid(pid, 0)[1] else "", file=replies)
            continue
        print(os.getpid(), file=replies)
        signal.alarm(TIMEOUT)
        job = Job(**json.loads(line))
        if job.endpoint:
            os.environ.update(AWS_ENDPOINT_URL=job.endpoint, S3_ENDPOINT_URL=job.endpoint)
        try:
            measure = getattr(actions, f"measure_{job.action}")
            replies.write(json.dumps(measure(tool, job)))
            replies.flush()
            atexit._run_exitfuncs()  # Mosaic frees its shared memory there.
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # The peers' workers then need not import anything again.
    module = importlib.import_module(f"benchmarks.tools.{sys.argv[1]}")
    if sys.argv[2:]:
        module.convert(Job(**json.loads(sys.argv[2])))
    else:
        serve(module)
