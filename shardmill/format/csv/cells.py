"""Infer a CSV column's type from all of its cells, and convert cells to a type without losing digits.

A column's `CellClass` is the bitwise OR of its cells' classes, so it does not depend on their order.
"""

from decimal import Decimal
from enum import IntFlag, auto
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.format.json_text import InvalidJsonError, parse_json
from shardmill.format.types import JSON, MAX_EXACT_INTEGER
from shardmill.format.values import build_json_array


class CellClass(IntFlag):
    """The lexical class of a cell, or a union of classes."""

    EMPTY = 0
    INTEGER = auto()
    LARGE_INTEGER = auto()
    """In the range of int64, but not exact in float64."""
    FLOAT = auto()
    AMBIGUOUS_FLOAT = auto()
    """Such as 1.234, where the dot may be a thousands separator."""
    COMMA_NUMBER = auto()
    """Such as 1,5 or 1,234, while the decimal separator is "."."""
    FORMATTED_NUMBER = auto()
    """As a spreadsheet displays one, such as 1,234.5, $3, (3), 5% or #DIV/0!."""
    NON_FINITE = auto()
    BOOLEAN = auto()
    NULL_MARKER = auto()
    """Such as NA: null among numbers or booleans, and text otherwise."""
    TEXT = auto()


_INTEGERS = CellClass.INTEGER | CellClass.LARGE_INTEGER
_FINITE_FLOATS = CellClass.INTEGER | CellClass.FLOAT | CellClass.AMBIGUOUS_FLOAT
NUMBER_CLASSES = _INTEGERS | _FINITE_FLOATS
_ACCEPTED_CLASSES = {
    pa.int64(): _INTEGERS,
    pa.float64(): _FINITE_FLOATS | CellClass.NON_FINITE,
    pa.bool_(): CellClass.BOOLEAN,
}
_NULL_MARKER = r"NA|N/A|n/a|#N/A|NULL|null|\\N"
_GROUPED_DIGITS = r"[1-9]\d{0,2}([,_' \x{a0}\x{202f}]\d{3})+([.,]\d+)?"
_DIGITS = rf"({_GROUPED_DIGITS}|\d+([.,]\d+)?)"
_FORMATTED_NUMBER = (
    rf"-?{_GROUPED_DIGITS}|(\x{{2212}}|-?\p{{Sc}} ?-?){_DIGITS}|-?{_DIGITS}(-|[ \x{{a0}}]?[%\p{{Sc}}])"
    rf"|\({_DIGITS}\)|#(DIV/0!|VALUE!|REF!|NUM!|NAME\?)"
)
_PATTERNS = {
    CellClass.INTEGER: r"-?(0|[1-9]\d{0,14})",
    CellClass.LARGE_INTEGER: r"-?[1-9]\d{15,}",
    CellClass.AMBIGUOUS_FLOAT: r"-?[1-9]\d{0,2}\.\d{3}",
    CellClass.FLOAT: r"-?((0|[1-9]\d{0,15})(\.\d*)?|\.\d+)([eE][-+]?0*\d{1,3})?",
    CellClass.NON_FINITE: r"(?i:[-+]?(nan|inf|infinity))",
    CellClass.BOOLEAN: r"true|false|True|False|TRUE|FALSE",
    CellClass.NULL_MARKER: _NULL_MARKER,
    CellClass.COMMA_NUMBER: r"-?\d+,\d+|-?[1-9]\d{0,2}(\.\d{3})+,\d+",
    CellClass.FORMATTED_NUMBER: _FORMATTED_NUMBER,
    CellClass.EMPTY: "",
}
"""The first match decides. Leading zeros and a plus sign match nothing: they mark identifiers."""
_COMMON_PATTERNS = {
    CellClass.INTEGER: _PATTERNS[CellClass.INTEGER],
    CellClass.FLOAT: r"-?(0|[1-9]\d{0,14})(\.\d*)?([eE][-+]?\d{1,2})?",
    CellClass.BOOLEAN: _PATTERNS[CellClass.BOOLEAN],
}
"""For each class, literals that need no range check, and cannot change the type of a column with it."""


def has_only_common_literals(cells: pa.Array, cell_classes: CellClass, decimal: str | None) -> bool:
    """Test a block of cells with one match on their concatenation, several times as fast as `classify_cells`.

    Args:
        cells: Strings or nulls.
        cell_classes: The classes to try.
        decimal: The `decimal` option.

    Returns:
        Whether every cell is null, or a common literal of one and the same of `cell_classes`.
    """
    patterns = [pattern for cell_class, pattern in _COMMON_PATTERNS.items() if cell_class in cell_classes]
    if not patterns:
        return False
    literals = _normalize_literals(cells, decimal).drop_null()
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(literals)], literals), "\n")
    if np.count_nonzero(np.frombuffer(text[0].as_buffer(), np.uint8) == ord("\n")) != len(literals) - 1:
        return False
    return any(
        pc.match_substring_regex(text, rf"^({pattern})(\n({pattern}))*$")[0].as_py() for pattern in patterns
    )


def classify_cells(cells: pa.Array, decimal: str | None) -> NDArray[np.uint16]:
    """Classify each cell.

    Args:
        cells: Strings or nulls.
        decimal: The `decimal` option.

    Returns:
        The `CellClass` of each.
    """
    return _classify_literals(_normalize_literals(cells, decimal))


