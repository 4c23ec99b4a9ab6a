"""Run a cell's entrants. Raw shards, converted copies and servers are prepared outside the timed part."""

import compileall
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from urllib.parse import urlsplit

import s3fs
from huggingface_hub import snapshot_download

from benchmarks import corpus
from benchmarks.actions import Metrics
from benchmarks.cells import Cell, Entrant
from benchmarks.generate import generate_shards
from benchmarks.job import Job
from benchmarks.memory import monitor_memory
from benchmarks.peers import ROOT, get_interpreter
from benchmarks.proxy import run_delay_proxy
from tests.support.servers import S3_KEYS, run_s3_server

HOME = Path(os.environ.get("BENCH_HOME", ROOT / ".bench"))
SCRATCH = HOME / "tmp"
TMPFS = Path("/dev/shm")
DELAY, BYTES_PER_SECOND = 0.05, 100e6
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "PREFECT_"))},
    **S3_KEYS,
    **dict.fromkeys(
        ["DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE", "LITDATA_DISABLE_VERSION_CHECK"], "1"
    ),
    **dict.fromkeys(
        ["HF_HOME", "LITDATA_CACHE_DIR", "PREFECT_HOME", "TMPDIR", "XDG_CACHE_HOME"], str(SCRATCH)
    ),
    "AWS_EC2_METADATA_DISABLED": "true",
    "no_proxy": "127.0.0.1",
}


class Runner(ExitStack):
    """Owns the tools' processes and the servers, which stop when its context exits."""

    def __init__(self) -> None:
        super().__init__()
        SCRATCH.mkdir(parents=True, exist_ok=True)
        for directory in (ROOT / "shardmill").iterdir():  # As the installer has done for the peers.
            compileall.compile_dir(directory, quiet=2)
        self._log = self.enter_context((HOME / "log.txt").open("w"))
        self._popen = partial(subprocess.Popen, cwd=ROOT, stderr=self._log, text=True)
        self._workers: dict[str, subprocess.Popen[str]] = {}

    def prepare(self, cell: Cell, entrant: Entrant, scale: float) -> Callable[[], Metrics]:
        """Create the entrant's data, and return a function that runs it once."""
        raw = HOME / "data" / f"{cell.workload}-{scale:g}" / "raw"
        _create_once(
            raw,
            corpus.write_corpus
            if cell.workload == "corpus"
            else partial(generate_shards, cell.workload, scale),
        )
        shards = sorted(map(str, raw.iterdir()))
        job = Job(
            cell.action,
            cell.workload,
            scale,
            "",
            shards,
            cell.feature,
            entrant.options,
            str(SCRATCH / "tool"),
        )
        if cell.feature == "tokenise":
            directory = snapshot_download("openai-community/gpt2", allow_patterns="tokenizer*")
            job = replace(job, options={"tokenizer": directory})
        if cell.action == "ingest":
            parent = TMPFS if cell.store == "tmpfs" else SCRATCH
            return lambda: _run_isolated(raw, lambda: self._convert_and_discard(entrant, job, parent))
        name = entrant.name if entrant.tool == "shardmill" else entrant.tool
        copy = raw.with_name(name)
        if cell.store == "disk":
            _create_once(copy, partial(self._convert, entrant, job))
            return lambda: _run_isolated(copy, lambda: self._run(entrant.tool, replace(job, path=str(copy))))
        key = f"bench/{raw.parent.name}/{name}"
        if not self._s3.exists(key) and entrant.tool == "shardmill":  # It compresses more for a bucket.
            self._convert(entrant, job, f"s3://{key}", AWS_ENDPOINT_URL=self._endpoint)
        elif not self._s3.exists(key):
            _create_once(copy, partial(self._convert, entrant, job))
            self._s3.put(f"{copy}/", f"{key}/", recursive=True, batch_size=4)
        job = replace(job, path=f"s3://{key}", endpoint=self._delayed_endpoint)
        return lambda: _run_isolated(HOME / "s3" / key, lambda: self._run(entrant.tool, job))

    def _convert_and_discard(self, entrant: Entrant, job: Job, parent: Path) -> Metrics:
        with TemporaryDirectory(prefix="shardmill-bench-", dir=parent) as directory:
            return self._convert(entrant, replace(job, scratch=f"{directory}/tool"), f"{directory}/copy")

    def _convert(self, entrant: Entrant, job: Job, target: Path | str, **variables: str) -> Metrics:
        """Time a conversion process, from its start until its output is durable."""
        job = replace(job, action="convert", path=str(target))
        command = [
            get_interpreter(entrant.tool),
            "-m",
            "benchmarks.worker",
            entrant.tool,
            json.dumps(asdict(job)),
        ]
        if entrant.tool == "shardmill":
            config = job.workload.config | entrant.config
            if "tokenize" in config:
                config["tokenize"] = config["tokenize"] | job.options
            config_path = SCRATCH / "config.yaml"
            config_path.write_text(json.dumps(config))
            raw, program = Path(job.shards[0]).parent, Path(sys.executable).with_name("shardmill")
            command = [program, "ingest", raw, "--to", target, "--config", config_path]
        start = perf_counter()
        with (
            self._popen(command, env=ENVIRONMENT | variables, stdout=self._log) as process,
            monitor_memory(process.pid) as peaks,
        ):
            if process.wait():
                raise RuntimeError(f"{entrant.name} failed to convert. See {self._log.name}.")
            os.sync()
            seconds = perf_counter() - start
        return {"seconds": seconds, **peaks}

    def _run(self, tool: str, job: Job) -> Metrics:
        if tool not in self._workers:
            command, pipe = [get_interpreter(tool), "-m", "benchmarks.worker", tool], subprocess.PIPE
            self._workers[tool] = self.enter_context(
                self._popen(command, env=ENVIRONMENT, stdin=pipe, stdout=pipe)
            )
        worker = self._workers[tool]
        print(json.dumps(asdict(job)), file=worker.stdin, flush=True)
        with monitor_memory(int(worker.stdout.readline())) as peaks:
            metrics = json.loads(worker.stdout.readline())
            if not metrics:
                raise RuntimeError(f"{tool} failed. See {self._log.name}.")
        return metrics | peaks

    @cached_property
    def _endpoint(self) -> str:
        if not shutil.which("minio"):
            raise SystemExit("The S3 cells need `minio` on the PATH.")
        return self.enter_context(run_s3_server(HOME / "s3"))

    @cached_property
    def _delayed_endpoint(self) -> str:
        return self.enter_context(run_delay_proxy(urlsplit(self._endpoint).port, DELAY, BYTES_PER_SECOND))

    @cached_property
    def _s3(self) -> s3fs.S3FileSystem:
        keys = {"key": S3_KEYS["AWS_ACCESS_KEY_ID"], "secret": S3_KEYS["AWS_SECRET_ACCESS_KEY"]}
        s3 = s3fs.S3FileSystem(endpoint_url=self._endpoint, use_listings_cache=False, **keys)
        s3.makedirs("bench", exist_ok=True)
        return s3


def _create_once(directory: Path, create: Callable[[Path], object]) -> None:
    marker = directory.with_suffix(".made")
    if not marker.exists():
        shutil.rmtree(directory, ignore_errors=True)
        create(directory)
        marker.touch()


def _run_isolated(data: Path, run: Callable[[], Metrics]) -> Metrics:
    """Call `run` with empty tool caches, no dirty pages, and `data` in the page cache."""
    shutil.rmtree(SCRATCH)
    (SCRATCH / "tool").mkdir(parents=True)
    os.sync()
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, data.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return run()
