"""The user's declarations about transforms of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .._util.messages import name_callable


class _Registration(NamedTuple):
    translate: Callable[[Any], Any] | None
    deterministic: bool


_transforms: dict[Any, _Registration] = {}


def register_transform(
    cls: Callable[..., Any], fn: Callable[[Any], Any] | None = None, *, deterministic: bool = False
) -> None:
    """Put steps of exactly this class on the fast path, or allow their results to be cached.

    Args:
        cls: Your step's class, or a function that is a step.
        fn: Called at each `iter()` with a step. It returns a library's own, or a `Compose` of
            them, that does the same, or None if there is none.
        deterministic: Promises that the step's output depends on its input and parameters alone.
    """
    if not callable(cls) or not (fn is None or callable(fn)):
        raise TypeError(
            f"register_transform takes a class and perhaps a function, but got {cls!r} and {fn!r}"
        )
    if not isinstance(deterministic, bool):
        raise TypeError(f"deterministic should be True or False, but got {deterministic!r}")
    _transforms[getattr(cls, "__func__", cls)] = _Registration(fn, deterministic)


def _registered(step: Any) -> _Registration:
    found = (entry for key, entry in _transforms.items() if key is step or key is type(step))
    return next(found, _Registration(None, False))


def equivalent_step(step: Any) -> Any:
    """Return the transform that is registered as a step's equivalent, or else the step."""
    translate = _registered(step).translate
    if (other := translate and translate(step)) is None or type(other) is type(step):
        return step
    if not callable(other):
        raise TypeError(
            f"{name_callable(translate)}, registered for {name_callable(step)}, should return None "
            f"or a transform, but returned a {type(other).__name__}. Put a list into a Compose."
        )
    return other


def is_declared_deterministic(step: Any) -> bool:
    """Return whether the user declared a step deterministic, or its method or `Lambda` function."""
    inner = getattr(step, "lambd" if type(step).__name__ == "Lambda" else "__func__", None)
    return _registered(step).deterministic or bool(inner and is_declared_deterministic(inner))
