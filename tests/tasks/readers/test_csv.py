"""The CSV reader, including a randomized comparison with other parsers."""

import csv
import io
import math
import random
import tracemalloc

import pandas as pd
import pytest

from shardmill.errors import BadShardError
from shardmill.format.csv import records
from shardmill.format.csv.options import CsvOptions
from shardmill.format.csv.table import CsvTable
from tests.support.effort import get_repeat_count
from tests.support.shards import write_bytes
from tests.tasks.readers.helpers import make_shard, read_shards

pytestmark = pytest.mark.integration

TABLE_COUNT = get_repeat_count(40, 1000)
ROWS = [{"id": 1, "text": "é, b", "score": 0.5}, {"id": 2, "text": None, "score": 2.0}]
TEXT = 'id,text,score\n1,"é, b",0.5\n2,,2\n'
TEXT_PARTS = ["a", "é", "日", " ", ",", ";", "\t", '"', '""', "\n", "\r\n", "\r", "\ufeff", "\\", "\0", "0"]


@pytest.fixture
def read_csv(tmp_path):
    def read_content(content, name="a.csv", **options):
        shard = make_shard(
            write_bytes(tmp_path / name, content.encode() if isinstance(content, str) else content)
        )
        shard.csv_options = CsvOptions(**options)
        return read_shards(shard)

    return read_content


@pytest.mark.parametrize(
    ("cells", "expected_type", "expected_values"),
    [
        (["1", "-2", "", " 3 "], "int64", [1, -2, None, 3]),
        (["1", "2.5", "1e-3", ".5", "-inf"], "float64", [1.0, 2.5, 0.001, 0.5, -math.inf]),
        (["TRUE", "false", "NA"], "bool", [True, False, None]),
        (["1", "NA", "#N/A", "\\N"], "int64", [1, None, None, None]),
        ([str(2**63 - 1), str(-(2**63))], "int64", [2**63 - 1, -(2**63)]),
        ([str(2**53), "0.5"], "float64", [2.0**53, 0.5]),
        (["", ""], "null", [None, None]),
        *(
            (cells, "string", cells)
            for cells in (
                ["12345", "01234"],
                ["1.5", "0704.0001"],
                ["1", "+4930123"],
                ["1", str(2**63)],
                ["1", "9" * 400],
                ["0.5", str(2**53 + 1)],
                ["1", "12e345"],
                ["0.5", "12e345"],
                ["0.5", "00.5"],
                ["1", "0x10"],
                ["1", "true"],
                ["US", "NA", "null"],
                ["nan"],
                ["$3", "$4.50"],
                ["2024-01-02"],
            )
        ),
    ],
)
def test_column_type_is_independent_of_row_order_and_blocks(
    read_csv, monkeypatch, cells, expected_type, expected_values
):
    monkeypatch.setattr(records, "BLOCK_BYTES", 8)
    for step in (1, -1):
        result = read_csv("key,value\n" + "".join(f"key-name,{cell}\n" for cell in cells[::step]))
        assert result.types["value"] == expected_type
        assert [row["value"] for row in result.rows] == expected_values[::step]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeff" + TEXT.replace("\n", "\r\n"), {}),
        (TEXT.replace("\n", "\r").rstrip(), {}),
        ("id;text;score\n1;é, b;0.5\n2;;2\n", {}),
        ("id;text;score\n1;é, b;0,5\n2;;2\n", {"decimal": ","}),
        ("sep=;\nid;text;score\n1;é, b;0.5\n2;;2\n", {}),
        ("id\ttext\tscore\n1\té, b\t0.5\n2\t\t2\n", {}),
        ('id, text, score\n1, "é, b", 0.5\n2, , 2\n', {}),
        ('"id","text","score"\n"1","é, b","0.5"\n"2","","2"\n"","",""\n', {}),
        (',,,,\n,id,text ,score,\n,1,"é, b",0.5,\n\n,2,,2,\n,,,,\n,,\n', {}),
        ("Export,,\n\n" + TEXT, {"skip_lines": 1}),
        (TEXT.partition("\n")[2], {"column_names": ("id", "text", "score")}),
        (TEXT.encode("cp1252"), {"encoding": "cp1252"}),
        (TEXT.encode("utf-16"), {"encoding": "utf-16"}),
    ],
)
def test_spreadsheet_variants_give_the_same_rows(read_csv, content, options):
    result = read_csv(content, **options)
    assert (result.rows, result.rejects) == (ROWS, [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Export\n" + TEXT, "header in line 1 is 'Export'.*skip_lines"),
        ("Export,,\n" + TEXT, "column 2 has a value in line 2, but no name.*skip_lines"),
        *(
            (f'a,b\nx,2\ny,"{cell}"\n', "in line 3, but other rows have plain numbers")
            for cell in ("1,234.5", "1 234", "\u22127", "(7)", "7-", "$7", "7 €", "7%", "#DIV/0!")
        ),
        ("a,b,a\n1,2,3\n", "2 columns named 'a'"),
        ("name;price, EUR\na;1,5\n", "delimiter is ambiguous"),
        ("a;b\nx;2\ny;1,5\n", "'1,5' in line 3, so the decimal separator"),
        ("a;b\nx;1.234\n", "'1.234' in line 2, so the decimal separator"),
        ('a\tb\n1\t"Yes\n2\tshe said "no".\n', "line 2 opens a quoted field.*quoting: false"),
        ('a,b\n1,2\n3,"cut\nshort', "line 3 opens a quoted field"),
        ("a,b,c\n1,2,3\n4,5", "truncated.*line 3"),
        ('"a,b\n1,2\n', "header in line 1 has an unbalanced quote"),
        (TEXT.encode("utf-16"), "encoding: utf-16"),
        ("é,b\n".encode("cp1252"), "header in line 1 is not UTF-8"),
        (TEXT.encode() + bytes(64), "zero bytes"),
        ("<!DOCTYPE html>\n", "HTML page"),
    ],
)
def test_ambiguous_or_corrupt_file_is_rejected_with_its_cause(read_csv, content, message):
    with pytest.raises(BadShardError, match=message):
        read_csv(content)


