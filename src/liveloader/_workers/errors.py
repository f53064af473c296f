"""Errors that are sent from a worker, and the explanation of what cannot be pickled for one."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import traceback
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from .._util.messages import add_note

_SEARCH_DEPTH = 12
_SEARCH_ITEMS = 64


class _Message(str):
    """A string that stays readable in a `KeyError`, which prints the repr of its argument."""

    def __repr__(self) -> str:
        return str(self)


class WorkerError(NamedTuple):
    """A worker's exception, in a form that can always be sent and always be rebuilt."""

    message: str
    pickled: bytes | None
    lineage: list[tuple[str, str]]
    """The module and name of the exception's class, and of each of its bases."""

    @classmethod
    def of(cls, error: BaseException, worker: int) -> WorkerError:
        trace = "".join(traceback.format_exception(error))
        message = (
            f"Caught {type(error).__name__} in DataLoader worker process {worker}.\n"
            f"Original {trace}"
        )
        try:
            pickled = pickle.dumps(error)
        except Exception:
            pickled = None
        bases = type(error).__mro__ if isinstance(error, Exception) else ()
        return cls(message, pickled, [(base.__module__, base.__qualname__) for base in bases])

    def rebuild(self) -> Exception:
        """Return an exception of the same type, with its attributes if they could be pickled."""
        for error in self._candidates():
            with contextlib.suppress(Exception):
                error.args = (_Message(self.message),)
                vars(error).pop("__notes__", None)  # they are in the message
                if self.message not in str(error):
                    add_note(error, self.message)
                return error
        return RuntimeError(self.message)

    def _candidates(self) -> Iterator[Exception]:
        original = None
        with contextlib.suppress(Exception):
            original = pickle.loads(self.pickled) if self.pickled and self.lineage else None
        if isinstance(original, Exception):
            yield original
        # A class made inside a function cannot be imported, but the parent of a fork has it too.
        known = {(kind.__module__, kind.__qualname__): kind for kind in _subclasses(Exception)}
        for kind in filter(None, map(known.get, self.lineage)):
            with contextlib.suppress(TypeError):
                yield kind.__new__(kind)


def _subclasses(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for subclass in type.__subclasses__(kind):
        yield from _subclasses(subclass)


def explain_unpicklable(error: Exception, roots: dict[str, Any], start_method: str) -> Exception:
    """Return `error`, reworded to name the innermost of the objects in `roots` that causes it."""
    path, culprit, parts, seen = "", None, list(roots.items()), set()
    for _ in range(_SEARCH_DEPTH):
        found = next((p for p in parts if id(p[1]) not in seen and _fails_like(p[1], error)), None)
        if found is None:
            break
        path, culprit = path + found[0], found[1]
        seen.add(id(culprit))
        parts = _parts(culprit)
    what = f"{path}, {_describe(culprit)}," if path else "An argument of the loader"
    kind = type(error) if type(error) in (AttributeError, TypeError) else pickle.PicklingError
    return kind(
        f"{what} cannot be pickled ({error}), and workers started by {start_method!r} get their "
        "dataset that way. Define functions and classes at the top level of a module, open files "
        "and connections on first use in the worker, or pass num_workers=0."
    )


def _fails_like(value: Any, error: Exception) -> bool:
    try:
        ForkingPickler.dumps(value)
    except Exception as other:
        return str(other) == str(error)  # locks and queues fail too, but only outside a start
    return False


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", item) for key, item in itertools.islice(items, _SEARCH_ITEMS)]
    return [(f".{name}", item) for name, item in getattr(value, "__dict__", {}).items()]


def _describe(value: Any) -> str:
    code = getattr(value, "__code__", None)
    if code is None:
        return f"a {type(value).__qualname__}"
    return f"the function {code.co_name} of {code.co_filename}, line {code.co_firstlineno}"
