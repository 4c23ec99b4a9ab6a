"""Format exceptions from users' code for error messages."""

import traceback
from pathlib import Path

from shardmill.format.display import escape_control_characters
from shardmill.storage.urls import redact_text

_MAX_MESSAGE_LENGTH = 500


def describe_error(error: BaseException) -> str:
    """Summarize an exception in one line, without credentials.

    Args:
        error: An exception that was caught around a call of users' code.

    Returns:
        Its type, the first traceback location outside the file that caught it, and its truncated message.
    """
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    locations = (f" at {Path(path).name}:{line}" for path, line in frames if path != frames[0][0])
    message = escape_control_characters(redact_text(str(error))[:_MAX_MESSAGE_LENGTH])
    return f"{type(error).__name__}{next(locations, '')}: {message}"
