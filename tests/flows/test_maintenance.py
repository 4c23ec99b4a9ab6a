"""The maintenance flows, called directly."""

import pytest

from shardmill.errors import CorruptionError
from shardmill.flows import gc, ingest, verify
from tests.support.ingestion import read_ids
from tests.support.versions import backdate_files


def test_verify_fails_until_repair_and_gc_deletes_damaged_chunk(api, parameters, tmp_path):
    ingest(**parameters)
    (chunk,) = (tmp_path / "data/chunks").iterdir()
    chunk.write_bytes(b"junk")
    with pytest.raises(CorruptionError):
        verify(parameters["dataset"], scheduler=parameters["scheduler"])
    assert chunk.name in api.read_artifacts(api.find_last_run(parameters["dataset"]))["markdown"]
    assert verify(parameters["dataset"], scheduler=parameters["scheduler"], repair=True).repair.version == 2
    assert gc(parameters["dataset"]).files == []
    backdate_files(parameters["dataset"], days=31)
    assert f"chunks/{chunk.name}" in gc(parameters["dataset"]).files
    assert read_ids(parameters["dataset"]) == [0, 1]
