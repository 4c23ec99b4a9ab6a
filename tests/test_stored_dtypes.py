"""Arrays and tensors keep their dtype and bits, however they are written and loaded."""

import io
import json

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

import shardmill
from shardmill.errors import DatasetError, UsageError
from shardmill.format import root as root_module
from shardmill.format.display import format_cell
from shardmill.format.dtypes import to_array, to_arrow_array
from shardmill.format.version import Version
from shardmill.inspect.head import iter_rows
from shardmill.inspect.overview import Overview
from shardmill.inspect.page import render_page
from shardmill.loaders import Budget, DecodeArray, Mixture, Pack, Pad, StreamingDataLoader, StreamingDataset
from shardmill.loaders.execution import executor_choice
from tests.support.datasets import publish_tables
from tests.support.in_process import compact, delete, ingest
from tests.support.ingestion import run_cli_json, write_ids
from tests.support.shards import write_tar
from tests.support.tensor_rows import COLUMNS, DTYPES, FIXED_COLUMNS, RAGGED_COLUMNS, create_tensor, get_bits

pytestmark = pytest.mark.integration

ROW_IDS = list(range(8))
FUNCTIONS = "tests.support.tensor_rows"
WRITERS = {
    "row tensors": {"transform": f"{FUNCTIONS}:add_tensors"},
    "row arrays": {"transform": f"{FUNCTIONS}:add_arrays"},
    "batch": {"transform": {"function": f"{FUNCTIONS}:add_batch_tensors", "per": "batch"}},
    "reader": {"reader": f"{FUNCTIONS}:read_tensors"},
}
DERIVERS = {
    "derived": {},
    "derived by row": {"transform": f"{FUNCTIONS}:return_input"},
    "derived by batch": {"transform": {"function": f"{FUNCTIONS}:return_input", "per": "batch"}},
}


def write_dataset(directory, writer):
    """Write `ROW_IDS` through an append, de-duplication, a deletion and a compaction."""
    url = directory / "dataset"
    for index, row_ids in enumerate(([0, 1, 2, 99], [2, 3, 4, 5, 6, 7])):
        source = write_ids(directory / f"{index}.jsonl", row_ids)
        ingest(source, to=url, unique={"column": "id", "keep": "first"}, **WRITERS[writer])
    delete(url, "id", 99)
    assert compact(url).published
    return url


@pytest.fixture(scope="module")
def tensors_url(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("tensors"), "row tensors")


@pytest.fixture(scope="module", params=[*WRITERS, *DERIVERS, "parquet"])
def written_url(request, tensors_url, tmp_path_factory):
    directory = tmp_path_factory.mktemp("written")
    if request.param in WRITERS:
        return write_dataset(directory, request.param)
    if request.param == "parquet":
        pq.write_table(pa.Table.from_batches(Version.open(tensors_url).scan()), directory / "rows.parquet")
        ingest(directory / "rows.parquet", to=directory / "dataset")
    else:
        ingest(tensors_url, to=directory / "dataset", **DERIVERS[request.param])
    return directory / "dataset"


def assert_batches_are_exact(batches, columns=FIXED_COLUMNS):
    row_ids = []
    for batch in batches:
        row_ids += batch["id"].tolist()
        for column in columns:
            expected = [get_bits(create_tensor(column, row_id)) for row_id in batch["id"].tolist()]
            assert list(map(get_bits, batch[column])) == expected, column
    assert sorted(row_ids) == ROW_IDS


def assert_rows_are_exact(rows):
    assert [row["id"] for row in rows] == ROW_IDS
    for row in rows:
        for column in COLUMNS:
            expected = create_tensor(column, row["id"])
            # Only a long vector has a dtype in a row. The others are plain Python values.
            dtype = None if column.endswith("long") else expected.dtype
            assert get_bits(torch.as_tensor(row[column], dtype=dtype)) == get_bits(expected), column


def create_tensor_dataset(url, **options):
    return StreamingDataset(url, decode=dict.fromkeys(RAGGED_COLUMNS, DecodeArray()), **options)


def test_shuffled_batches_are_exact(written_url):
    assert_batches_are_exact(
        StreamingDataLoader(create_tensor_dataset(written_url, shuffle=True), 3), COLUMNS
    )


def test_iterated_and_indexed_rows_are_exact(written_url):
    dataset = StreamingDataset(written_url)
    assert_rows_are_exact(list(dataset))
    assert_rows_are_exact([dataset[index] for index in ROW_IDS])


def test_plain_dataloader_batches_are_exact(written_url):
    assert_batches_are_exact(DataLoader(StreamingDataset(written_url), batch_size=3))


def test_values_that_a_loader_transform_returns_unchanged_are_exact(written_url):
    assert_batches_are_exact(StreamingDataLoader(StreamingDataset(written_url, transform=dict), 3))


