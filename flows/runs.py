"""The state that the stage tasks of one ingestion share, and the results that pass between them."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from shardmill.errors import UsageError
from shardmill.flows.credentials import SourceCredentialSettings, load_storage_options, resolve_secret_sources
from shardmill.flows.execution import create_executor
from shardmill.flows.observer import PrefectObserver, get_cli_context
from shardmill.flows.parameters import split_parameters
from shardmill.flows.reporting import record_ingestion
from shardmill.storage.store import Store
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.pipeline import Pipeline
from shardmill.tasks.report import Report, RunFailedError
from shardmill.tasks.runs import ConvertedRun, DeduplicatedRun, PlannedRun, ValidatedRun


class IngestionRun:
    """One ingestion's pipeline and executor.

    Prefect has no hook for the end of another author's flow, so by default each stage releases its workers.

    Args:
        parameters: The ingestion settings, and the names of the credential blocks.
        origin: The name of the flow or task, for error messages.
        keep_workers: Keep the workers between stages, until the caller calls `close`.

    Attributes:
        sources: The `sources` parameter, in which `secret://BLOCK` is not resolved.
        credentials_block: The name of the dataset's credential block.
        pipeline: The stages.

    Raises:
        UsageError: A parameter or a block is invalid.
    """

    def __init__(self, parameters: Mapping[str, Any], origin: str, *, keep_workers: bool = False) -> None:
        credentials, remaining_parameters = split_parameters(parameters, SourceCredentialSettings, origin)
        settings = Settings.parse(remaining_parameters, origin)
        self.sources = settings.sources
        self.credentials_block = credentials.credentials_block
        settings = settings.model_copy(update={"sources": resolve_secret_sources(settings.sources)})

        cli_context = get_cli_context()
        options = cli_context.options
        if options is None:
            options = load_storage_options(self.credentials_block, [settings.dataset])
        source_options = cli_context.source_options
        if source_options is None:
            source_options = credentials.load_source_options(settings.sources)

        self._keep_workers = keep_workers
        self._lock = threading.Lock()  # Submitted stages run on threads, and `Pipeline` is not thread-safe.
        self._observer = PrefectObserver()
        self._executor = create_executor(settings, self._observer)
        store = Store(settings.dataset, options)
        self.pipeline = Pipeline(settings, store, self._executor, self._observer, source_options)

    def run_stage[T](self, name: str, function: Callable[[], T]) -> T:
        """Run one stage in the current Prefect task.

        Args:
            name: The stage's name.
            function: Calls a method of `pipeline`.

        Returns:
            The result of `function`.

        Raises:
            RunFailedError: The data failed a check. The report is stored in Prefect first.
        """
        with self._lock:
            try:
                return self._observer.track_stage(name, function)
            except RunFailedError as error:
                record_ingestion(error.report)
                raise
            finally:
                if not self._keep_workers:
                    self.close()

    def close(self) -> None:
        """Release the workers."""
        self._executor.close()


class StageResult[T: (PlannedRun, ConvertedRun, DeduplicatedRun, ValidatedRun)]:
    """The result of a stage task, and the argument of the next one.

    This is not a dataclass or a collection, so Prefect does not traverse it. Prefect pickles the arguments of
    a user's task, to hash them or to send them to a worker. A pickled copy holds no credentials, and can be
    inspected but not passed to a stage.

    Args:
        stage: The name of the stage that returns it.
        run: The run that it belongs to.
        value: The result of the pipeline's method.

    Attributes:
        stage: The name of the stage that returned it.
        report: The run's report so far.
    """

    def __init__(self, stage: str, run: IngestionRun, value: T) -> None:
        self.stage = stage
        self.report: Report = value.report
        self._state: tuple[IngestionRun, T] | None = (run, value)

    def __repr__(self) -> str:
        return f"<result of {self.stage} for {self.report.dataset}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_state": None}

    def unwrap(self) -> tuple[IngestionRun, T]:
        """Return the run and the pipeline's value, for the next stage.

        Raises:
            UsageError: This is a pickled copy.
        """
        if self._state is None:
            raise UsageError(
                f"This result of {self.stage} is a pickled copy, from a cache or from a task in another "
                f"process. Pass the object that {self.stage} returned to the next stage."
            )
        return self._state


class ValidatedResult(StageResult[ValidatedRun]):
    """The result of `validate`: an uncommitted version, which a custom check can read.

    Args:
        run: The run that it belongs to.
        value: The result of `Pipeline.validate`.
    """

    def __init__(self, run: IngestionRun, value: ValidatedRun) -> None:
        super().__init__("validate", run, value)
        self._new_rows = value.list_new_rows()
        self._credentials_block = run.credentials_block

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of the next version."""
        return self._new_rows.columns.schema

    def read_new_rows(self, columns: Sequence[str] | None = None) -> pa.RecordBatchReader:
        """Stream the rows that `commit` will add, in dataset order, with one chunk in memory.

        Args:
            columns: The names of the columns to read. By default, all.

        Returns:
            A new reader. It is empty for a dry run, or if the run adds no rows.

        Raises:
            UsageError: `columns` names an unknown column.
        """
        if self._state is not None:
            store = self._state[1].store
        else:
            url = self.report.dataset
            store = Store(url, load_storage_options(self._credentials_block, [url]))
        return self._new_rows.read(store, columns)
