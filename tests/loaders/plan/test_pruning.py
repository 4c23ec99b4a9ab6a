"""Pruning never excludes a matching block, and excludes what pyarrow's own simplifier does."""

import operator
import random
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.fs
import pytest

from shardmill.format.version import Version
from shardmill.loaders.plan.expression_terms import Call, FieldReference, list_terms
from shardmill.loaders.plan.filters import evaluate_filter
from shardmill.loaders.plan.pruning import ColumnBounds, find_candidate_blocks
from shardmill.loaders.sources.chunks import ChunkSource
from tests.support.datasets import publish_tables
from tests.support.effort import get_repeat_count

DOMAINS = {
    ("small",): pa.array([-128, -1, 0, 1, 2, 127], pa.int8()),
    ("large",): pa.array([0, 1, 2**53, 2**53 + 1, 2**63 - 1], pa.uint64()),
    ("single",): pa.array([-np.inf, -0.0, 0.0, 0.1, 0.3, 1, np.inf, np.nan], pa.float32()),
    ("double",): pa.array([-1e300, -0.0, 0.0, 5e-324, 0.1, 0.3, 1, np.nan]),
    ("text",): pa.array(["", "01", "1", "a", "b\n'", "é", "\U0001f600", "\uffff" * 30]),
    ("day",): pa.array([date(1900, 1, 1), date(2020, 1, 1), date(2020, 1, 2)]),
    ("time",): pa.array(
        [datetime(2020, 1, 1, hour, tzinfo=UTC) for hour in range(4)], pa.timestamp("ms", "UTC")
    ),
    ("price",): pa.array(map(Decimal, ["-1.50", "0.10", "0.30", "1.00"]), pa.decimal128(6, 2)),
    ("meta", "rank"): pa.array(range(5)),
}
"""The values of each field, in ascending order."""
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
FOREIGN_LITERALS = [1, 300, 0.1, 0.3, 1.0, float("nan"), "1", None]


def generate_block(rng):
    columns = {}
    for path, domain in DOMAINS.items():
        start = rng.randrange(len(domain))
        indices = [min(start + rng.choice([0, 0, 0, 1, 2]), len(domain) - 1) for _ in range(3)]
        if rng.random() < 0.1:
            indices[0] = None
        values = domain.take(pa.array(indices, pa.int64()))
        columns[path[0]] = pa.StructArray.from_arrays([values], path[1:]) if path[1:] else values
    return pa.table(columns)


def generate_filter(rng, depth, is_simple):
    """A simple filter compares fields with literals of their own type."""
    if depth and rng.random() < 0.6:
        left, right = (generate_filter(rng, depth - 1, is_simple) for _ in range(2))
        combinations = [left & right, left | right, ~left]
        if not is_simple:
            combinations += [pc.and_(left, right), pc.or_(left, right), pc.xor(left, right), left.is_null()]
        return rng.choice(combinations)
    path, domain = rng.choice(list(DOMAINS.items()))
    field, compare = pc.field(*path), rng.choice(COMPARISONS)
    literal = pc.scalar(rng.choice(domain))
    members = domain.take(rng.sample(range(len(domain)), 2))
    conditions = [compare(field, literal), compare(literal, field), field.isin(members), field.is_null()]
    if not is_simple:
        foreign_literal = rng.choice(FOREIGN_LITERALS)
        conditions += [
            compare(field, pc.scalar(foreign_literal)),
            field.isin([foreign_literal, None]),
            compare(field, field),
            compare(pc.negate(field), literal),
            field.is_null(nan_is_null=True),
            field.is_valid(),
            pc.scalar(rng.random() < 0.5),
        ]
    return rng.choice(conditions)


@pytest.fixture(scope="module")
def blocks():
    rng = random.Random(0)
    return [generate_block(rng) for _ in range(40)]


@pytest.fixture(scope="module")
def source(blocks, tmp_path_factory):
    url = tmp_path_factory.mktemp("pruning")
    publish_tables(url, *blocks[:25])
    return ChunkSource(Version.open(publish_tables(url, *blocks[25:])))


@pytest.fixture(scope="module")
def bound_groups(source):
    return list(source.iter_column_bounds(source.columns.schema.names))


def test_a_block_with_a_matching_row_is_never_pruned(blocks, source, bound_groups):
    rng = random.Random(1)
    table = pa.concat_tables(blocks)
    case_count, pruned_count = get_repeat_count(150, 20_000), 0
    for _ in range(case_count):
        expression = generate_filter(rng, depth=2, is_simple=False)
        try:
            has_match = evaluate_filter(expression, table).reshape(len(blocks), -1).any(axis=1)
        except pa.ArrowException:
            continue  # The types are incompatible.
        may_match = find_candidate_blocks(expression, source.block_row_counts, bound_groups)
        assert may_match[has_match].all(), expression
        pruned_count += (~may_match).sum()
    assert pruned_count > case_count


def test_no_more_blocks_remain_than_under_pyarrows_simplifier(blocks, source, bound_groups):
    guarantees = [pc.scalar(True)] * len(blocks)
    for path, *columns in (bounds for group in bound_groups for bounds in group):
        for index, min_value, max_value in zip(*columns, strict=True):
            guarantees[index] &= (pc.field(*path) >= min_value) & (pc.field(*path) <= max_value)
    placeholders = ds.FileSystemDataset.from_paths(
        list(map(str, range(len(blocks)))),
        source.columns.schema,
        ds.IpcFileFormat(),
        pyarrow.fs.LocalFileSystem(),
        guarantees,
    )
    rng = random.Random(2)
    table = pa.concat_tables(blocks)
    for _ in range(get_repeat_count(30, 3000)):
        expression = generate_filter(rng, depth=2, is_simple=True)
        expected = {int(fragment.path) for fragment in placeholders.get_fragments(expression)}
        # A block with a matching row must remain, whatever the simplifier says.
        expected.update(np.flatnonzero(evaluate_filter(expression, table)) // len(blocks[0]))
        may_match = find_candidate_blocks(expression, source.block_row_counts, bound_groups)
        assert set(np.flatnonzero(may_match)) <= expected, expression


def test_the_number_of_python_calls_does_not_depend_on_the_block_count():
    def count_calls(block_count):
        indices = np.arange(block_count)
        bounds = ColumnBounds(("id",), indices, pa.array(10 * indices), pa.array(10 * indices + 9))
        expression = pc.field("id").isin([5, 95]) | ((pc.field("id") >= 30) & (pc.field("id") < 40))
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            may_match = find_candidate_blocks(expression, np.ones(block_count, int), [[bounds]])
        finally:
            sys.setprofile(None)
        assert np.flatnonzero(may_match).tolist() == [0, 3, 9]
        return len(events)

    assert count_calls(10) * 2 > count_calls(100_000)


def test_a_filter_may_be_deeper_than_the_recursion_limit():
    expression = reduce(operator.and_, [pc.field("other") > 0] * sys.getrecursionlimit(), pc.field("id") > 5)
    bounds = ColumnBounds(("id",), np.arange(2), pa.array([0, 5]), pa.array([5, 6]))
    assert find_candidate_blocks(expression, np.array([1, 1, 1, 0]), [[bounds]]).tolist() == [
        False,
        True,
        True,
        False,
    ]


def test_terms_are_listed_in_postfix_order():
    assert list_terms(~(pc.field("a", "b") > 3) & pc.field("c")) == [
        FieldReference(("a", "b")),
        pa.scalar(3),
        Call("greater", 2, None),
        Call("invert", 1, None),
        FieldReference(("c",)),
        Call("and_kleene", 2, None),
    ]
