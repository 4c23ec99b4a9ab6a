"""Parse and format human-readable byte counts."""

import re
from decimal import Decimal

from shardmill.errors import UsageError

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30

_SIZE_PATTERN = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: int | float | str, name: str) -> int:
    """Parse a size.

    Args:
        size: A number of bytes, or text such as `"50GB"` (powers of 1,000) or `"50GiB"` (powers of 1,024).
        name: The parameter's name, for the error message.

    Returns:
        The number of bytes.

    Raises:
        UsageError: If `size` is negative or malformed.
    """
    text = f"{size:f}" if isinstance(size, float) else str(size).strip()
    match = _SIZE_PATTERN.fullmatch(text)
    if not match:
        raise UsageError(f'{name} is {size!r}. Expected a number of bytes, or text such as "50GB" or "2GiB".')
    number, prefix, binary_marker = match.groups()
    base = 1024 if binary_marker else 1000
    exponent = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * base**exponent)


def format_size(size: float) -> str:
    """Format a size in decimal units.

    Args:
        size: A number of bytes.

    Returns:
        Text such as "512 B" or "1.5 GB".
    """
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"
