"""`python -m liveloader run`, which hands its process over to the program.

The program is started by Python itself, so its arguments, tracebacks and signals need no imitation.
The options travel in the environment, where the processes that it starts find them too.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from .installing import VARIABLE, checked_options

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def launch(program: Sequence[str], options: dict[str, Any], *, report: bool) -> NoReturn:
    """Run `python *program` with these options installed, and end as that ends."""
    checked_options(options)
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError(
            "it cannot reach a program under Python's -E, -I or -S. Leave that out, or call "
            "liveloader.install() in the program"
        )
    request = {"options": options, "report": report, "pid": os.getpid()}
    paths = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, VARIABLE: json.dumps(request), "PYTHONPATH": paths}
    command = [sys.executable, *_interpreter_flags(), *program]
    sys.stdout.flush()
    if sys.platform == "win32":  # there exec starts another process, and does not wait for it
        signal.signal(signal.SIGINT, lambda *unused: None)
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _interpreter_flags() -> list[str]:
    """Return what stood between `python` and `-m liveloader`, such as torchrun's -u."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if words[-1:] == ["liveloader"]:
        words.pop()
    joined = words.pop().removesuffix("liveloader").removesuffix("m") if words else "-"
    return words if joined == "-" else [*words, joined]  # as in -um
