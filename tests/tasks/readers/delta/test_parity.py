"""After each step of a random history, a dataset has the rows that deltalake reads from its Delta table."""

import datetime
import itertools
import json
import random
from decimal import Decimal

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from tests.support.effort import get_repeat_count
from tests.support.in_process import ingest
from tests.support.ingestion import read_rows
from tests.support.nested_tables import format_rows
from tests.tasks.readers.delta.helpers import write_log

pytestmark = pytest.mark.integration

SEEDS = range(get_repeat_count(6, 100))
STEP_COUNT = 8
TIMESTAMP = datetime.datetime(2024, 5, 6, 7, 8, 9, 123456)
SCALARS = {
    pa.string(): ["a b/%é", "007", "x=y"],
    pa.int16(): [-3, 0, 7],
    pa.bool_(): [True, False],
    pa.date32(): [datetime.date(2020, 1, 2), datetime.date(1969, 12, 31)],
    pa.timestamp("us", "UTC"): [TIMESTAMP.replace(tzinfo=datetime.UTC)],
    pa.decimal128(9, 2): [Decimal("1.50"), Decimal("20.01")],
    pa.float32(): [0.5, -2.0],
    pa.binary(): [b"\xff\x00", b"a"],
}
PARTITION_TYPES = list(SCALARS)[:-1]
COLUMN_NAMES = ["a", "B", "c", "d", "e"]


def make_type(rng, depth):
    container = rng.choice(["scalar", "scalar", "struct", "struct", "list", "map"]) if depth else "scalar"
    if container == "struct":
        return pa.struct({name: make_type(rng, depth - 1) for name in "pqr"})
    if container == "list":
        return pa.list_(make_type(rng, depth - 1))
    if container == "map":
        return pa.map_(pa.string(), make_type(rng, depth - 1))
    return rng.choice(list(SCALARS))


def make_value(rng, data_type):
    if rng.random() < 0.15:
        return None
    if pa.types.is_struct(data_type):
        return {field.name: make_value(rng, field.type) for field in data_type}
    if pa.types.is_map(data_type):
        return [(key, make_value(rng, data_type.item_type)) for key in "kl"[: rng.randint(0, 2)]]
    if pa.types.is_list(data_type):
        return [make_value(rng, data_type.value_type) for _ in range(rng.randint(0, 2))]
    return rng.choice(SCALARS[data_type])


def select_fields(rng, data_type):
    """Return `data_type` with a random subset of each struct's fields."""
    if pa.types.is_struct(data_type):
        fields = [field for field in data_type if rng.random() < 0.7] or [data_type[0]]
        return pa.struct({field.name: select_fields(rng, field.type) for field in fields})
    return pa.list_(select_fields(rng, data_type.value_type)) if pa.types.is_list(data_type) else data_type


def iter_structs(delta_type, path=()):
    """Yield the path and the fields of each struct in a type of Delta's JSON schema."""
    if isinstance(delta_type, str):
        return
    if delta_type["type"] == "struct":
        yield path, delta_type["fields"]
        for field in delta_type["fields"]:
            yield from iter_structs(field["type"], (*path, field["name"]))
    elif delta_type["type"] == "array":
        yield from iter_structs(delta_type["elementType"], (*path, "element"))
    else:
        yield from iter_structs(delta_type["valueType"], (*path, "value"))


def remove_null_fields(value):
    """A dataset has no column or field that none of its files has."""
    if isinstance(value, dict):
        return {name: remove_null_fields(item) for name, item in value.items() if item is not None}
    return list(map(remove_null_fields, value)) if isinstance(value, list | tuple) else value


