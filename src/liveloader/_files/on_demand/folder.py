"""A cache folder that the processes of a machine share, and that never passes its size limit.

    lock                 held for every change; it contains an upper bound on the bytes in use
    pressure             touched by a process that waits for room, after it has asked for blocks
    NAME.block           the cached files, as are NAME.summary
    users/ID-LIMIT/      a folder for each process, which anyone deletes once the process has died
        alive            locked for as long as the process lives; it holds the bytes it has reserved
        NAME.block.pin   empty files that say what the process reads, will read or is making
        NAME.block.asked another process's request to unpin a block
        NAME.block.part  files being written, within its reservation

The locks are POSIX record locks, which a forked child does not inherit and a killed process loses.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import errno
import io
import os
import shutil
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, Literal, NamedTuple

from ..._util.sizes import spell_size
from ..daemons import in_daemon
from ..staging import Busy, private

if sys.platform != "win32":
    import fcntl

FOLDER = "blocks-v1"
UNLIMITED_FOLDER = "blocks-v1-unlimited"
"""For datasets without a limit, which would lift that of all others if they joined."""
BLOCK, SUMMARY = ".block", ".summary"
POLL_SECONDS = 0.005
Mark = Literal[".pin", ".ahead", ".claim"]
"""What a process says of a file: that it is mapped, is needed soon, or is being made."""
_ASKED = ".asked"
_WIDTH = 16
"""The characters of a number in `lock` or `alive`. The limit leaves room for them."""
_GRACE_SECONDS = 0.25
"""How long a read waits for pins to be released before it evicts what was fetched ahead."""
_PATIENCE_SECONDS = 120.0
_MANY_FILES = 256


class TooLittleReserved(Busy):
    """A file has outgrown its reservation while the folder is full. `args` has the size to ask."""


class _User(NamedTuple):
    path: str
    limit: int
    reserved: int
    marks: list[str]


class BoundedFolder:
    """This process's share in a cache folder. The largest limit of the live processes holds."""

    def __init__(self, path: str, limit: int) -> None:
        self.path, self.limit = path, limit
        self._users = os.path.join(path, "users")
        self._own = os.path.join(self._users, f"{uuid.uuid4().hex}-{limit}")
        self._mutex = _mutexes.setdefault(path, threading.RLock())
        self._marks = collections.Counter[str]()
        self._reserved, self._alive, self._ledger = 0, -1, -1
        self.is_closing = False
        self.outgrown: dict[str, int] = {}
        """The room to ask for the files that needed more than was reserved, by name."""

    @staticmethod
    def at(path: str, limit: int) -> BoundedFolder:
        """Return this process's one share for a real path and a limit."""
        key = path, limit
        return _folders.get(key) or _folders.setdefault(key, BoundedFolder(*key))

    def uninterrupted(self, change: Callable[[], None]) -> None:
        """Make a change whole. Ctrl-C ends only the wait for it, and so leaks no claim or pin."""
        if threading.current_thread() is threading.main_thread() and not self.is_closing:
            in_daemon(change, "liveloader-fetch").result()
        else:
            change()

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def mark(self, names: Iterable[str], mark: Mark) -> None:
        marks = [name + mark for name in names]
        with self._mutex:
            # If the folder is being deleted, the marks are written when it is made again.
            with contextlib.suppress(FileNotFoundError), self._locked():
                for each in marks:
                    _touch(os.path.join(self._own, each))
            self._marks.update(marks)

    def unmark(self, names: Iterable[str], mark: Mark) -> None:
        with self._mutex:
            for name in names:
                self._marks[name + mark] -= 1
                if self._marks[name + mark] <= 0:
                    del self._marks[name + mark]
                    _remove(os.path.join(self._own, name + mark))
                    with contextlib.suppress(OSError):  # eviction goes by the time of last use
                        os.utime(self.file(name))

    def discard(self, name: str) -> None:
        _remove(self.file(name))

    def pressure(self) -> int:
        """Return a number that changes while any process waits for room."""
        try:
            return os.stat(self.file("pressure")).st_mtime_ns
        except OSError:
            return 0

    def asked_to_unpin(self) -> set[str]:
        """Return the files that another reader would evict if this process unpinned them."""
        asked = set()
        with self._mutex, contextlib.suppress(FileNotFoundError):
            for mark in os.listdir(self._own):
                if mark.endswith(_ASKED):
                    _remove(os.path.join(self._own, mark))  # it is asked again if need be
                    asked.add(mark.removesuffix(_ASKED))
        return asked

    def try_claim(self, name: str, size: int) -> Reservation | None:
        """Reserve `size` bytes to make a file, unless it is there or being made. Never wait.

        Raises:
            Busy: There is no room without evicting what a process reads or will read.
        """
        with self._locked():
            if os.path.exists(self.file(name)) or self._is_claimed(name):
                return None
            return self._claim(name, size, evicts_ahead=False)

    def claim(self, name: str, size: int) -> Reservation | None:
        """Reserve `size` bytes to make a file, waiting for room. Return None once it is there."""
        began = full_since = time.monotonic()
        while True:
            with self._locked(), contextlib.suppress(Busy):
                if os.path.exists(self.file(name)):
                    return None
                # A process that is suspended would keep its claim for ever.
                if (now := time.monotonic()) - began < _PATIENCE_SECONDS and self._is_claimed(name):
                    full_since = now
                else:
                    return self._claim(name, size, evicts_ahead=now - full_since > _GRACE_SECONDS)
            if now - full_since > _PATIENCE_SECONDS:
                raise OSError(
                    errno.ENOSPC,
                    f"Other readers have kept {self.path} full for {_PATIENCE_SECONDS:.0f} s. "
                    f"Raise cache_size from {spell_size(self.limit)}, or use another cache_dir.",
                )
            time.sleep(POLL_SECONDS * (1 + min(10, now - began)))

    def _claim(self, name: str, size: int, *, evicts_ahead: bool) -> Reservation:
        self._reserve(size, evicts_ahead=evicts_ahead)
        try:
            self.mark([name], ".claim")
        except BaseException:
            self.finish(name, size, None)
            raise
        return Reservation(self, name, os.path.join(self._own, name), size)

    def _is_claimed(self, name: str) -> bool:
        return any(
            os.path.exists(os.path.join(user.path, name + ".claim"))
            and self._reserved_by(user.path) is not None
            for user in list(os.scandir(self._users))
        )

    def extend(self, size: int) -> None:
        """Reserve `size` more bytes at once, or raise `Busy`."""
        with self._locked():
            self._reserve(size, evicts_ahead=False)

    def finish(self, name: str, reserved: int, part: str | None) -> None:
        """End a reservation, putting the file `part` in place if there is one."""
        with self._mutex:
            others = self._reserved - reserved
            try:
                with self._locked():
                    used, size = self._used(), 0
                    if part is not None:
                        size = os.path.getsize(part)
                        os.replace(part, self.file(name))
                    self._reserved = others
                    self._account(None if used is None else used - reserved + size)
            finally:
                self._reserved = others
                if part is not None:
                    _remove(part)
                self.unmark([name], ".claim")

    def _reserve(self, size: int, *, evicts_ahead: bool) -> None:
        if (used := self._used()) is None or used + size > self.limit:
            used, limit = self._evict(size, evicts_ahead)
            if used + size > limit:
                self._account(used)
                raise Busy
        self._reserved += size
        self._account(used + size)

    def _used(self) -> int | None:
        """Return at least the bytes in use or reserved, or None if they must be counted."""
        return _number_in(self._ledger)

    def _account(self, used: int | None) -> None:
        if used is not None:
            _put_number(self._ledger, used)
        _put_number(self._alive, self._reserved)

    def _evict(self, size: int, evicts_ahead: bool) -> tuple[int, int]:
        """Make room for `size` bytes if possible. Return the bytes then in use, and the limit."""
        users = list(self._live_users())
        marks = {mark for user in users for mark in user.marks}
        limit = max(user.limit for user in users)
        used, evictable = _WIDTH + sum(user.reserved + _WIDTH for user in users), []
        for entry in os.scandir(self.path):
            if entry.name.endswith((BLOCK, SUMMARY)):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    used += status.st_size
                    # Of those that are needed soon, the latest fetched is needed last.
                    is_ahead = entry.name + ".ahead" in marks
                    tier = 2 if is_ahead else int(entry.name.endswith(SUMMARY))
                    age = -status.st_mtime_ns if is_ahead else status.st_mtime_ns
                    if entry.name + ".pin" not in marks and (evicts_ahead or not is_ahead):
                        evictable.append((tier, age, status.st_size, entry.path))
        if size and used + size - sum(each[2] for each in evictable) > limit:
            self._ask_to_unpin(users, set() if evicts_ahead else marks)
            return used, limit
        # Listing a large folder is slow, so room is made for the next files as well.
        slack = limit // 20 if len(evictable) > _MANY_FILES and used + size > limit else 0
        for tier, _, freed, path in sorted(evictable):
            if used + size + (0 if tier else slack) <= limit:
                break
            _remove(path)
            used -= freed
        return used, limit

    def _ask_to_unpin(self, users: list[_User], spared: set[str]) -> None:
        for user in users:
            for name in (mark.removesuffix(".pin") for mark in user.marks if mark.endswith(".pin")):
                if name + ".ahead" not in spared and name + _ASKED not in user.marks:
                    _touch(os.path.join(user.path, name + _ASKED))
        _touch(self.file("pressure"))

    def _live_users(self) -> Iterator[_User]:
        for user in list(os.scandir(self._users)):
            if (reserved := self._reserved_by(user.path)) is None:
                shutil.rmtree(user.path, ignore_errors=True)
            else:
                yield _User(
                    user.path, int(user.name.partition("-")[2]), reserved, os.listdir(user.path)
                )

    def _reserved_by(self, user: str) -> int | None:
        """Return the bytes that a process has reserved, or None if it has died."""
        # Closing any descriptor of a file would release this process's own lock on it.
        for own in list(_folders.values()):
            if own._own == user:
                return own._reserved
        try:
            with open(os.path.join(user, "alive"), "r+b") as alive:
                try:
                    fcntl.lockf(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except (BlockingIOError, PermissionError):
                    return _number_in(alive.fileno()) or 0
        except (FileNotFoundError, NotADirectoryError):
            pass
        return None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._mutex:
            if self._ledger >= 0:
                yield
                return
            # The folder may be deleted at any time.
            if is_new := not os.path.exists(os.path.join(self._own, "alive")):
                os.makedirs(self.path, 0o700, exist_ok=True)
            ledger = private(self.file("lock"), os.O_RDWR | os.O_CREAT)
            try:
                fcntl.lockf(ledger, fcntl.LOCK_EX)
                self._ledger = ledger
                if is_new:
                    self._join()
                yield
            finally:
                self._ledger = -1
                os.close(ledger)

    def _join(self) -> None:
        os.ftruncate(self._ledger, 0)
        os.makedirs(self._own, 0o700, exist_ok=True)
        earlier, self._alive = (
            self._alive,
            private(os.path.join(self._own, "alive"), os.O_RDWR | os.O_CREAT),
        )
        if earlier >= 0:
            os.close(earlier)
        fcntl.lockf(self._alive, fcntl.LOCK_EX)
        for mark in self._marks:
            _touch(os.path.join(self._own, mark))
        # This also clears up after killed processes, and after a run with a larger limit.
        self._account(self._evict(0, False)[0])

    def close(self) -> None:
        """Stop the threads that write, so that none is within a library as Python exits."""
        self.is_closing, deadline = True, time.monotonic() + 5
        while self._reserved and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)


