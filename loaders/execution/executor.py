"""The executor protocol, and the executor that runs on threads of the training process."""

from collections.abc import Callable, Generator, Iterator
from typing import Protocol

from shardmill.loaders.collate.builder import BuiltSteps
from shardmill.loaders.decode.tasks import DecodePool
from shardmill.loaders.execution.pass_plan import PassPlan, open_context
from shardmill.loaders.execution.pipeline import BatchPipeline, choose_concurrency
from shardmill.loaders.execution.prefetch import prefetch_results
from shardmill.loaders.sources.counters import Counters
from shardmill.loaders.sources.read_context import ReadContext


class Executor(Protocol):
    """Runs one `PassPlan`. Every executor yields the same steps."""

    def iter_steps(self) -> Generator[BuiltSteps]:
        """Yield the built steps in order. Closing the generator releases all threads and processes."""

    def cancel(self) -> None:
        """Make a blocked `iter_steps` end or raise. Another thread may call it."""


class InProcessExecutor:
    """It starts at once, and copies nothing between processes, but shares the GIL with the training loop.

    Args:
        plan: The pass to read.
        counters: Receives the statistics of the pass.
    """

    def __init__(self, plan: PassPlan, counters: Counters) -> None:
        self._plan, self._counters = plan, counters
        self._context: ReadContext | None = None

    def iter_steps(self) -> Generator[BuiltSteps]:
        """Yield the built steps in order. Closing the generator stops the threads."""
        plan = self._plan
        with open_context(plan.epoch.scans, plan.core_count, self._counters) as context:
            self._context = context
            decode_pool = DecodePool(plan.core_count, context.decode_pool.map)
            pipeline = BatchPipeline(plan, context, decode_pool, allow_views=True)
            yield from run_jobs(pipeline.iter_build_jobs(), plan, context)

    def cancel(self) -> None:
        """Cancel the pending reads, so that a blocked `iter_steps` ends. Another thread may call it."""
        if self._context:
            self._context.cancel()


def run_jobs[T](
    jobs: Iterator[Callable[[], T]], plan: PassPlan, context: ReadContext, shares_gil: bool = True
) -> Generator[T]:
    """Run a pipeline's jobs ahead of their consumer. `context` is cancelled once the consumer stops.

    Args:
        jobs: Functions that may run concurrently.
        plan: The pass to read.
        context: The one that the jobs read through.
        shares_gil: Whether the jobs run in the training process, which limits the thread count.

    Returns:
        The jobs' results, in order.
    """
    return prefetch_results(jobs, *choose_concurrency(plan, shares_gil), context.cancelled, context.cancel)
