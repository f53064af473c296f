"""Where an arena's file lives, and how other processes find it."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
import weakref
from collections.abc import Iterator

from .._util.libc import has_memory_files, memory_file
from .arena import VERSION, Arena, new_header

_SUFFIX = ".samples"
_in_memory: weakref.WeakValueDictionary[str, Arena] = weakref.WeakValueDictionary()
"""This process's arenas. Its loaders share each, so that a link lasts as long as any of them."""


class DiskBackend:
    """A folder of arenas with one budget. A process holds a shared lock on each that it uses."""

    def __init__(self, parent: str, budget: int) -> None:
        self.path, self.budget = os.path.join(parent, f"samples-v{VERSION}"), budget

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against threads and processes. A process that dies releases the lock."""
        import fcntl

        os.makedirs(self.path, 0o700, exist_ok=True)
        descriptor = os.open(os.path.join(self.path, "lock"), os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile would keep it
            os.close(descriptor)

    def open(self, name: str, held: Arena | None) -> Arena:
        """Open the arena `name`, under the lock. `held` is the one that this process had so far."""
        import fcntl

        path = os.path.join(self.path, name + _SUFFIX)
        arena = Arena(os.open(path, os.O_CREAT | os.O_RDWR, 0o600), in_memory=False)
        if not self._is_reusable(arena):
            os.unlink(path)
            descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
            arena = self._create(descriptor, new_header(self.budget)[1], in_memory=False)
        fcntl.flock(arena.descriptor, fcntl.LOCK_SH)
        os.utime(path)
        return arena

    def _create(self, descriptor: int, size: int, *, in_memory: bool) -> Arena:
        try:
            os.ftruncate(descriptor, size)
            os.pwrite(descriptor, new_header(self.budget)[0], 0)
        except OSError:
            os.close(descriptor)
            raise
        return Arena(descriptor, in_memory=in_memory)

    def _is_reusable(self, arena: Arena) -> bool:
        # Starting again is the only way to win back the room of stale entries.
        header = arena.header()
        is_too_large = header is not None and header.entries and header.end > self.budget
        return header is not None and 4 * header.retired <= self.budget and not is_too_large

    def make_room(self, arena: Arena, end: int, size: int) -> bool:
        """Delete unused arenas, oldest first, under the lock, and return whether `size` fits."""
        import fcntl

        with os.scandir(self.path) as entries:
            found = [
                (entry.stat(), entry.path) for entry in entries if entry.name.endswith(_SUFFIX)
            ]
        own = os.fstat(arena.descriptor)
        others = [each for each in found if not os.path.samestat(each[0], own)]
        excess = end + size + sum(status.st_size for status, _ in others) - self.budget
        for status, path in sorted(others, key=lambda each: each[0].st_mtime):
            if excess <= 0 or end + size > self.budget:
                break
            with contextlib.suppress(OSError), open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)
                excess -= status.st_size
        return excess <= 0


class MemfdBackend(DiskBackend):
    """Arenas in nameless files, which need no /dev/shm and go with their last process.

    Others reach it by a link, in a private folder, to the descriptor of one that holds it.
    """

    def open(self, name: str, held: Arena | None) -> Arena:
        title = f"liveloader-{name}-{self.budget}-"
        link = os.path.join(self.path, title)
        held, published = _in_memory.get(link, held), None
        with contextlib.suppress(OSError):
            if os.readlink(os.readlink(link)).startswith(f"/memfd:{title}"):
                published = os.stat(link)
                if held is None or not os.path.samestat(published, os.fstat(held.descriptor)):
                    held = Arena(os.open(link, os.O_RDWR), in_memory=True)
        if held is None or not self._is_reusable(held):
            size = max(self.budget, new_header(self.budget)[1])
            held, published = self._create(memory_file(title), size, in_memory=True), None
        if published is None:
            target = f"/proc/{os.getpid()}/fd/{held.descriptor}"
            with contextlib.suppress(FileNotFoundError):
                os.unlink(link)
            os.symlink(target, link)
            weakref.finalize(held, _unlink_own, link, target, os.getpid())
        _in_memory[link] = held
        return held

    def make_room(self, arena: Arena, end: int, size: int) -> bool:
        return end + size <= min(self.budget, os.fstat(arena.descriptor).st_size)


def _unlink_own(link: str, target: str, process: int) -> None:
    with contextlib.suppress(OSError):
        if process == os.getpid() and os.readlink(link) == target:
            os.unlink(link)


def backend_for(folder: str | None, budget: int) -> DiskBackend:
    if folder is not None:
        return DiskBackend(folder, budget)
    private = os.path.join(tempfile.gettempdir(), f"liveloader-{os.getuid()}")
    os.makedirs(private, 0o700, exist_ok=True)
    status = os.lstat(private)
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise PermissionError(f"{private} is not a folder of yours alone")
    return (MemfdBackend if has_memory_files() else DiskBackend)(private, budget)