class Reservation:
    """Room for making one file of the cache, with the temporary files that this takes."""

    def __init__(self, folder: BoundedFolder, name: str, prefix: str, size: int) -> None:
        self._folder, self._name, self._size, self._written = folder, name, size, 0
        self.prefix = prefix
        """The start of each temporary file's path."""
        self._part: str | None = None

    def create(self, path: str) -> IO[bytes]:
        """Open a temporary file, whose writes fail before they would pass the folder's limit."""
        return io.BufferedWriter(_CountedFile(path, self))

    @contextlib.contextmanager
    def result(self) -> Iterator[IO[bytes]]:
        """Yield the file to write, which is put in place if the reservation ends without error."""
        self._part = f"{self.prefix}.part"
        with self.create(self._part) as stream:
            yield stream

    def spend(self, size: int) -> None:
        if self._folder.is_closing and threading.current_thread().daemon:
            raise Busy
        if (needed := self._written + size) > self._size:
            more = max(needed - self._size, self._size // 8)
            try:
                self._folder.extend(more)
            except Busy:
                # Waiting here, with room held, could leave all writers waiting for each other.
                raise TooLittleReserved(needed) from None
            self._size += more
        self._written = needed

    def __enter__(self) -> Reservation:
        return self

    def __exit__(self, kind: Any, *rest: Any) -> None:
        if kind is not None and self._part is not None:
            _remove(self._part)
        self._folder.finish(self._name, self._size, self._part if kind is None else None)


class _CountedFile(io.FileIO):
    def __init__(self, path: str, reservation: Reservation) -> None:
        super().__init__(path, "wb", opener=private)
        self._reservation, self._end = reservation, 0
        _writing.add(self)

    def write(self, data: Any) -> int:
        if (end := self.tell() + memoryview(data).nbytes) > self._end:
            self._reservation.spend(end - self._end)
            self._end = end
        return super().write(data)


def _number_in(descriptor: int) -> int | None:
    text = os.pread(descriptor, _WIDTH, 0)
    return int(text) if len(text) == _WIDTH and text.isdigit() else None


def _put_number(descriptor: int, number: int) -> None:
    os.pwrite(descriptor, b"%0*d" % (_WIDTH, number), 0)


def _touch(path: str) -> None:
    os.close(private(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC))


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


_folders: dict[tuple[str, int], BoundedFolder] = {}
_mutexes: dict[str, threading.RLock] = {}
"""By path, since a record lock does not keep the threads of one process apart."""
_writing: weakref.WeakSet[_CountedFile] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for folder in list(_folders.values()):
        folder.close()


def _forget_all() -> None:
    _folders.clear()
    _mutexes.clear()
    # A descriptor in a child would keep a file on the disk, uncounted, after it is deleted.
    for file in list(_writing):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