class TableHistory:
    """Creates a Delta table at `path`. Each of `OPERATIONS` commits one random change, if it applies."""

    OPERATIONS = (
        *["append_rows", "delete_rows", "drop_column", "rename_column"] * 2,
        *[
            "overwrite_rows",
            "overwrite_range",
            "update_ids",
            "enable_mapping",
            "compact_files",
            "create_checkpoint",
        ],
        "restore_version",
    )

    def __init__(self, path, rng):
        self.path = path
        self.rng = rng
        self.ids = itertools.count()
        self.column_types = {name: make_type(rng, depth=3) for name in COLUMN_NAMES}
        self.partition_types = {
            f"part{index}": rng.choice(PARTITION_TYPES) for index in range(rng.randint(0, 2))
        }
        mapping_mode = rng.choice(["none", "none", "name", "id"])
        self._write_rows(mode="error", configuration={"delta.columnMapping.mode": mapping_mode})

    def append_rows(self):
        self._write_rows(mode="append", schema_mode="merge")

    def overwrite_rows(self):
        self._write_rows(mode="overwrite", schema_mode="merge" if self._is_mapped() else "overwrite")

    def overwrite_range(self):
        """Replace the schema, but keep the files. Their columns may leave the table, and come back."""
        if not self._is_mapped():
            first_id = next(self.ids)
            predicate = f"id > {first_id} AND id <= {first_id + 4}"
            self._write_rows(mode="overwrite", schema_mode="overwrite", predicate=predicate)

    def delete_rows(self):
        DeltaTable(self.path).delete(f"id % 3 = {self.rng.randrange(3)}")

    def update_ids(self):
        DeltaTable(self.path).update({"id": "id + 1000"}, predicate=f"id % 4 = {self.rng.randrange(4)}")

    def compact_files(self):
        DeltaTable(self.path).optimize.compact()

    def create_checkpoint(self):
        DeltaTable(self.path).create_checkpoint()

    def restore_version(self):
        table = DeltaTable(self.path)
        if table.version():
            table.restore(self.rng.randrange(table.version()))

    def drop_column(self):
        schema = json.loads(DeltaTable(self.path).schema().to_json())
        paths = [
            (*path, field["name"])
            for path, fields in iter_structs(schema)
            for field in fields
            if len(fields) > 1 and field["name"] not in ("id", *self.partition_types)
        ]
        if paths and self._is_mapped():
            DeltaTable(self.path).alter.drop_columns(".".join(self.rng.choice(paths)))

    def rename_column(self):
        schema = json.loads(DeltaTable(self.path).schema().to_json())
        fields = [field for _, fields in iter_structs(schema) for field in fields]
        fields = [field for field in fields if field["name"] not in ("id", *self.partition_types)]
        if fields and self._is_mapped():
            field = self.rng.choice(fields)
            field["name"] = f"renamed{next(self.ids)}"
            self._commit_metadata(schema, {})

    def enable_mapping(self):
        if self._is_mapped():
            return
        schema = json.loads(DeltaTable(self.path).schema().to_json())
        fields = [field for _, fields in iter_structs(schema) for field in fields]
        for field_id, field in enumerate(fields, 1):
            field["metadata"] = {
                "delta.columnMapping.id": field_id,
                "delta.columnMapping.physicalName": field["name"],
            }
        settings = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": str(len(fields))}
        self._commit_metadata(schema, settings, {"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}})

    def _is_mapped(self):
        return DeltaTable(self.path).metadata().configuration["delta.columnMapping.mode"] != "none"

    def _write_rows(self, **options):
        rng = self.rng
        names = [name for name in COLUMN_NAMES if rng.random() < 0.7]
        data_types = {
            name: select_fields(rng, self.column_types[name]) for name in names
        } | self.partition_types
        columns = {
            name: pa.array([make_value(rng, data_type) for _ in range(4)], data_type)
            for name, data_type in data_types.items()
        }
        table = pa.table({"id": list(itertools.islice(self.ids, 4)), **columns})
        write_deltalake(self.path, table, partition_by=list(self.partition_types) or None, **options)

    def _commit_metadata(self, schema, settings, *actions):
        """Commit what Spark can and deltalake cannot."""
        table = DeltaTable(self.path)
        metadata = {
            "id": table.metadata().id,
            "format": {"provider": "parquet", "options": {}},
            "schemaString": json.dumps(schema),
            "partitionColumns": table.metadata().partition_columns,
            "configuration": table.metadata().configuration | settings,
        }
        write_log(self.path, table.version() + 1, *actions, {"metaData": metadata})


@pytest.mark.parametrize("seed", SEEDS)
def test_incremental_ingestion_follows_a_random_history(tmp_path, seed):
    rng = random.Random(seed)
    history = TableHistory(tmp_path / "table", rng)
    column_names = set()
    for operation in ["create_checkpoint", *rng.choices(TableHistory.OPERATIONS, k=STEP_COUNT)]:
        getattr(history, operation)()
        try:
            table = DeltaTable(history.path).to_pyarrow_table(engine="datafusion")
        except pa.ArrowInvalid as error:  # It fails on a file whose struct has none of the table's fields.
            pytest.skip(f"deltalake cannot read the table: {error}")
        column_names |= set(table.column_names)
        # Random rows bring nulls and other lengths, and dropping a field changes its struct's type.
        allow = dict.fromkeys(column_names, ("nulls", "ragged", "type"))
        ingest(history.path, to=tmp_path / "dataset", allow=allow)
        expected_rows = remove_null_fields(table.to_pylist())
        assert format_rows(remove_null_fields(read_rows(tmp_path / "dataset"))) == format_rows(expected_rows)
