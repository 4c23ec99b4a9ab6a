"""A directory of Parquet files gives the same rows, or the same error, in place and ingested."""

import datetime
import decimal
import re
from operator import itemgetter

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from shardmill.errors import ShardmillError
from shardmill.loaders import StreamingDataset
from tests.support.ingestion import run_ingestion
from tests.support.shards import write_parquet

pytestmark = pytest.mark.integration

FAR_FUTURE = datetime.datetime(2500, 1, 1)
RECENT_TIME = datetime.datetime(2020, 1, 1)
COLUMNS = [
    pa.array([1, 2], pa.int8()),
    pa.array([3, None], pa.uint64()),
    pa.array([2**53 + 1, 0]),
    pa.array([0.5, float("inf")], pa.float32()),
    pa.array([0.25, 1], pa.float16()),
    pa.array([True, None]),
    pa.nulls(2),
    pa.array(["de", "é"]).dictionary_encode(),
    pa.array(["de", None], pa.large_string()),
    pa.array([b"caf\xe9", b""]).view(pa.string()),
    pa.array([b"\xff", b""]),
    pa.array([decimal.Decimal("1.5"), None]),
    pa.array([RECENT_TIME, FAR_FUTURE], pa.timestamp("ms")),
    pa.array([1, 2], pa.timestamp("ns")),
    *(
        pa.array([RECENT_TIME, None], pa.timestamp("us", zone))
        for zone in ("UTC", "Etc/UTC", "+00:00", "Europe/Oslo")
    ),
    pa.array([[1, 2], [3, 4]]),
    pa.array([[0.5], []], pa.large_list(pa.float64())),
    pa.array([{"a": 1}, None]),
    pa.array([{"a": 1, "b": "x"}, {"a": 2, "b": None}]),
    pa.array([[{"days": 2}], None]),
    pa.array([[{"days": 0.5, "unit": "C"}], []]),
    pa.StructArray.from_arrays([pa.array([1, 2])] * 2, ["twice", "twice"]),
    pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int64())),
    pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(pa.int8(), [2, 1]), pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))
    ),
]
FILE_NAMES = [
    *["a.parquet", "b.PARQ", "c.parquet.gzip", "000_0", "_d.parquet"] * 2,
    ".e.pq",
    "train.pq",
    "test.pq",
]
DIRECTORIES = [*["", "sub/", "lang=de/"] * 5, "lang=en/", "_temporary/", "_delta_log/"]
FILE_SPECS = st.fixed_dictionaries(
    {
        "columns": st.lists(
            st.tuples(st.sampled_from([*"xyz" * 3, "lang"]), st.sampled_from(COLUMNS)),
            min_size=1,
            max_size=2,
            unique_by=itemgetter(0),
        ),
        "row_count": st.sampled_from([2, 2, 2, 1, 0]),
        "corrupt_content": st.sampled_from([None] * 40 + [b"", b"<html>", b"PAR1 and no more"]),
        "options": st.fixed_dictionaries(
            {},
            optional={
                "row_group_size": st.just(1),
                "write_statistics": st.just(False),
                "use_deprecated_int96_timestamps": st.just(True),
            },
        ),
    }
)
FILE_PATHS = st.builds(str.__add__, st.sampled_from(DIRECTORIES), st.sampled_from(FILE_NAMES))


def read_rows_or_error(read):
    try:
        return repr(list(read())), None
    except ShardmillError as error:
        return None, str(error)


@settings(max_examples=100)
@given(st.dictionaries(FILE_PATHS, FILE_SPECS, min_size=1, max_size=4))
def test_any_directory_gives_the_same_rows_or_the_same_error(scheduler, tmp_path_factory, file_specs):
    raw_directory, output_directory = tmp_path_factory.mktemp("raw"), tmp_path_factory.mktemp("out")
    for name, file_spec in file_specs.items():
        names, columns = zip(*file_spec["columns"], strict=True)
        write_parquet(
            raw_directory / name,
            pa.table(list(columns), list(names))[: file_spec["row_count"]],
            **file_spec["options"],
        )
        if file_spec["corrupt_content"] is not None:
            (raw_directory / name).write_bytes(file_spec["corrupt_content"])
    rows, parquet_error = read_rows_or_error(lambda: StreamingDataset(f"{raw_directory}/**/*"))
    ingested_rows, ingestion_error = read_rows_or_error(
        lambda: (
            run_ingestion(f"{raw_directory}/**/*", to=output_directory, scheduler=scheduler)
            and StreamingDataset(output_directory)
        )
    )
    event("error" if parquet_error else "read")
    assert rows == ingested_rows, (parquet_error, ingestion_error)
    # With several defects, ingestion reports invalid files first, and reading in place a type conflict.
    assert (
        parquet_error is None
        or parquet_error in ingestion_error
        or ("no type holds" in parquet_error and "rejected" in ingestion_error)
    )


