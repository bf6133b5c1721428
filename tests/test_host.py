import os
from types import SimpleNamespace

import pytest

from tilert.host import available_memory, usable_cores


def fake_root(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, 64),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "250000 100000\n"}, 3),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/docker/1\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            1,
        ),
    ],
)
def test_usable_cores_follow_the_cgroup_quota(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert usable_cores(fake_root(tmp_path, files)) == cores


V1, V2 = "sys/fs/cgroup/memory/memory", "sys/fs/cgroup/a/memory"


@pytest.mark.parametrize(
    ("group", "files", "free"),
    [
        ("", {}, 10_000),
        ("0::/a", {f"{V2}.max": "max", f"{V2}.current": "300"}, 10_000),
        ("0::/a/b", {f"{V2}.max": "1000", f"{V2}.current": "300"}, 700),
        ("0::/a", {f"{V2}.max": "1000", f"{V2}.current": "1200"}, 0),
        (
            "0::/a",
            {f"{V2}.max": "1000", f"{V2}.current": "900", f"{V2}.stat": "anon 5\ninactive_file 50"},
            150,
        ),
        ("3:memory:/docker/1", {f"{V1}.limit_in_bytes": "800", f"{V1}.usage_in_bytes": "200"}, 600),
        (
            "3:memory:/",
            {
                f"{V1}.limit_in_bytes": "800",
                f"{V1}.usage_in_bytes": "200",
                f"{V1}.stat": "inactive_file 0\ntotal_inactive_file 50",
            },
            650,
        ),
        ("3:memory:/", {f"{V1}.limit_in_bytes": str(2**63), f"{V1}.usage_in_bytes": "9"}, 10_000),
    ],
)
def test_available_memory_follows_the_cgroup_limit(group, files, free, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10_000))
    assert available_memory(fake_root(tmp_path, {"proc/self/cgroup": group, **files})) == free
