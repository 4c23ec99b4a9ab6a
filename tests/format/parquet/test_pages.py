"""Parquet files with data pages that hold no values."""

import re

import pyarrow as pa
import pytest

from shardmill.loaders import StreamingDataset
from tests.support.shards import write_parquet
from tests.tasks.readers.helpers import read_shards

PAGE_ROW_COUNT = 16
GROUP_ROW_COUNT = 160
GROUP_COUNT = 2


def encode_count(count):
    """Return a count in Thrift's compact protocol, which takes two bytes from 64 to 8,191."""
    high_bits, low_bits = divmod(2 * count, 128)
    return bytes([low_bits + 128, high_bits]) if high_bits else bytes([low_bits])


def write_with_empty_pages(path, empty_page_indices, page_version):
    """Write a column for each of `empty_page_indices`, in which that page of each row group has no values.

    pyarrow writes no such page, so one with placeholder values is written, and its counts are set to zero.
    """
    columns = {}
    for page_index in empty_page_indices:
        columns[f"column{page_index}"] = values = []
        for group_index in range(GROUP_COUNT):
            group_values = list(range(group_index * GROUP_ROW_COUNT, (group_index + 1) * GROUP_ROW_COUNT))
            start = page_index * PAGE_ROW_COUNT
            values += group_values[:start] + [-1] * PAGE_ROW_COUNT + group_values[start:]
    written_count = GROUP_ROW_COUNT + PAGE_ROW_COUNT
    table = pa.table(columns, pa.schema(pa.field(name, pa.int64(), nullable=False) for name in columns))
    options = {"use_dictionary": False, "compression": "none", "data_page_version": page_version}
    write_parquet(path, table, row_group_size=written_count, max_rows_per_page=PAGE_ROW_COUNT, **options)
    data = path.read_bytes()
    footer_start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    count, zero = encode_count(PAGE_ROW_COUNT), encode_count(0)

    def clear_counts(header):
        return header[0].replace(b"\x15" + count, b"\x15" + zero)

    placeholder_page = rb"[\x2c\x5c]\x15" + count + rb"[^\x2c\x5c]{0,80}?\xff{%d}" % (8 * PAGE_ROW_COUNT)
    pages, page_count = re.subn(placeholder_page, clear_counts, data[:footer_start])
    assert page_count == GROUP_COUNT * len(columns)
    footer = data[footer_start:].replace(encode_count(written_count), encode_count(GROUP_ROW_COUNT))
    path.write_bytes(pages + footer)
    return [dict.fromkeys(columns, row_index) for row_index in range(GROUP_COUNT * GROUP_ROW_COUNT)]


@pytest.mark.parametrize("page_version", ["1.0", "2.0"])
@pytest.mark.parametrize("empty_page_indices", [[0], [8], [0, 3, 8, 10]])
def test_rows_after_an_empty_page_are_read(tmp_path, empty_page_indices, page_version):
    path = tmp_path / "a.parquet"
    expected_rows = write_with_empty_pages(path, empty_page_indices, page_version)
    assert read_shards(path).rows == expected_rows
    assert list(StreamingDataset(str(path))) == expected_rows