@pytest.fixture(params=["ingested", "in place"])
def open_dataset(request, ingest, tmp_path):
    def open_with_options(**options):
        if request.param == "ingested":
            ingest(tmp_path / "raw", to=tmp_path / "out")
        return StreamingDataset(tmp_path / ("out" if request.param == "ingested" else "raw"), **options)

    return open_with_options


def test_utc_aliases_unify_to_one_type(open_dataset, tmp_path):
    for file_index, zone in enumerate(["Etc/UTC", "UTC", "+00:00", "Z", "+0000", "+00", "UTC+00:00"]):
        write_parquet(
            tmp_path / f"raw/{file_index}.parquet", {"t": pa.array([file_index], pa.timestamp("ms", zone))}
        )
    assert open_dataset().columns == {"t": "timestamp[ms, tz=UTC]"}
    assert [row["t"].timestamp() for row in open_dataset()] == [file_index / 1000 for file_index in range(7)]


@pytest.mark.parametrize(("zone", "offset"), [("Z", "+00:00"), ("+0530", "+05:30"), ("-08", "-08:00")])
def test_abbreviated_time_zone_is_parsed_in_nested_types(open_dataset, tmp_path, zone, offset):
    data_type = pa.list_(pa.struct({"t": pa.timestamp("ms", zone)}))
    write_parquet(tmp_path / "raw/a.parquet", {"events": pa.array([[{"t": 0}]], data_type)})
    time = open_dataset()[0]["events"][0]["t"]
    assert (time.timestamp(), time.isoformat()[-6:]) == (0, offset)


@pytest.mark.parametrize("zone", ["Mars/Base", "Etc", "+25:00"])
def test_unknown_time_zone_error_names_the_column(open_dataset, tmp_path, zone):
    write_parquet(tmp_path / "raw/a.parquet", {"t": pa.array([0], pa.timestamp("ms", zone))})
    with pytest.raises(ShardmillError, match=re.escape(f'"t" has the unknown time zone "{zone}"')):
        open_dataset()


@pytest.mark.parametrize("field", [pc.field("score"), pc.field("meta", "score")])
def test_float16_columns_can_be_filtered(open_dataset, tmp_path, field):
    for name, scores in {"a": [0.25, 0.75], "b": [0.125], "c": [1.0]}.items():
        column = pa.array(scores, pa.float16())
        table = {"score": column, "meta": pa.StructArray.from_arrays([column], ["score"])}
        write_parquet(tmp_path / f"raw/{name}.parquet", table)
    assert [row["score"] for row in open_dataset(filter=field > 0.5)] == [0.75, 1.0]


def test_unsupported_type_error_names_the_column(open_dataset, tmp_path):
    (tmp_path / "raw").mkdir()
    pl.DataFrame({"id": [1], "n": pl.Series([2**100], dtype=pl.Int128)}).write_parquet(
        tmp_path / "raw/a.parquet"
    )
    with pytest.raises(ShardmillError, match=r'cannot hold the type of its column "n" \(128-bit values\)'):
        open_dataset()


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (pa.table([[1], [2]], names=["a", "a"]), "it has two columns named 'a'"),
        (pa.table({"s": COLUMNS[-3]}), "it has two columns named 'twice'"),
        (pa.table({"a": COLUMNS[9]}), "it holds text that is not UTF-8"),
    ],
)
def test_duplicate_fields_and_invalid_utf8_raise_the_same_message(open_dataset, tmp_path, table, cause):
    write_parquet(tmp_path / "raw/a.parquet", table)
    with pytest.raises(ShardmillError, match=f"a.parquet: {cause}"):
        list(open_dataset())
