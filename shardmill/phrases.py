"""Format counts and lists for messages."""

from collections.abc import Iterable

_MAX_LISTED_NAMES = 5


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun.

    Args:
        count: The number of items.
        noun: The singular of a noun whose plural ends in "s".

    Returns:
        Text such as "1 row" or "1,200 rows".
    """
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_list(names: Iterable[str]) -> str:
    """Format a list of any length.

    Args:
        names: The items.

    Returns:
        The first five items, and the number of those that are omitted.
    """
    names = list(names)
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
