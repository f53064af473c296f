"""The `cache=` option, and its size: as given, or a share of the memory that may be used."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from .._util.sizes import parse_size

_LIMIT_FILES = {"cgroup2": ("memory.max", "memory.high"), "cgroup": ("memory.limit_in_bytes",)}


@dataclass(frozen=True, init=False)
class Cache:
    """The place and the size of a loader's cache for the deterministic prefix of its pipeline.

    Args:
        size: The budget: bytes, or a text such as "8GB" or "512MiB".
        dir: A folder, which outlasts the process. By default the cache is in memory.
    """

    size: int
    dir: str | None

    def __init__(self, size: int | str, dir: str | os.PathLike[str] | None = None) -> None:
        _check_platform()
        if not isinstance(dir, str | os.PathLike | None):
            raise TypeError(f"dir should be a path or None, but got {dir!r}")
        folder = None if dir is None else os.path.abspath(os.path.expanduser(dir))
        vars(self).update(size=_bytes(size), dir=folder)


def _check_platform() -> None:
    if sys.platform == "win32":
        raise NotImplementedError("cache= needs Linux or macOS")


def as_cache(given: Any) -> Cache | None:
    if given is None or given is False:
        return None
    _check_platform()
    size = memory_limit() // 4 if given is True else given
    return given if isinstance(given, Cache) else Cache(size)


def _bytes(size: Any) -> int:
    if (parsed := parse_size(size)) is None:
        raise ValueError(
            f'The size of a cache should be bytes or a text such as "8GB", but got {size!r}. '
            'For a folder, pass Cache("8GB", dir=...).'
        )
    return parsed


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
