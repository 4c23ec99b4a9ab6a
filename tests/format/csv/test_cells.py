"""CSV cells in a column with a declared type. tests/tasks/readers/test_csv.py covers inferred types."""

from decimal import Decimal

import pytest

from tests.support.in_process import ingest
from tests.support.ingestion import read_rows
from tests.support.shards import write_bytes


def ingest_cells(directory, cells, type_name, **options):
    """Ingest `cells` as a column of `type_name`, and return the values of the rows that are accepted."""
    text = "id;x\n" + "".join(f"{index};{cell}\n" for index, cell in enumerate(cells))
    source = write_bytes(directory / "a.csv", text.encode())
    ingest(
        source, to=directory / "dataset", columns={"x": type_name}, max_rejected_rows=len(cells), **options
    )
    return [row["x"] for row in read_rows(directory / "dataset")]


@pytest.mark.parametrize("type_name", ["bfloat16", "complex64", "complex128"])
def test_extension_numbers_are_parsed_as_numbers(tmp_path, type_name):
    # The lengths of these cells are the storage widths of the three types.
    cells = ["10", "0.500000", "0.25000000000000"]
    assert ingest_cells(tmp_path, cells, type_name) == [10, 0.5, 0.25]


@pytest.mark.parametrize(("cell", "expected"), [("1,5", [Decimal("1.5"), None]), ("1.234", [None])])
def test_decimal_type_uses_the_decimal_separator_option(tmp_path, cell, expected):
    assert ingest_cells(tmp_path, [cell, "NA"], "decimal128(9, 3)", csv={"decimal": ","}) == expected


def test_json_type_ignores_the_decimal_separator_option(tmp_path):
    assert ingest_cells(tmp_path, ["[1.5,2]"], "json", csv={"decimal": ","}) == [[1.5, 2]]


def test_json_that_cannot_be_stored_exactly_rejects_its_row(tmp_path):
    cells = ["[1]", "1e999", "[" * 300 + "]" * 300, '["\\ud800"]', str(10**30)]
    assert ingest_cells(tmp_path, cells, "json") == [[1], 10**30]


def test_uint64_type_accepts_only_plain_decimal_integers(tmp_path):
    cells = [str(2**64 - 1), "0x10", "007", "-1", str(2**64), "", "0"]
    assert ingest_cells(tmp_path, cells, "uint64") == [2**64 - 1, None, 0]
