"""Hypothesis strategies for JSON. Most rows share a schema, so that typed columns occur too."""

from hypothesis import strategies as st

KEYS = st.sampled_from(["a", "b", "c", "", "\u00e9.\n"])
BOUNDARY_INTEGERS = st.sampled_from(
    [2**53, 2**53 + 1, -(2**53) - 1, 2**63 - 1, 2**63, -(2**63) - 1, 2**64, 10**30]
)
LEAVES = [
    st.none(),
    st.booleans(),
    st.integers(-9, 9),
    st.integers(-9, 9) | BOUNDARY_INTEGERS,
    st.floats(),
    st.floats(-9, 9) | st.integers(-9, 9),
    st.text(st.sampled_from('a"\\[]{},\n\0 \u2028\U0001f600') | st.characters(codec="utf-8"), max_size=6),
]

json_values = st.recursive(
    st.one_of(LEAVES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)

_shapes = st.recursive(
    st.sampled_from([*LEAVES, json_values]),
    lambda inner: (
        inner.map(lambda shape: st.lists(shape, max_size=3))
        | inner.map(lambda shape: shape | st.none())
        | st.dictionaries(KEYS, inner, min_size=1, max_size=3).map(st.fixed_dictionaries)
    ),
    max_leaves=4,
)


@st.composite
def json_rows(draw):
    regular_rows = st.fixed_dictionaries(draw(st.dictionaries(KEYS, _shapes, min_size=1, max_size=3)))
    rows = draw(st.lists(regular_rows, min_size=1, max_size=8))
    for irregular_row in draw(st.lists(st.dictionaries(KEYS, json_values, max_size=2), max_size=2)):
        rows.insert(draw(st.integers(0, len(rows))), irregular_row)
    return rows
