"""Generic fsspec file systems, such as SFTP on a loopback server."""

import os
import socket
import threading
from contextlib import suppress
from functools import partial

import paramiko
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.implementations.sftp import SFTPFileSystem

from shardmill.errors import DatasetError, StorageError
from shardmill.storage.store import Store
from tests.support.ingestion import read_ids, write_ids
from tests.support.shards import write_parquet

pytestmark = pytest.mark.integration

SSH_OPTIONS = {"allow_agent": False, "look_for_keys": False}
if "host_key_policy" in SFTPFileSystem.__init__.__doc__:  # An older fsspec adds host keys by default.
    SSH_OPTIONS["host_key_policy"] = "auto_add"


class PasswordAuthenticator(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if password == "HUSH" else paramiko.AUTH_FAILED

    def check_channel_request(self, channel_type, channel_id):
        return paramiko.OPEN_SUCCEEDED


class LocalFileServer(paramiko.SFTPServerInterface):
    def stat(self, path):
        exists = os.path.exists(path)
        return paramiko.SFTPAttributes.from_stat(os.stat(path)) if exists else paramiko.SFTP_NO_SUCH_FILE

    def lstat(self, path):
        exists = os.path.lexists(path)
        return paramiko.SFTPAttributes.from_stat(os.lstat(path)) if exists else paramiko.SFTP_NO_SUCH_FILE

    def canonicalize(self, path):
        return os.path.realpath(path)

    def list_folder(self, path):
        if not os.path.isdir(path):
            return paramiko.SFTP_NO_SUCH_FILE
        return [
            paramiko.SFTPAttributes.from_stat(os.lstat(f"{path}/{name}"), name) for name in os.listdir(path)
        ]

    def open(self, path, flags, attributes):
        handle = paramiko.SFTPHandle(flags)
        handle.readfile = open(path, "rb")  # noqa: SIM115
        return handle


@pytest.fixture
def sftp():
    """The URL of a server for the local file system, and the list of its connections."""
    key = paramiko.ECDSAKey.generate()
    transports = []

    def accept_connections():
        with suppress(OSError):
            while True:
                transport = paramiko.Transport(listener.accept()[0])
                transports.append(transport)
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, LocalFileServer)
                transport.start_server(server=PasswordAuthenticator())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=accept_connections)
        thread.start()
        yield f"sftp://me:HUSH@127.0.0.1:{listener.getsockname()[1]}", transports
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()
    for transport in transports:
        transport.close()


def test_sftp_directories_patterns_and_links_are_read_over_one_connection(ingest, sftp, tmp_path):
    server_url, transports = sftp
    dataset = tmp_path / "out"
    for row_id in range(12):
        write_ids(tmp_path / f"raw/{row_id:02}.jsonl", [row_id])
    write_parquet(tmp_path / "elsewhere/a.parquet", {"id": [12]})
    (tmp_path / "raw/linked").symlink_to(tmp_path / "elsewhere")
    first_report = ingest(f"{server_url}{tmp_path}/raw/*.jsonl", to=dataset, options=SSH_OPTIONS)
    assert len(transports) == 1
    transports[0].close()
    second_report = ingest(f"{server_url}{tmp_path}/raw", to=dataset, options=SSH_OPTIONS)
    assert (read_ids(dataset), second_report.shards_converted) == (list(range(13)), 1)
    assert "HUSH" not in repr([first_report, second_report])


def test_sftp_links_behave_like_local_links(ingest, sftp, tmp_path):
    raw = tmp_path / "raw"
    dataset = tmp_path / "out"
    run_ingest = partial(ingest, f"{sftp[0]}{raw}", to=dataset, options=SSH_OPTIONS, prune=True)
    write_ids(raw / "z/a.jsonl", [1])
    run_ingest()
    for name, target in {
        "self": ".",
        "z/up": "..",
        "again": "z",
        "notes.md": "gone",
        "b.jsonl": "gone",
    }.items():
        (raw / name).symlink_to(target)
    [cause] = run_ingest(max_rejected_shards=1).rejected_shards.values()
    assert read_ids(dataset) == [1]
    assert "link to a file that does not exist" in cause
    (raw / "more").symlink_to("unmounted")
    with pytest.raises(StorageError, match="more is a link to a directory or file that does not exist"):
        run_ingest()


def test_storage_without_atomic_create_cannot_hold_a_dataset(ingest, tmp_path):
    with pytest.raises(DatasetError, match='no atomic "write if absent"'):
        ingest(write_ids(tmp_path / "a.jsonl", [1]), to=f"memory://{tmp_path.name}")
    assert Store(f"memory://{tmp_path.name}").list() == {}


def test_programming_error_propagates_without_retries(monkeypatch):
    calls = []

    def raise_key_error(*arguments, **options):
        calls.append(options)
        raise KeyError("bug")

    monkeypatch.setattr(MemoryFileSystem, "cat_file", raise_key_error)
    with pytest.raises(KeyError, match="bug"):
        Store("memory://data").read("file")
    assert len(calls) == 1
