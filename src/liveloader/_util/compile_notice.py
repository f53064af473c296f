"""The notice on stderr that kernels are being compiled, given once by a process and its workers."""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

SWITCH = "LIVELOADER_COMPILE_NOTICE"
"""The environment variable that turns the notice off when it is 0."""
_NOTICE = (
    "liveloader: compiling kernels for this machine, which can take a minute. To do that "
    "beforehand, as for a container image, run: python -m liveloader compile\n"
)
_has_tried = False


def give_notice() -> None:
    global _has_tried
    # The other ranks of a machine compile the same kernels at the same time.
    is_wanted = os.environ.get(SWITCH) != "0" and os.environ.get("LOCAL_RANK", "0") == "0"
    if is_wanted and not _has_tried:
        _has_tried = True
        if _is_first():
            with contextlib.suppress(OSError, ValueError, AttributeError):  # there is no stderr
                sys.stderr.write(_NOTICE)
                sys.stderr.flush()


def _marker() -> Path:
    """Return the file whose existence tells this family of processes that the notice was given."""
    # This random value is the one thing that children inherit under every start method.
    family = hashlib.sha256(multiprocessing.current_process().authkey).hexdigest()
    return Path(tempfile.gettempdir(), f"liveloader-compiling-{family[:16]}")


def _is_first() -> bool:
    try:
        _marker().touch(exist_ok=False)
    except OSError as error:  # with nowhere to write, each process gives the notice
        return not isinstance(error, FileExistsError)
    return True


@atexit.register
def _remove_marker() -> None:
    if multiprocessing.parent_process() is None:
        with contextlib.suppress(OSError):
            _marker().unlink()
