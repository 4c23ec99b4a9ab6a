"""Exclude the blocks whose statistics show that no row matches a filter.

Each term of the filter is evaluated for many blocks at once, to whether it may be true for a row of the
block, and whether it may be false. A term that has no rule here may be either.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.format.types import FieldPath
from shardmill.loaders.plan.arrays import Counts, Indices
from shardmill.loaders.plan.expression_terms import Call, FieldReference, Term, list_terms
from shardmill.loaders.plan.filters import evaluate_filter

type _Mask = NDArray[np.bool_]

_ORDER_COMPARISONS = {"less", "less_equal", "greater", "greater_equal"}
_BOUND_COLUMN = "bound"


class ColumnBounds(NamedTuple):
    """A guarantee that a field has no null or NaN in some blocks, and lies in an inclusive range in each."""

    path: FieldPath
    block_indices: Indices
    min_values: pa.Array
    max_values: pa.Array


class _Outcomes(NamedTuple):
    """The possible results of a condition, by block. A null result is neither."""

    may_be_true: _Mask
    may_be_false: _Mask

    def invert(self) -> _Outcomes:
        return _Outcomes(self.may_be_false, self.may_be_true)


type _Operand = _Outcomes | ColumnBounds | pa.Scalar | None
"""None is a value of which nothing is known."""


def find_candidate_blocks(
    expression: pc.Expression, row_counts: Counts, bound_groups: Iterable[Sequence[ColumnBounds]]
) -> NDArray[np.bool_]:
    """Return the mask of blocks that may contain a matching row, according to `bound_groups`.

    Args:
        expression: The `filter` option.
        row_counts: By block. An empty block never matches.
        bound_groups: Each holds the bounds of a range of blocks, with one non-empty item for each field. A
            non-empty block without bounds may always match.
    """
    may_match = np.asarray(row_counts > 0)
    terms = list_terms(expression)
    if terms is None:
        return may_match
    for group in filter(None, bound_groups):
        start = min(int(bounds.block_indices.min()) for bounds in group)
        stop = max(int(bounds.block_indices.max()) for bounds in group) + 1
        bounds_by_path = {
            bounds.path: bounds._replace(block_indices=bounds.block_indices - start) for bounds in group
        }
        may_match[start:stop] &= _evaluate_terms(terms, bounds_by_path, stop - start).may_be_true
    return may_match


def _evaluate_terms(
    terms: Sequence[Term], bounds_by_path: dict[FieldPath, ColumnBounds], block_count: int
) -> _Outcomes:
    stack: list[_Operand] = []
    for term in terms:
        if isinstance(term, FieldReference):
            stack.append(bounds_by_path.get(term.path))
        elif isinstance(term, Call):
            first_argument = len(stack) - term.argument_count
            stack[first_argument:] = [_evaluate_call(term, stack[first_argument:], block_count)]
        else:
            stack.append(term)
    return _get_outcomes(stack.pop(), block_count)


def _get_outcomes(operand: _Operand, block_count: int) -> _Outcomes:
    if isinstance(operand, _Outcomes):
        return operand
    value = operand.as_py() if isinstance(operand, pa.BooleanScalar) else None
    return _Outcomes(np.full(block_count, value is not False), np.full(block_count, value is not True))


def _evaluate_call(call: Call, arguments: list[_Operand], block_count: int) -> _Outcomes | None:
    match call.function_name:
        case "invert":
            return _get_outcomes(arguments[0], block_count).invert()
        case "and" | "and_kleene":
            left, right = (_get_outcomes(argument, block_count) for argument in arguments)
            return _Outcomes(left.may_be_true & right.may_be_true, left.may_be_false | right.may_be_false)
        case "or" | "or_kleene":
            left, right = (_get_outcomes(argument, block_count) for argument in arguments)
            return _Outcomes(left.may_be_true | right.may_be_true, left.may_be_false & right.may_be_false)
    variables = [argument for argument in arguments if not isinstance(argument, pa.Scalar)]
    if len(variables) != 1 or not isinstance(variables[0], ColumnBounds):
        return None
    bounds = variables[0]
    try:
        bounded_outcomes = _evaluate_predicate(call, arguments, bounds)
    except pa.ArrowException:
        return None  # Such as a bound that an implicit cast cannot represent. The scan decides.
    if bounded_outcomes is None:
        return None
    outcomes = _get_outcomes(None, block_count)
    outcomes.may_be_true[bounds.block_indices] = bounded_outcomes.may_be_true
    outcomes.may_be_false[bounds.block_indices] = bounded_outcomes.may_be_false
    return outcomes


def _evaluate_predicate(call: Call, arguments: list[_Operand], bounds: ColumnBounds) -> _Outcomes | None:
    """Evaluate a function of one field and literals, for the blocks of `bounds`."""
    name = call.function_name
    if name in _ORDER_COMPARISONS:
        results = _compare_bounds(name, arguments, bounds)
        return _Outcomes(results[0] | results[1], ~(results[0] & results[1]))
    if name in ("equal", "not_equal"):
        is_at_most = _compare_bounds("less_equal", arguments, bounds)
        is_at_least = _compare_bounds("greater_equal", arguments, bounds)
        is_in_range = (is_at_most[0] | is_at_most[1]) & (is_at_least[0] | is_at_least[1])
        is_equal = is_at_most & is_at_least
        outcomes = _Outcomes(is_in_range, ~(is_equal[0] & is_equal[1]))
        return outcomes if name == "equal" else outcomes.invert()
    if name in ("is_valid", "is_null", "is_nan"):
        return _get_outcomes(pa.scalar(name == "is_valid"), len(bounds.block_indices))
    if name == "is_in" and call.options is not None:
        return _evaluate_membership(call.options["value_set"].values, bounds)
    return None


def _compare_bounds(function_name: str, arguments: list[_Operand], bounds: ColumnBounds) -> _Mask:
    """Return a row of results for the minimums and one for the maximums, under the same casts as the rows."""
    operands = [
        pc.field(_BOUND_COLUMN) if argument is bounds else pc.scalar(argument) for argument in arguments
    ]
    table = pa.table({_BOUND_COLUMN: pa.chunked_array([bounds.min_values, bounds.max_values])})
    return evaluate_filter(getattr(pc, function_name)(*operands), table).reshape(2, -1)


def _evaluate_membership(members: pa.Array, bounds: ColumnBounds) -> _Outcomes | None:
    data_type = bounds.min_values.type
    type_tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_timestamp, pa.types.is_decimal)
    if members.type != data_type and not any(test(members.type) and test(data_type) for test in type_tests):
        return None  # Arrow may cast the field to the members' type, which need not preserve its order.
    values = pa.concat_arrays([bounds.min_values, bounds.max_values, members.drop_null().cast(data_type)])
    block_count = len(bounds.block_indices)
    ranks = pc.rank(values, tiebreaker="dense").to_numpy()
    min_ranks, max_ranks, member_ranks = np.split(ranks, [block_count, 2 * block_count])
    member_ranks = np.sort(member_ranks)
    has_member = member_ranks.searchsorted(min_ranks) < member_ranks.searchsorted(max_ranks, side="right")
    # 0.0 and -0.0 have one rank, but are different members.
    is_constant = (min_ranks == max_ranks) & (not pa.types.is_floating(data_type))
    return _Outcomes(has_member, ~(has_member & is_constant))
