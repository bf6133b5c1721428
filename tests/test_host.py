import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.systems import needs_proc
from tilert import host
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
        (
            {
                "proc/self/cgroup": "5:cpuset:/\nnot a group\n4:cpuacct,cpu:/\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            2,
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
        ("0::/a", {f"{V2}.max": "max", f"{V2}.high": "500", f"{V2}.current": "100"}, 400),
        ("0::/a", {f"{V2}.max": "300", f"{V2}.high": "500", f"{V2}.current": "100"}, 200),
        ("0::/a", {f"{V2}.max": "300", f"{V2}.stat": "\nodd\nactive_file 50"}, 300),
        ("3:blkio,memory:/", {"sys/fs/cgroup/memory,blkio/memory.limit_in_bytes": "70"}, 70),
        (
            "3:memory:/task/1",
            {
                f"{V1}.limit_in_bytes": str(2**63),
                f"{V1}.usage_in_bytes": "200",
                f"{V1}.stat": "hierarchical_memory_limit 900",
            },
            700,
        ),
    ],
)
def test_available_memory_follows_the_cgroup_limit(group, files, free, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10_000))
    assert available_memory(fake_root(tmp_path, {"proc/self/cgroup": group, **files})) == free


@pytest.mark.parametrize(
    ("group", "mount", "file"),
    [
        ("0::/a", "/ /sys/fs/cgroup/unified rw - cgroup2 none rw", "sys/fs/cgroup/unified/a"),
        ("0::/a:b", r"/ /my\040groups rw shared:4 - cgroup2 none rw", "my groups/a:b"),
        ("0::/docker/1/job", "/docker/1 /groups ro - cgroup2 none rw", "groups/job"),
        ("2:memory:/docker/1/job", "/docker/1 /cg/m ro - cgroup none rw,memory", "cg/m/job"),
        ("2:memory:/elsewhere", "/docker/1 /cg/m ro - cgroup none rw,memory", "cg/m"),
    ],
)
@needs_proc
def test_a_cgroup_is_found_wherever_it_is_mounted(group, mount, file, tmp_path):
    files = {
        "proc/self/cgroup": f"{group}\n",
        "proc/self/mountinfo": f"20 1 8:1 / / rw - ext4 /dev/sda rw\n21 20 0:9 {mount}\n",
        f"{file}/memory.{'max' if group.startswith('0') else 'limit_in_bytes'}": "123\n",
    }
    assert available_memory(fake_root(tmp_path, files)) == 123


@needs_proc
def test_a_temporary_folder_in_memory_is_passed_over_even_with_a_space_in_its_name(
    tmp_path, monkeypatch
):
    (folder := tmp_path.resolve() / "in memory").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    escaped = str(folder).replace(" ", r"\040")
    for kind, is_taken in ("ext4", True), ("tmpfs", False):
        table = {Path("/proc/self/mountinfo"): f"21 20 0:9 / {escaped} rw - {kind} none rw\n"}
        monkeypatch.setattr(host, "_text", table.get)
        assert (host.disk_backed_folder() == folder) == is_taken