def test_invalid_rows_are_rejected_with_line_and_bytes_and_affect_no_type(read_csv):
    lines = [
        b"id,text",
        b'1,"a\r\nb"',
        b"x",
        b'x,"a"b',
        b"",
        b"x,\xff",
        b"id,text",
        b"x,a,b",
        b'2,5" disk',
        b"",
    ]
    result = read_csv(b"\r\n".join(lines))
    assert (result.rows, result.positions) == (
        [{"id": 1, "text": "a\r\nb"}, {"id": 2, "text": '5" disk'}],
        [2, 10],
    )
    assert [(reject.position, reject.reason, reject.raw) for reject in result.rejects] == [
        (4, "wrong field count", b"x"),
        (5, "invalid quoting", b'x,"a"b'),
        (7, "not UTF-8", b"x,\xff"),
        (8, "repeated header", b"id,text"),
        (9, "wrong field count", b"x,a,b"),
    ]


def test_options_and_suffix_override_detection(read_csv):
    assert read_csv('a\tb, c\n"x\t1\n', "a.tsv.gz", quoting=False).rows == [{"a": '"x', "b, c": 1}]
    assert read_csv("text\na; b\n", delimiter=",").rows == [{"text": "a; b"}]
    assert read_csv(",a\n0,1.10\n", text_columns=("a",)).rows == [{"__index_level_0__": 0, "a": "1.10"}]
    assert read_csv('a\n"1,234"\n', decimal=".").rows == [{"a": "1,234"}]


@pytest.mark.parametrize("content", ["", "\n", "a,b", "a,b\n,\n"])
def test_file_without_rows_is_valid(read_csv, content):
    result = read_csv(content)
    assert (result.batches, result.rejects) == ([], [])


