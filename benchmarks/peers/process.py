"""One loader in a process group of its own, which is suspended between its turns.

So no library's threads, read-ahead or settings can touch another's time.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .contenders import Contender
from .work import Endless, Work

_PATIENCE_SECONDS = 600


class Failure(Exception):
    pass


class Process:
    def __init__(self, contender: Contender, work: Work, way: int) -> None:
        self._log = work.scratch / f"{contender.name} {way}.log"
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, self._pipe, self._log, contender, work, way)
        )
        self._process.start()
        os.setpgid(self._process.pid, self._process.pid)
        theirs.close()

    def ways(self) -> list[str]:
        """The names of all the contender's ways, which are the process's first message."""
        return self._answer()

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function(loader, work, *arguments)` there."""
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # the missing answer reports it
            self._pipe.send((function, arguments))
        return self._answer()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(None)
        self._signal(signal.SIGCONT)
        # `join` would also wait for its workers, which inherit the pipe that it watches.
        deadline = time.monotonic() + 5
        while self._process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.02)
        self._signal(signal.SIGTERM)  # unlike SIGKILL, it spares the tracker of shared memory
        self._process.kill()
        self._pipe.close()

    def _answer(self) -> Any:
        try:
            if not self._pipe.poll(_PATIENCE_SECONDS):
                raise Failure(f"no answer in {_PATIENCE_SECONDS} s")
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise Failure(f"its process died: {_last_line(self._log.read_text())}") from None
        finally:
            self._signal(signal.SIGSTOP)
        if isinstance(answer, Failure):
            raise answer
        return answer

    def _signal(self, number: int) -> None:
        if not self._pipe.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:200]


def _serve(
    pipe: Connection, other: Connection, log: Path, contender: Contender, work: Work, way: int
) -> None:
    other.close()
    with log.open("w") as chatter:
        os.dup2(chatter.fileno(), 1)
        os.dup2(chatter.fileno(), 2)
    tempfile.tempdir = str(work.scratch)
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    try:
        ways, loader = contender.ways(work), None
        pipe.send(list(ways))
        for function, arguments in iter(pipe.recv, None):
            if loader is None:
                loader = list(ways.values())[way]()
            pipe.send(function(loader, work, *arguments))
        if isinstance(loader, Endless):
            loader.close()
    except Exception as error:
        with contextlib.suppress(OSError):
            pipe.send(Failure(f"{type(error).__name__}: {_last_line(str(error))}"))
    finally:
        os.killpg(os.getpid(), signal.SIGTERM)
