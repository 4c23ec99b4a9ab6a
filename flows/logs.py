"""Filter a run's Prefect logs: log each error once, redact URLs, and escape markup in users' text."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from prefect import get_run_logger
from prefect.context import FlowRunContext
from prefect.logging.handlers import PrefectConsoleHandler
from prefect.runtime import flow_run, task_run
from prefect.settings import get_current_settings
from rich.markup import escape

from shardmill.errors import ShardmillError
from shardmill.flows.api import get_api_url
from shardmill.format.display import escape_control_characters
from shardmill.storage.urls import redact_text

MAX_LINES = 100

_RUN_LOGGERS = ("prefect.flow_runs", "prefect.task_runs")

_filtered_run_ids: set[str] = set()
"""Never cleared, since Prefect logs a run's final state after its function has returned."""


def install_log_filters(run_id: str) -> None:
    """Filter the logs of one run from now on.

    Args:
        run_id: The ID of a task run, or of a flow run, which includes its tasks.
    """
    _filtered_run_ids.add(str(run_id))
    for name in _RUN_LOGGERS:
        logging.getLogger(name).addFilter(_sanitize_record)
    logging.getLogger("shardmill").addFilter(_redirect_to_run)


def log_lines(lines: list[str]) -> None:
    """Log one record to the current run.

    Args:
        lines: The record's lines. Those after `MAX_LINES` are omitted, since Prefect drops a large record.
    """
    if len(lines) > MAX_LINES:
        lines = [*lines[:MAX_LINES], f"  and {len(lines) - MAX_LINES:,} more lines"]
    get_run_logger().info("%s", "\n".join(lines))


@contextmanager
def warn_on_error(action: str) -> Iterator[None]:
    """Log an exception as a warning, so that a Prefect server's error does not fail the work it describes.

    Args:
        action: What the context does, such as "store the report".
    """
    try:
        yield
    except Exception as error:
        get_run_logger().warning("Could not %s in Prefect: %s", action, error)


@contextmanager
def silence_console() -> Iterator[None]:
    """Hide Prefect's informational logs from the terminal of a direct call. The server still receives them.

    This has no effect inside another flow, or if the user has set PREFECT_LOGGING_LEVEL.
    """
    if FlowRunContext.get() or "level" in get_current_settings().logging.model_fields_set:
        yield
        return
    # This filter stays installed, since Prefect also logs at exit.
    logging.getLogger("prefect").addFilter(_drop_ephemeral_server_record)
    handlers = [
        handler for handler in logging.getLogger().handlers if isinstance(handler, PrefectConsoleHandler)
    ]
    for handler in handlers:
        handler.addFilter(_should_print)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(_should_print)


def _sanitize_record(record: logging.LogRecord) -> bool:
    run_ids = (getattr(record, "flow_run_id", None), getattr(record, "task_run_id", None))
    if _filtered_run_ids.isdisjoint(run_ids):
        return True
    message = record.getMessage()
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, ShardmillError):
        if getattr(error, "is_logged", False):  # The task, the flow and the engine each log it.
            return False
        error.is_logged = True  # type: ignore[attr-defined]
        message = str(error)
    elif error is not None:
        message += "\n" + "".join(traceback.format_exception(error))
    elif message.startswith("Finished in state Failed("):
        message = "Finished in state Failed()"
    # `prefect deployment run --watch` parses log lines as Rich markup, and crashes on an unmatched "[/x]".
    lines = redact_text(message).split("\n")
    record.msg = "\n".join(escape(escape_control_characters(line)) for line in lines)
    record.args = record.exc_info = record.exc_text = None
    return True


def _redirect_to_run(record: logging.LogRecord) -> bool:
    """Send shardmill's own records to the run's log, since a scheduled run has no terminal."""
    if _filtered_run_ids.isdisjoint((flow_run.id, task_run.id)):
        return True
    get_run_logger().log(record.levelno, "%s", record.getMessage())
    return False


def _should_print(record: logging.LogRecord) -> bool:
    """Print only a run's warnings and its URL. The caller receives an error as an exception."""
    if record.name not in _RUN_LOGGERS or record.levelno == logging.WARNING:
        return True
    return record.getMessage().startswith("View at") and get_api_url() is not None


def _drop_ephemeral_server_record(record: logging.LogRecord) -> bool:
    return " temporary server on " not in record.getMessage()
