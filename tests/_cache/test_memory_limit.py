"""The memory of which `cache=True` takes a share, on copies of what Linux shows."""

import psutil
import pytest

from liveloader._cache.options import memory_limit

V2 = "30 25 0:26 {root} {folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "36 30 0:31 {root} {folder} rw,nosuid shared:15 - cgroup cgroup rw,memory"
OLD, UNLIMITED = "memory.limit_in_bytes", 9223372036854771712


@pytest.mark.parametrize(
    ("groups", "mount", "root", "files"),
    [
        ("0::/", V2, "/", {"memory.max": 5000}),
        ("0::/slurm/job/task", V2, "/", {"slurm/job/memory.max": 5000, "slurm/memory.max": 9000}),
        ("0::/a/b", V2, "/", {"a/b/memory.max": "max", "a/memory.high": 5000, "c/memory.max": 1}),
        ("5:cpu:/x\n4:memory:/job\n0::/x", V1, "/", {OLD: UNLIMITED, f"job/{OLD}": 5000}),
        ("4:memory:/docker/id", V1, "/docker/id", {OLD: 5000}),
        ("4:blkio,memory:/docker/id/job", V1, "/docker/id", {OLD: 9000, f"job/{OLD}": 5000}),
        ("4:memory:/elsewhere", V1, "/docker/id", {OLD: 5000}),
    ],
)
def test_the_lowest_limit_of_the_group_and_those_above(tmp_path, groups, mount, root, files):
    folder = tmp_path / "mounted"
    for name, limit in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{limit}\n")
    (tmp_path / "cgroup").write_text(groups + "\n")
    other = "22 1 8:1 / / rw - ext4 /dev/sda1 rw"
    (tmp_path / "mountinfo").write_text(f"{other}\n{mount.format(root=root, folder=folder)}\n")
    assert memory_limit(tmp_path) == 5000


def test_without_control_groups_it_is_the_machines_memory(tmp_path):
    assert 0 < memory_limit() <= memory_limit(tmp_path) == psutil.virtual_memory().total
