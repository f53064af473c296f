"""Seeds, and the states of generators.

What `mix` gives is part of the stored format: a saved state relies on it to find its order again.
"""

from __future__ import annotations

import contextlib
import ctypes
import operator
import pickle
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from .._types import T

_MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15
_MT19937_BYTES = 4 * (624 + 1)
"""The size of the key and the position in it."""
_preserving = threading.Lock()
GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def scramble(x: Any) -> Any:
    """Apply SplitMix64's finaliser to an int of 64 bits or an array of uint64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB & _MASK
    return x ^ (x >> 31)


def _mixed(numbers: Sequence[int]) -> int:
    state = 0
    for number in numbers:
        state = scramble((state + GOLDEN + scramble(number & _MASK)) & _MASK)
    return state


def mix(*numbers: int) -> int:
    """Return a seed of 63 bits that depends on all of `numbers` and on their order."""
    return _mixed(numbers) >> 1


def mix_each(*numbers: int, last: Any) -> list[int]:
    """Return `mix(*numbers, each)` for each of a sequence of numbers that are not negative."""
    start = np.uint64((_mixed(numbers) + GOLDEN) & _MASK)
    seeds: list[int] = (scramble(start + scramble(np.asarray(last, np.uint64))) >> 1).tolist()
    return seeds


def seed_torch(seed: int) -> None:
    # It keeps 32 bits, as NumPy does, and both would give the same stream for the same ones.
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)


def seed_globals(seed: int) -> None:
    """Seed Python, NumPy and torch on the CPU. `torch.manual_seed` would take 100 times as long."""
    random.seed(seed)
    seed_torch(seed)
    np.random.seed(seed >> 31)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def frozen_state(generator: Any) -> bytes:
    """Pickle two values of a generator: what only seeding changes, or None; and its whole state.

    Without the first, the second is the state of one of NumPy's bit generators.
    """
    if isinstance(generator, torch.Generator):
        return pickle.dumps((generator.initial_seed(), generator.get_state().numpy().tobytes()))
    state: Any
    if isinstance(generator, random.Random):
        *key, position = random.Random.getstate(generator)[1]
        state = {"bit_generator": "MT19937", "state": {"key": key, "pos": position}}
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = generator.bit_generator.state
    is_pcg = str(state["bit_generator"]).startswith("PCG64")
    return pickle.dumps((state["state"].get("inc") if is_pcg else None, state))


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def global_states() -> list[Any]:
    return [random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()]


def _comparable_numpy(state: Any) -> object:
    if state["bit_generator"] != "MT19937":
        return repr(state)
    return state["state"]["pos"], state["state"]["key"].tobytes(), state["has_gauss"]


def numpy_draws(with_gaussian: bool) -> object:
    """Return a value that stays equal until something draws from NumPy's global generator.

    Leaving out its spare Gaussian is fifty times as quick.
    """
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if with_gaussian or type(bits) is not np.random.MT19937:
        return _comparable_numpy(np.random.get_state(legacy=False))
    return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)


def _comparable(states: Sequence[Any]) -> tuple[object, ...]:
    python, numpy, state = states
    return python, _comparable_numpy(numpy), state.numpy().tobytes()


def global_draws() -> object:
    """Return a value that stays equal until something draws from a global generator."""
    return _comparable(global_states())


def states_unlike(states: Sequence[Any], others: Sequence[Any]) -> list[Any] | None:
    """Return `states` with None for those that are the same in `others`, or None if all are."""
    same = list(map(operator.eq, _comparable(states), _comparable(others)))
    return None if all(same) else [None if s else x for s, x in zip(same, states, strict=True)]


def set_global_states(states: Sequence[Any]) -> None:
    """Set Python's, NumPy's and torch's generator. None leaves one as it is."""
    python, numpy, state = states
    if python is not None:
        random.setstate(python)
    if numpy is not None:
        np.random.set_state(numpy)
    if state is not None:
        torch.set_rng_state(state)


class WorkerThread(threading.Thread):
    """A thread that makes batches beside training, and so must not use the global generators."""


def on_main_thread() -> bool:
    # Elsewhere, putting a state back would undo the draws that training made meanwhile.
    return threading.current_thread() is threading.main_thread()


def call_preserving_rng(function: Callable[[], T]) -> T:
    """Call `function`, and put the global generators back, even if that itself is interrupted."""
    states = global_states()
    try:
        result = function()
        set_global_states(states)
    except BaseException:
        set_global_states(states)
        raise
    return result


@contextlib.contextmanager
def fork_rng() -> Iterator[list[Any]]:
    """Leave the training loop's random states as they are, whatever the block draws or seeds."""
    states = global_states()
    try:
        yield states
    finally:
        set_global_states(states)


@contextlib.contextmanager
def preserve_rng() -> Iterator[None]:
    """Keep the global generators as they are through a read that torch's loader would not make."""
    if not on_main_thread() or not _preserving.acquire(blocking=False):
        yield
        return
    try:
        with fork_rng():
            yield
    finally:
        _preserving.release()
