"""Messages, and the file descriptors that go with them, over a socket."""

from __future__ import annotations

import array
import contextlib
import errno
import pickle
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

PASSES_FILES = hasattr(socket, "SCM_RIGHTS")
MAX_FILES = 16
"""The most file descriptors that one message may carry."""
_LENGTH = struct.Struct("Q")
_CHUNK = 64 << 10
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))
_FILES_SPACE = socket.CMSG_SPACE(MAX_FILES * 4) if PASSES_FILES else 0


class Channel:
    """One end of a connection. On a non-blocking socket, unsent bytes wait for `flush`.

    The parent's end never blocks, so the two ends cannot wait for each other.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.files: deque[int] = deque()
        """The descriptors received, each no later than its message."""
        self.unsent: deque[memoryview] = deque()
        self._received = bytearray()
        self._sending = threading.RLock()

    def send(self, message: object, files: Sequence[int] = ()) -> None:
        """Send a message, or raise `OSError` if the peer is gone. `files` need a blocking end."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        frame = memoryview(_LENGTH.pack(len(body)) + body)
        if files:
            frame = frame[self._send_files(frame[:1], files) :]
        self.unsent.append(frame)
        self.flush()

    def _send_files(self, data: memoryview, files: Sequence[int]) -> int:
        while True:
            try:
                return socket.send_fds(self.socket, [data], files)
            except OSError as error:
                # macOS does not wait for room when descriptors are attached.
                if error.errno not in (errno.EMSGSIZE, errno.ENOBUFS):
                    raise
                time.sleep(0.001)

    def flush(self, timeout: float = 0) -> None:
        if timeout and hasattr(select, "poll"):
            poll = select.poll()
            poll.register(self.socket, select.POLLOUT)
            poll.poll(timeout * 1000)
        with self._sending:
            try:
                while self.unsent:
                    sent = self.socket.send(self.unsent[0], _NO_SIGNAL)
                    if sent == len(self.unsent[0]):
                        self.unsent.popleft()
                    else:
                        self.unsent[0] = self.unsent[0][sent:]
            except BlockingIOError:
                pass

    def receive(self) -> list[Any]:
        """Return the messages that one read completes, or raise `EOFError` if the peer is gone."""
        try:
            data = self._read()
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        received, messages = self._received, []
        received += data
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            messages.append(pickle.loads(received[_LENGTH.size : end]))
            del received[:end]
        return messages

    def _read(self) -> bytes:
        if not PASSES_FILES:
            return self.socket.recv(_CHUNK)
        data, extras, flags, _ = self.socket.recvmsg(_CHUNK, _FILES_SPACE)
        for _, _, descriptors in extras:
            self.files.extend(array.array("i", descriptors))
        if flags and flags & socket.MSG_CTRUNC:
            raise OSError(
                "Too many open files: a DataLoader worker's buffer could not be received. "
                "Close some files, or raise the limit with `ulimit -n`."
            )
        return data

    def shutdown(self) -> None:
        """End the connection for the peer, even if a forked process holds a copy of this end."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
