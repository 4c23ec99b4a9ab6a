"""The core count under the CPU quotas of control groups."""

import os

import pytest

from shardmill.processes import cgroups
from tests.support.shards import write_bytes

V1_MEMBERSHIP = "4:memory:/job\n3:cpu,cpuacct:/job"
V1_PERIOD = {"cpu,cpuacct/job/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected_count"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        (V1_MEMBERSHIP, V1_PERIOD | {"cpu,cpuacct/job/cpu.cfs_quota_us": "400000"}, 4),
        (V1_MEMBERSHIP, V1_PERIOD | {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_core_count_is_the_lowest_quota_or_the_affinity(
    tmp_path, monkeypatch, membership, files, expected_count
):
    for name, text in (files | {"cgroup": membership}).items():
        write_bytes(tmp_path / name, f"{text}\n".encode())
    monkeypatch.setattr(cgroups, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert cgroups.count_usable_cores() == expected_count