@pytest.mark.parametrize("max_length", [None, 2])
def test_padded_batches_are_exact(written_url, max_length):
    columns = [name for name in RAGGED_COLUMNS if "int" not in name]  # Pad gives integers as int64.
    pads = [Pad(name, max_length, value=1, truncate=True) for name in columns]
    [batch] = StreamingDataLoader(StreamingDataset(written_url, pad=pads), len(ROW_IDS))
    for column in columns:
        tensors = [create_tensor(column, row_id)[:max_length] for row_id in ROW_IDS]
        expected = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=1)
        assert get_bits(batch[column]) == get_bits(expected), column


def test_subprocess_batches_and_rows_are_exact(tensors_url, monkeypatch):
    monkeypatch.setattr(executor_choice, "_are_subprocesses_faster", lambda *_: True)
    assert_batches_are_exact(
        StreamingDataLoader(create_tensor_dataset(tensors_url, shuffle=True), 3), COLUMNS
    )
    assert_batches_are_exact(StreamingDataLoader(StreamingDataset(tensors_url, transform=dict), 3))


def test_parquet_in_place_is_exact(tensors_url, tmp_path):
    pq.write_table(pa.Table.from_batches(Version.open(tensors_url).scan()), tmp_path / "rows.parquet")
    assert_batches_are_exact(
        StreamingDataLoader(create_tensor_dataset(tmp_path / "rows.parquet"), 3), COLUMNS
    )


def test_every_bfloat16_bit_pattern_is_kept_in_a_batch(tmp_path):
    values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16)
    url = publish_tables(tmp_path, {"x": to_arrow_array(to_array(values))})
    [batch] = StreamingDataLoader(StreamingDataset(url), len(values))
    assert get_bits(batch["x"]) == get_bits(values)


@pytest.mark.parametrize(
    ("column", "function", "dtype"),
    [
        ("bfloat16_scalar", lambda value: value / 3, torch.float32),
        ("complex64_scalar", lambda value: value.real, torch.float32),
        ("uint8_scalar", lambda value: value * 1j, torch.complex128),
        ("float16_scalar", lambda value: complex(1, value), torch.complex128),
    ],
)
def test_values_that_a_loader_transform_computes_are_not_truncated(tensors_url, column, function, dtype):
    dataset = StreamingDataset(tensors_url, transform=lambda row: {column: function(row[column])})
    [batch] = StreamingDataLoader(dataset, len(ROW_IDS))
    expected = [function(create_tensor(column, row_id).item()) for row_id in ROW_IDS]
    assert get_bits(batch[column]) == get_bits(torch.tensor(expected, dtype=dtype))


def test_mixture_of_bfloat16_and_float16_gives_float32(tmp_path):
    tensors = [
        torch.tensor([[1e30, 1]], dtype=torch.bfloat16),
        torch.tensor([[1.001, 2]], dtype=torch.float16),
    ]
    datasets = []
    for index, tensor in enumerate(tensors):
        lists = pa.FixedSizeListArray.from_arrays(to_arrow_array(to_array(tensor[0])), 2)
        datasets.append(StreamingDataset(publish_tables(tmp_path / str(index), {"x": lists})))
    [batch] = StreamingDataLoader(Mixture(datasets), 2)
    assert batch["x"].dtype == torch.float32
    assert sorted(batch["x"].tolist()) == sorted(tensor[0].tolist() for tensor in tensors)


def test_filters_compare_bfloat16_and_the_parts_of_complex_numbers(tensors_url):
    for column, field in (("bfloat16_scalar", ()), ("complex64_scalar", ("real",))):
        dataset = StreamingDataset(tensors_url, filter=pc.field(column, *field) > 0)
        expected = [row_id for row_id in ROW_IDS if create_tensor(column, row_id).item().real > 0]
        assert 0 < len(expected) < len(ROW_IDS)
        assert [row["id"] for row in dataset] == expected


@pytest.mark.parametrize("split", [True, False])
def test_pack_keeps_bfloat16(tensors_url, split):
    dataset = StreamingDataset(tensors_url, pack=Pack("bfloat16_long", 128, split=split))
    [batch] = StreamingDataLoader(dataset, 4)
    expected = [get_bits(create_tensor("bfloat16_long", row_id)) for row_id in ROW_IDS]
    assert sorted(map(get_bits, batch["bfloat16_long"].reshape(-1, 64))) == sorted(expected)


def test_budget_accepts_bfloat16_and_rejects_complex_numbers(tmp_path):
    costs = torch.tensor([1.5, 1.5, 3], dtype=torch.bfloat16)
    url = publish_tables(
        tmp_path, {"cost": to_arrow_array(to_array(costs)), "z": to_arrow_array(np.ones(3, complex))}
    )
    batches = StreamingDataLoader(StreamingDataset(url), budget=Budget("cost", 3))
    assert sorted(batch["cost"].tolist() for batch in batches) == [[1.5, 1.5], [3]]
    with pytest.raises(UsageError, match='"z" is complex128'):
        list(StreamingDataLoader(StreamingDataset(url), budget=Budget("z", 3)))


