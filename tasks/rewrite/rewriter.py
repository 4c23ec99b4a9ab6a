"""The only way in which stored rows change: workers write their chunks again, under new ids.

An operation that loses a commit race is repeated on the winner's version. The output of each job is cached,
so only the winner's chunks need work, and frequent appends cannot starve a long rewrite.
"""

from collections.abc import Hashable, Iterable, Sequence

from shardmill.format.root import Root
from shardmill.storage.store import Store
from shardmill.table.chunk_entries import ChunkEntry, sum_chunk_nbytes
from shardmill.table.chunk_spool import ChunkSpool
from shardmill.table.commit import CLOCK_FILE, read_store_time
from shardmill.table.segments import StoredShard
from shardmill.tasks.executors.executor import Executor
from shardmill.tasks.rewrite.chunks import RewriteJob, rewrite_chunks
from shardmill.tasks.rewrite.shard_groups import GroupRewrite


class ChunkRewriter:
    """Runs rewrite jobs, and caches their output.

    Args:
        store: The dataset's store.
        executor: Runs the jobs.
    """

    def __init__(self, store: Store, executor: Executor) -> None:
        self._store = store
        self._executor = executor
        self._start_time: float | None = None
        self._spool = ChunkSpool()
        self._outputs: dict[Hashable, list[ChunkEntry]] = {}

    def discard_expired(self, root: Root | None) -> None:
        """Clear the cache if garbage collection may have deleted its chunks.

        Args:
            root: The version that the next rewrites will be committed on.
        """
        if root and self._start_time is not None and self._start_time < root.cutoff:
            self._start_time = None
            self._outputs.clear()

    def write_groups(self, rewrites: Iterable[GroupRewrite]) -> dict[str, StoredShard]:
        """Write the new chunks of some shard groups.

        Args:
            rewrites: The planned groups.

        Returns:
            Their shards, by shard key. The first shard with rows holds all chunks of its group.
        """
        rewrites = list(rewrites)
        self._run_jobs(
            [part for rewrite in rewrites for part in rewrite.parts if isinstance(part, RewriteJob)]
        )
        shards: dict[str, StoredShard] = {}
        for rewrite in rewrites:
            shards |= {key: StoredShard(record) for key, record in rewrite.records.items()}
            first_key = next((key for key, record in rewrite.records.items() if record.row_count), None)
            if first_key is None:
                continue
            chunks: list[ChunkEntry] = []
            for part in rewrite.parts:
                chunks += self._outputs[part.cache_key] if isinstance(part, RewriteJob) else [part]
            shards[first_key] = StoredShard(rewrite.records[first_key], tuple(chunks))
        return shards

    def _run_jobs(self, jobs: Sequence[RewriteJob]) -> None:
        jobs = [job for job in jobs if job.cache_key not in self._outputs]
        if not jobs:
            return
        self._start_time = self._start_time or read_store_time(self._store)
        self._executor.validate_paths_visible([self._store.get_url(CLOCK_FILE)])
        nbytes = sum_chunk_nbytes(selection.chunk for job in jobs for selection in job.inputs)
        for job, chunks in self._executor.map_unordered(
            rewrite_chunks, jobs, self._store, work_nbytes=nbytes
        ):
            self._outputs[job.cache_key] = self._spool.add_chunks(chunks)
