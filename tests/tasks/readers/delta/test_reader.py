"""Delta tables as sources: their live rows, and only what has changed."""

import datetime
import json
import struct
import zlib
from decimal import Decimal

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from shardmill.errors import AmbiguousSourceError, ShardmillError
from tests.support.in_process import ingest
from tests.support.ingestion import read_ids, read_rows
from tests.support.shards import write_bytes, write_parquet
from tests.tasks.readers.delta.helpers import write_log

pytestmark = pytest.mark.integration


def sort_by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


def test_each_table_change_converts_only_the_affected_files(tmp_path):
    def append_rows(ids, **extra_columns):
        columns = {
            "id": ids,
            "day": [datetime.date(2027, 1, 1 + row_id % 2) for row_id in ids],
            "tag": ["a b/%é"] * len(ids),
        }
        write_deltalake(
            path,
            pa.table(columns | extra_columns),
            mode="append",
            partition_by=["day", "tag"],
            schema_mode="merge",
        )

    def ingest_and_compare():
        converted_count = ingest(path, to=tmp_path / "out").shards_converted
        expected_rows = DeltaTable(path).to_pyarrow_table(engine="datafusion").to_pylist()
        assert sort_by_id(read_rows(tmp_path / "out")) == sort_by_id(expected_rows)
        return converted_count

    path = tmp_path / "my table"
    append_rows([0, 1, 2, 3])
    assert (ingest_and_compare(), ingest_and_compare()) == (2, 0)
    append_rows([4], note=["new"])
    DeltaTable(path).create_checkpoint()
    assert ingest_and_compare() == 1
    DeltaTable(path).delete("id = 1")
    assert ingest_and_compare() == 1
    DeltaTable(path).optimize.compact()
    DeltaTable(path).vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert ingest_and_compare() == 1


def test_table_on_s3_gives_its_live_rows(tmp_path, s3, bucket, ingest):
    for ids in ([1], [2]):
        write_deltalake(tmp_path / "table", pa.table({"id": ids}), mode="overwrite")
    s3.put(str(tmp_path / "table"), f"{bucket}/table", recursive=True)
    ingest(f"{bucket}/table", to=tmp_path / "out")
    assert read_ids(tmp_path / "out") == [2]


def write_spark_table(path, features, name="id", physical_name="id"):
    """Write a table with features that Spark has and `deltalake` lacks. Return its file's add action."""
    mapping = {}
    columns = {physical_name: range(1000)}
    if name != physical_name:
        mapping = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": physical_name}
        columns["dropped"] = range(1000)
    field = {"name": name, "type": "long", "nullable": True, "metadata": mapping}
    metadata = {
        "id": "1",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": [field]}),
        "partitionColumns": [],
        "configuration": {"delta.columnMapping.mode": "name"} if mapping else {},
    }
    size = write_parquet(path / "a.parquet", columns).stat().st_size
    add_action = {
        "path": "a.parquet",
        "partitionValues": {},
        "size": size,
        "modificationTime": 1,
        "dataChange": True,
    }
    add_action["stats"] = json.dumps({"numRecords": 1000})
    protocol = {
        "minReaderVersion": 3,
        "minWriterVersion": 7,
        "readerFeatures": features,
        "writerFeatures": features,
    }
    write_log(path, 0, {"protocol": protocol}, {"metaData": metadata}, {"add": add_action})
    return add_action


def test_rows_in_a_deletion_vector_are_dropped(tmp_path):
    path = tmp_path / "table"
    add_action = write_spark_table(path, ["deletionVectors"])
    deleted_ids = [0, 127, 128, 500]
    ingest(path, to=tmp_path / "out")
    bitmap = struct.pack(
        "<IQI IIHHI 4H", 1681511377, 1, 0, 12346, 1, 0, len(deleted_ids) - 1, 16, *deleted_ids
    )
    vector_bytes = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    write_bytes(path / "ab/deletion_vector_00000000-0000-0000-0000-000000000000.bin", vector_bytes)
    vector = {
        "storageType": "u",
        "pathOrInlineDv": "ab" + "0" * 20,
        "offset": 1,
        "sizeInBytes": len(bitmap),
        "cardinality": 4,
    }
    write_log(
        path,
        1,
        {"remove": {"path": "a.parquet", "dataChange": True}},
        {"add": add_action | {"deletionVector": vector}},
    )
    ingest(path, to=tmp_path / "out")
    assert read_ids(tmp_path / "out") == [row_id for row_id in range(1000) if row_id not in deleted_ids]


