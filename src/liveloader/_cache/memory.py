"""Finding how much memory this process may use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_LIMIT_FILES = {"cgroup2": ("memory.max", "memory.high"), "cgroup": ("memory.limit_in_bytes",)}


def memory_limit(process: Path = Path("/proc/self")) -> int:
    """Return the machine's memory, or the lowest limit on the process's control groups.

    A container's limit is on the root that it sees. Slurm and systemd put theirs on a nested group.
    """
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):  # not Linux
        for file in _limit_files(process):
            with contextlib.suppress(OSError, ValueError):  # it is absent, or says "max"
                limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(process: Path) -> Iterator[Path]:
    groups = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in os.fsdecode((process / "mountinfo").read_bytes()).split("\n"):
        mount, _, system = line.partition(" - ")
        if (kind := system.partition(" ")[0]) in groups:
            # A mount may show only a part of the hierarchy, from `root` down.
            root, folder = mount.split(" ")[3:5]
            group = groups[kind]
            inside = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            for level in (inside, *inside.parents):
                yield from (Path(folder, level, name) for name in _LIMIT_FILES[kind])
