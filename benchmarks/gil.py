"""The share of a process's CPU time that holds the GIL, sampled by the profiling timer."""

from __future__ import annotations

import ctypes
import signal
import time

import numba
import numpy as np

from .harness import Run

_holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
_counts = np.zeros(2, np.int64)
_COUNTS = _counts.ctypes.data


@numba.extending.intrinsic
def _counts_pointer(typing_context):
    kind = numba.types.CPointer(numba.int64)

    def generate(context, builder, signature, values):
        address = context.get_constant(numba.intp, _COUNTS)
        return builder.inttoptr(address, context.get_value_type(kind))

    return kind(), generate


@numba.cfunc("void(intc)")
def _sample(number):
    # A handler in Python would wait for the GIL. This runs at once, on the thread that was busy.
    _counts_pointer()[_holds_gil()] += 1


def gil_share(run: Run, seconds: float = 5.0) -> float:
    """Repeat `run`, and return the share of all threads' CPU time in which they held the GIL."""
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGPROF, ctypes.c_void_p(_sample.address))
    _counts[:] = 0
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            run()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return _counts[1] / _counts.sum()


def show_gil(contenders: dict[str, Run]) -> None:
    for name, run in contenders.items():
        print(f"  {name:<46}{gil_share(run):7.1%} of its CPU time holds the GIL", flush=True)