def test_mapped_columns_have_their_logical_names(tmp_path):
    write_spark_table(tmp_path / "table", ["columnMapping"], physical_name="col-7")
    ingest(tmp_path / "table", to=tmp_path / "out")
    assert read_rows(tmp_path / "out") == [{"id": row_id} for row_id in range(1000)]


@pytest.mark.parametrize("outside_path", ["../a.parquet", "file:///elsewhere/a.parquet"])
def test_log_that_references_a_file_outside_the_table_is_rejected(tmp_path, outside_path):
    path = tmp_path / "table"
    write_log(path, 1, {"add": write_spark_table(path, []) | {"path": outside_path}})
    with pytest.raises(AmbiguousSourceError, match="outside its directory"):
        ingest(path, to=tmp_path / "out")


def test_unknown_reader_feature_is_rejected(tmp_path):
    write_spark_table(tmp_path / "table", ["timeTravelInColour"])
    with pytest.raises(AmbiguousSourceError, match="timeTravelInColour"):
        ingest(tmp_path / "table", to=tmp_path / "out")


def make_field(name, delta_type, field_id=None, physical_name=None):
    mapping = {"delta.columnMapping.id": field_id, "delta.columnMapping.physicalName": physical_name or name}
    return {"name": name, "type": delta_type, "nullable": True, "metadata": mapping if field_id else {}}


def commit_schema(path, version, fields, mapping_mode="none", file_names=(), features=()):
    """Write one commit that sets the table's schema, and adds `file_names`."""
    features = ["columnMapping", *features]
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    metadata = {
        "id": "1",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": [],
        "configuration": {"delta.columnMapping.mode": mapping_mode},
    }
    constants = {"partitionValues": {}, "modificationTime": version, "dataChange": True}
    additions = [
        {"add": {"path": name, "size": (path / name).stat().st_size, **constants}} for name in file_names
    ]
    protocol |= {"readerFeatures": features, "writerFeatures": features}
    write_log(path, version, {"protocol": protocol}, {"metaData": metadata}, *additions)


def test_column_dropped_after_an_upgrade_to_column_mapping_is_removed(tmp_path):
    path = tmp_path / "table"
    write_parquet(path / "a.parquet", {"id": [1], "email": ["a@example.com"]})
    commit_schema(
        path, 0, [make_field("id", "long"), make_field("email", "string")], file_names=["a.parquet"]
    )
    ingest(path, to=tmp_path / "out")
    commit_schema(path, 1, [make_field("id", "long", 1), make_field("email", "string", 2)], "name")
    commit_schema(path, 2, [make_field("id", "long", 1)], "name")
    ingest(path, to=tmp_path / "out")
    assert read_rows(tmp_path / "out") == [{"id": 1}]