def test_to_arrow_gives_float32_and_complex_parts(tensors_url):
    table = shardmill.to_arrow(tensors_url).read_all()
    expected = torch.stack([create_tensor("bfloat16_matrix", row_id) for row_id in ROW_IDS])
    items = pc.list_flatten(table["bfloat16_matrix"], recursive=True).to_numpy()
    assert get_bits(torch.tensor(items)) == get_bits(expected.float().flatten())
    expected = torch.cat([create_tensor("complex64_ragged", row_id) for row_id in ROW_IDS])
    parts = pc.list_flatten(table["complex64_ragged"]).flatten()
    assert get_bits(torch.complex(*(torch.tensor(part.to_numpy()) for part in parts))) == get_bits(expected)
    assert table.to_pandas()["bfloat16_scalar"].dtype == np.float32
    assert shardmill.to_arrow(tensors_url).to_polars().collect()["bfloat16_scalar"].dtype == pl.Float32


def test_info_head_and_report_show_numbers(tensors_url):
    version = Version.open(tensors_url)
    overview = Overview.from_version(version)
    assert [overview.columns[f"{name}_short"] for name in DTYPES] == [f"list<{name}>" for name in DTYPES]
    values = [create_tensor("bfloat16_scalar", row_id).item() for row_id in ROW_IDS]
    [profile] = (field for field in overview.fields if field.name == "bfloat16_scalar")
    assert (profile.low, profile.high, profile.form) == (min(values), max(values), [])
    _, row = next(iter_rows(str(tensors_url), None, None, None))
    assert format_cell(row["bfloat16_scalar"], 0) == str(values[0])
    assert format_cell(row["complex128_scalar"], 0) == str(create_tensor("complex128_scalar", 0).item())
    assert "complex64_scalar.imag" in render_page(version)


def test_release_without_the_feature_requests_an_upgrade(tensors_url, monkeypatch):
    stored = json.loads(max((tensors_url / "versions").glob("*.json")).read_text())
    assert stored["features"] == {"extension_numbers": "read"}
    # Such a release validates "forms" first, and accepts only null for a type that it does not know.
    assert {spec for name, spec in stored["columns"]["forms"].items() if "complex" in name} == {None}
    monkeypatch.setattr(root_module, "FEATURES", frozenset())
    with pytest.raises(DatasetError, match=r'uses "extension_numbers".*Upgrade'):
        Version.open(tensors_url)


def test_feature_is_set_by_chunk_types_not_by_their_union(tmp_path):
    bfloat16_values = to_arrow_array(to_array(torch.tensor([1.5], dtype=torch.bfloat16)))
    pq.write_table(pa.table({"x": bfloat16_values}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"x": [0.1]}), tmp_path / "b.parquet")
    url = tmp_path / "out" / "dataset"
    ingest(tmp_path / "a.parquet", tmp_path / "b.parquet", to=url)
    pq.write_table(pa.table({"x": [0.2]}), tmp_path / "c.parquet")
    ingest(tmp_path / "c.parquet", to=url)
    assert Version.open(url).root.features == {"extension_numbers": "read"}
    assert [row["x"] for row in StreamingDataset(url)] == [1.5, 0.1, 0.2]
    ingest(tmp_path / "*.parquet", to=url, rebuild=True, columns={"x": "float64"})
    assert Version.open(url).root.features == {}


def test_npy_members_decode_to_their_dtype(tmp_path):
    def save_array(array):
        file = io.BytesIO()
        np.save(file, array)
        return file.getvalue()

    complex_tensor = create_tensor("complex64_matrix", 0)
    bfloat16_tensor = create_tensor("bfloat16_matrix", 0)
    members = [
        ("0.z.npy", save_array(complex_tensor.numpy().astype(">c8"))),
        ("0.b.npy", save_array(to_array(bfloat16_tensor).view("V2"))),
    ]
    ingest(write_tar(tmp_path / "a.tar", members), to=tmp_path / "dataset", key_split="first")
    decode = {"z.npy": DecodeArray(), "b.npy": DecodeArray((2, 3), bfloat16=True)}
    [batch] = StreamingDataLoader(StreamingDataset(tmp_path / "dataset", decode=decode), 1)
    assert get_bits(batch["z.npy"][0]) == get_bits(complex_tensor)
    assert get_bits(batch["b.npy"][0]) == get_bits(bfloat16_tensor)
    with pytest.raises(shardmill.ShardmillError, match="bfloat16=True"):
        list(StreamingDataset(tmp_path / "dataset", decode={"b.npy": DecodeArray()}))


def test_ingestion_does_not_import_torch(tmp_path):
    (tmp_path / "steps.py").write_text(
        "import sys\n"
        "def add_values(row):\n"
        "    return {'z': 1j, 'x': [0.1], 'has_torch': 'torch' in sys.modules}\n"
    )
    config = {"transform": "steps:add_values", "columns": {"x": "list<bfloat16>"}, "workers": 1}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    for index in range(2):
        write_ids(tmp_path / "raw" / f"{index}.jsonl", [index])
    run_cli_json("ingest", "raw", "--to", "dataset", "--config", "config.yaml", cwd=tmp_path)
    expected = {"z": 1j, "x": [0.10009765625], "has_torch": False}
    assert list(StreamingDataset(tmp_path / "dataset")) == [expected, expected]