def infer_type(cell_classes: CellClass) -> pa.DataType:
    """Infer a column's type.

    Args:
        cell_classes: The union of its cells' classes.

    Returns:
        The first of null, int64, float64, bool and string that represents all its cells.
    """
    if not cell_classes:
        return pa.null()
    for data_type, accepted_classes in _ACCEPTED_CLASSES.items():
        has_values = cell_classes & accepted_classes & ~CellClass.NON_FINITE
        if has_values and not cell_classes & ~(accepted_classes | CellClass.NULL_MARKER):
            return data_type
    return pa.string()


def convert_cells(
    cells: pa.Array, data_type: pa.DataType, decimal: str | None
) -> tuple[pa.Array, NDArray[np.bool_]]:
    """Parse cells as a type.

    Args:
        cells: Strings or nulls.
        data_type: The inferred type, or a result of `get_parse_type`.
        decimal: The `decimal` option.

    Returns:
        The values, and a mask of the cells that are invalid for `data_type`, whose values are null.
    """
    if data_type == pa.string():
        return cells, np.zeros(len(cells), np.bool_)
    if data_type not in _ACCEPTED_CLASSES:
        # Commas and dots in JSON text and in times are not decimal separators.
        literals = _normalize_literals(cells, decimal if pa.types.is_decimal(data_type) else None)
        return _convert_declared(literals, data_type)
    literals = _normalize_literals(cells, decimal)
    if has_only_common_literals(cells, _ACCEPTED_CLASSES[data_type], decimal):
        return literals.cast(data_type), np.zeros(len(cells), np.bool_)
    cell_classes = _classify_literals(literals)
    is_accepted = (cell_classes & int(_ACCEPTED_CLASSES[data_type])) != 0
    is_null = (cell_classes & int(~CellClass.NULL_MARKER)) == 0
    return pc.if_else(is_accepted, literals, None).cast(data_type), ~(is_accepted | is_null)


def _normalize_literals(cells: pa.Array, decimal: str | None) -> pa.Array:
    literals = pc.ascii_trim(cells, " ")
    if decimal == ",":  # A dot is then no decimal separator, so no pattern may match it.
        return pc.replace_substring(pc.replace_substring(literals, ".", "_"), ",", ".")
    return literals


def _classify_literals(literals: pa.Array) -> NDArray[np.uint16]:
    cell_classes = np.zeros(len(literals), np.uint16)
    indices = np.flatnonzero(literals.is_valid())
    literals = literals.drop_null()
    for cell_class, pattern in _PATTERNS.items():
        is_match = pc.match_substring_regex(literals, f"^({pattern})$").to_numpy(zero_copy_only=False)
        if is_match.any():
            cell_classes[indices[is_match]] = _apply_range(cell_class, literals.filter(is_match))
            indices, literals = indices[~is_match], literals.filter(~is_match)
        if not len(indices):
            break
    cell_classes[indices] = CellClass.TEXT
    return cell_classes


def _apply_range(cell_class: CellClass, literals: pa.Array) -> Any:
    """Return the classes of `literals` that match the pattern of `cell_class`. Out of range is text."""
    if cell_class is CellClass.FLOAT:
        return np.where(pc.is_finite(literals.cast(pa.float64())), cell_class, CellClass.TEXT)
    if cell_class is not CellClass.LARGE_INTEGER:
        return cell_class
    # The first 21 characters of a longer integer are out of range too.
    magnitudes = pc.abs(pc.utf8_slice_codeunits(literals, 0, 21).cast(pa.decimal128(21)))
    conditions = [
        np.asarray(pc.less_equal(magnitudes, Decimal(limit))) for limit in (MAX_EXACT_INTEGER, 2**63 - 1)
    ]
    conditions[1] |= np.asarray(pc.equal(literals, str(-(2**63))))
    return np.select(conditions, [CellClass.INTEGER, cell_class], CellClass.TEXT)


def _convert_declared(literals: pa.Array, data_type: pa.DataType) -> tuple[pa.Array, NDArray[np.bool_]]:
    """Parse JSON text, ISO 8601 times, decimals and other types that are never inferred."""
    is_invalid = np.zeros(len(literals), np.bool_)
    literals = pc.if_else(pc.match_substring_regex(literals, f"^({_NULL_MARKER}|)$"), None, literals)
    if data_type == JSON:
        values = literals.to_pylist()
        for index, literal in enumerate(values):
            try:
                values[index] = parse_json(literal or "null")
            except InvalidJsonError:
                values[index] = None
                is_invalid[index] = True
        return build_json_array(values), is_invalid
    if data_type == pa.uint64():  # Arrow's cast also accepts hexadecimal digits and leading zeros.
        is_integer = pc.match_substring_regex(literals, r"^(0|[1-9]\d*)$")
        integers, is_out_of_range = _cast_bisecting(pc.if_else(is_integer, literals, None), data_type)
        return integers, is_out_of_range | ~np.asarray(is_integer.fill_null(True))
    return _cast_bisecting(literals, data_type)


def _cast_bisecting(literals: pa.Array, data_type: pa.DataType) -> tuple[pa.Array, NDArray[np.bool_]]:
    """Arrow's cast fails for a whole array, so invalid values are isolated by bisection."""
    try:
        return literals.cast(data_type), np.zeros(len(literals), np.bool_)
    except pa.ArrowNotImplementedError:
        return pa.nulls(len(literals), data_type), np.asarray(literals.is_valid())
    except pa.ArrowInvalid:
        if len(literals) == 1:
            return pa.nulls(1, data_type), np.ones(1, np.bool_)
    middle = len(literals) // 2
    halves = [_cast_bisecting(half, data_type) for half in (literals[:middle], literals[middle:])]
    return pa.concat_arrays([array for array, _ in halves]), np.concatenate([mask for _, mask in halves])