def test_id_mapping_matches_columns_and_nested_fields_by_field_id(tmp_path):
    def make_file_field(name, data_type, field_id):
        return pa.field(name, data_type, metadata={"PARQUET:field_id": str(field_id)})

    point = pa.struct([make_file_field("x", pa.int64(), 4), make_file_field("y", pa.int64(), 3)])
    schema = pa.schema([make_file_field("legacy", pa.int64(), 1), make_file_field("old", pa.list_(point), 2)])
    path = tmp_path / "table"
    write_parquet(path / "a.parquet", pa.table([[70], [[{"x": 4, "y": 3}]]], schema=schema))
    point_type = {"type": "struct", "fields": [make_field("x", "long", 3), make_field("y", "long", 4)]}
    points_type = {"type": "array", "elementType": point_type, "containsNull": True}
    fields = [make_field("score", "long", 1, "col-1"), make_field("points", points_type, 2, "col-2")]
    commit_schema(path, 0, fields, "id", ["a.parquet"])
    ingest(path, to=tmp_path / "out")
    assert read_rows(tmp_path / "out") == [{"score": 70, "points": [{"x": 3, "y": 4}]}]

    write_parquet(path / "b.parquet", {"col-1": [71]})
    commit_schema(path, 1, fields, "id", ["b.parquet"])
    with pytest.raises(ShardmillError, match=r"b\.parquet: its columns have no Parquet field ids"):
        ingest(path, to=tmp_path / "out")


def test_int96_timestamps_have_the_type_of_the_table(tmp_path):
    path = tmp_path / "table"
    timestamp = datetime.datetime(9999, 5, 6, 7, 8, 9, 10, tzinfo=datetime.UTC)
    row = {"created": timestamp, "history": [timestamp]}
    write_parquet(path / "a.parquet", [row], use_deprecated_int96_timestamps=True, store_schema=False)
    write_parquet(path / "b.parquet", [row])
    history_type = {"type": "array", "elementType": "timestamp", "containsNull": False}
    fields = [make_field("created", "timestamp"), make_field("history", history_type)]
    commit_schema(path, 0, fields, file_names=["a.parquet", "b.parquet"])
    ingest(path, to=tmp_path / "out")
    assert read_rows(tmp_path / "out") == [row, row]


def test_widened_columns_are_converted_again(tmp_path):
    path = tmp_path / "table"
    write_parquet(
        path / "a.parquet", {"day": [datetime.date(2020, 1, 2)], "price": pa.array([3], pa.int32())}
    )
    fields = [make_field("day", "date"), make_field("price", "integer")]
    commit_schema(path, 0, fields, file_names=["a.parquet"])
    ingest(path, to=tmp_path / "out")
    for field, wide_type in zip(fields, ["timestamp_ntz", "decimal(12,2)"], strict=True):
        field["metadata"] = {"delta.typeChanges": [{"fromType": field["type"], "toType": wide_type}]}
        field["type"] = wide_type
    commit_schema(path, 1, fields, features=["typeWidening", "timestampNtz"])
    with pytest.raises(ShardmillError, match="allow"):
        ingest(path, to=tmp_path / "out")
    ingest(path, to=tmp_path / "out", rebuild=True)
    assert repr(read_rows(tmp_path / "out")) == repr(
        [{"day": datetime.datetime(2020, 1, 2), "price": Decimal("3.00")}]
    )


def test_file_that_contradicts_the_type_in_the_log_is_rejected(tmp_path):
    write_parquet(tmp_path / "table/a.parquet", {"id": ["one"]})
    commit_schema(tmp_path / "table", 0, [make_field("id", "long")], file_names=["a.parquet"])
    with pytest.raises(ShardmillError, match=r'"id" is string, and does not fit .* int64'):
        ingest(tmp_path / "table", to=tmp_path / "out")


def test_schema_change_converts_only_the_files_that_it_affects(tmp_path):
    path = tmp_path / "table"
    write_parquet(path / "a.parquet", {"id": [1]})
    write_parquet(path / "b.parquet", {"id": [2], "note": ["text"]})
    fields = [make_field("id", "long", 1), make_field("note", "string", 2), make_field("added", "long", 3)]
    commit_schema(path, 0, fields[:2], "name", ["a.parquet", "b.parquet"])
    ingest(path, to=tmp_path / "out")
    commit_schema(path, 1, fields, "name")
    assert ingest(path, to=tmp_path / "out").shards_converted == 0
    commit_schema(path, 2, [fields[0], make_field("comment", "string", 2, "note")], "name")
    assert ingest(path, to=tmp_path / "out").shards_converted == 1
    assert [row["comment"] for row in read_rows(tmp_path / "out")] == [None, "text"]