def generate_table(generator):
    generate_cells = {
        "integer": lambda: generator.randint(-(2**63), 2**63 - 1) >> generator.randrange(64),
        "float": lambda: generator.uniform(-1, 1) * 10.0 ** generator.randint(-30, 30),
        "bool": lambda: generator.random() < 0.5,
        "text": lambda: "".join(generator.choices(TEXT_PARTS, k=generator.randrange(9))) + "x",
    }
    names = generator.sample(list(generate_cells), generator.randint(2, 4))
    return [
        {
            name: None if name != names[-1] and generator.random() < 0.2 else generate_cells[name]()
            for name in names
        }
        for _ in range(generator.randint(1, 30))
    ]


def test_seeded_tables_match_the_csv_module_and_pandas(read_csv, monkeypatch):
    for seed in range(TABLE_COUNT):
        generator = random.Random(seed)
        rows = generate_table(generator)
        delimiter = generator.choice(",;\t")
        quoting = generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
        terminator = generator.choice(["\n", "\r\n", "\r"])
        output = io.StringIO(newline="")
        writer = csv.DictWriter(
            output, rows[0], delimiter=delimiter, quoting=quoting, lineterminator=terminator
        )
        writer.writeheader()
        writer.writerows(rows)
        text = output.getvalue()
        monkeypatch.setattr(records, "BLOCK_BYTES", generator.choice([40, 300, 2**20]))
        result = read_csv(text)
        assert (repr(result.rows), result.rejects) == (repr(rows), []), seed
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        assert result.positions == [reader.line_num + 1 for _ in reader][:-1], seed
        # pandas ends a field at NUL, and misreads CR before a space.
        if "\0" not in text and terminator != "\r":
            frame = pd.read_csv(io.StringIO(text), sep=delimiter, dtype_backend="numpy_nullable")
            assert frame.to_dict("records") == result.rows, seed


def test_multiline_cell_of_numbers_is_text(read_csv, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 8)
    result = read_csv('value\n1000000000\n1000000000\n"2\n3"\n')
    assert [row["value"] for row in result.rows] == ["1000000000", "1000000000", "2\n3"]


def test_quote_counting_finds_the_same_records_as_the_grammar(monkeypatch):
    def split_text(text, dialect):
        try:
            blocks = list(records.split_records([text], dialect, 1))
        except BadShardError as error:
            return str(error)
        return [(block.records, block.line_numbers, block.misquoted_indices) for block in blocks]

    generator = random.Random(0)
    parts = [b"a", b",", b" ", b'"', b'""', b',"', b'",', b'"\n', b"\n", b"\r", b"\r\n"]
    dialects = [records.Dialect(",", quoting=True, is_padded=is_padded) for is_padded in (False, True)]
    cases = [
        (b"".join(generator.choices(parts, k=generator.randrange(9))), generator.choice(dialects))
        for _ in range(100 * TABLE_COUNT)
    ]
    results = [split_text(*case) for case in cases]
    monkeypatch.setattr(records, "_find_record_ends", lambda *_: None)
    assert results == [split_text(*case) for case in cases]


def test_blocks_are_independent_of_input_buffer_size(monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 16)
    content = b"a,b\r\n" + b"".join(b"1,%s\r\n" % (b"x" * length) for length in range(60))
    blocks = [
        list(
            records.iterate_line_blocks(
                [content[i : i + size] for i in range(0, len(content), size)], "utf-8"
            )
        )
        for size in (1, 7, len(content))
    ]
    assert blocks[0] == blocks[1] == blocks[2]
    assert all(block.endswith(b"\r\n") for block in blocks[0])


def test_memory_is_bounded_by_the_block_size(monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 2**15)
    buffer = b'1,"%s"\n' % (b"x" * 1000) * 32
    tracemalloc.start()
    try:
        CsvTable([b"a,b\n", *[buffer] * 256], CsvOptions()).classify_columns()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**21  # A quarter of the file.


def test_unclosed_quote_is_rejected_at_the_record_limit(read_csv, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_BYTES", 16)
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 100)
    with pytest.raises(BadShardError, match="line 2 opens a quoted field"):
        read_csv('a,b\n1,"' + "text\n" * 100 + '"\n')
