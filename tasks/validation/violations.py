"""Which rows of a batch are invalid, and why. Checks are vectorised: only invalid rows cost Python code."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.format.display import format_cell
from shardmill.tasks.validation.masks import Mask


class Violation(NamedTuple):
    """Why one row is rejected.

    Attributes:
        reason: A short text that many rows share. Datasets store it, and reports group the rejects of all
            runs by it, so rewording one splits its group.
        detail: A sentence with this row's value and the fix.
    """

    reason: str
    detail: str


class RejectedRowError(Exception):
    """At least one of the rows that were just processed must be rejected.

    Args:
        reason: See `Violation`.
        detail: See `Violation`.
    """

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.violation = Violation(reason, detail)


class Violations:
    """Collects the first violation of each row of a batch.

    Attributes:
        by_row: The violations, by row index.
    """

    def __init__(self) -> None:
        self.by_row: dict[int, Violation] = {}

    def add_rows(self, mask: Mask, reason: str, format_detail: Callable[[int], str]) -> None:
        """Record a violation for each masked row that has none yet.

        Args:
            mask: The invalid rows.
            reason: Their common reason.
            format_detail: Returns the detail for a row index.
        """
        for row_index in np.flatnonzero(mask).tolist():
            if row_index not in self.by_row:
                self.by_row[row_index] = Violation(reason, format_detail(row_index))

    def add_values(self, mask: Mask, column: str, array: pa.Array, reason: str, expectation: str) -> None:
        """Record violations of one column, with details that quote the values.

        Args:
            mask: The invalid rows.
            column: The column's name.
            array: Its values.
            reason: The text that follows the name in the reason, such as "is out of range".
            expectation: The text that follows the value in the detail, such as "but it must be at most 9."
        """

        def format_detail(row_index: int) -> str:
            return f'"{column}" is {format_cell(array, row_index)}, {expectation}'

        self.add_rows(mask, f'"{column}" {reason}', format_detail)
