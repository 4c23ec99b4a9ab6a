"""Parse human-readable durations."""

import re

from shardmill.errors import UsageError

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def parse_duration(text: str, name: str) -> float:
    """Parse a duration such as `"30d"`.

    Args:
        text: A number and a unit. Only `"0"` may omit the unit.
        name: The parameter's name, for the error message.

    Returns:
        The duration in seconds.

    Raises:
        UsageError: If `text` is not a duration.
    """
    if text == "0":
        return 0.0
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw])", text)
    if not match:
        raise UsageError(f'{name} is "{text}". Expected a number and a unit: 90s, 45m, 12h, 30d or 4w.')
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
