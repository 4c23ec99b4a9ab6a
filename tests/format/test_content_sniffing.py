"""Signatures of wrong content."""

import pytest

from shardmill.errors import BadShardError
from shardmill.format.csv.options import CsvOptions
from shardmill.format.csv.table import CsvTable
from tests.support.shards import write_parquet


def test_parquet_signature_matches_parquet_but_not_a_csv_header(tmp_path):
    assert CsvTable([b"PAR1,PAR2\n1,2\n"], CsvOptions()).column_names == ["PAR1", "PAR2"]
    content = write_parquet(tmp_path / "a.parquet", {"id": [1]}).read_bytes()
    with pytest.raises(BadShardError, match="it is a Parquet file"):
        CsvTable([content], CsvOptions())
