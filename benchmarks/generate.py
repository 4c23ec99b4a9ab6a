"""Raw shards for a workload, from seeds."""

import gzip
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import zstandard

from benchmarks.content import CONTENT
from benchmarks.shards import write_tar
from benchmarks.workloads import SEED_COUNT, WORKLOADS

ROW_GROUP_BYTES = 8 << 20


def generate_shards(name: str, scale: float, directory: Path) -> None:
    """Write the shards of the workload `name` to `directory`, with `scale` times its rows."""
    directory.mkdir(parents=True, exist_ok=True)
    workload = WORKLOADS[name]
    row_count = workload.count_rows_per_shard(scale)
    shard_count = workload.count_shards(scale)

    def write_shards(seed: int) -> None:
        rng = np.random.default_rng(seed)
        content = CONTENT[name](rng, row_count)
        for shard_index in range(seed, shard_count, SEED_COUNT):
            ids = shard_index * row_count + np.arange(row_count)
            classes = workload.get_classes(ids, scale)
            columns = {"id": ids, "__key__": ids, "label": classes, "cls": classes, **content}
            if name == "crawl":
                columns["text"] = _add_duplicates(rng, ids, content["text"])
            table = pa.table({column: columns[column] for column in workload.columns})
            WRITERS[workload.suffix](table, directory / f"part-{shard_index:04}.{workload.suffix}")

    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        list(pool.map(write_shards, range(min(SEED_COUNT, shard_count))))


def _add_duplicates(rng: np.random.Generator, ids: np.ndarray, texts: pa.Array) -> pa.Array:
    """Return texts of which every tenth equals an earlier one, and the others are distinct."""
    originals = np.where(ids % 10 == 9, rng.integers(ids // 10 + 1) * 10, ids)
    return pc.binary_join_element_wise(
        texts.take(originals % len(ids)), pa.array(originals).cast("string"), " "
    )


def _write_jsonl(table: pa.Table, path: Path) -> None:
    lines = msgspec.json.Encoder().encode_lines(table.to_pylist())
    path.write_bytes(gzip.compress(lines, 6) if path.suffix == ".gz" else zstandard.compress(lines))


def _write_tar(table: pa.Table, path: Path) -> None:
    members = (
        (f"{row['__key__']:09}.{field}", value if isinstance(value, bytes) else b"%d" % value)
        for row in table.to_pylist()
        for field, value in row.items()
        if field != "__key__"
    )
    write_tar(path, members)


def _write_parquet(table: pa.Table, path: Path) -> None:
    pq.write_table(table, path, row_group_size=max(1, len(table) * ROW_GROUP_BYTES // table.nbytes))


def _write_directory(table: pa.Table, path: Path) -> None:
    path.mkdir()
    for row in table.to_pylist():
        (path / f"{row['__key__']:09}.jpg").write_bytes(row["jpg"])


WRITERS = {
    "csv": pyarrow.csv.write_csv,
    "files": _write_directory,
    "jsonl.gz": _write_jsonl,
    "jsonl.zst": _write_jsonl,
    "tar": _write_tar,
    "parquet": _write_parquet,
}
