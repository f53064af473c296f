"""Recognising a library's unaltered transforms, and flattening its containers into steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._compat.torch_core import why_hooks_may_run
from .._tree.identify import Unrecognised, origin
from .registry import equivalent_step

COMPOSE = "torchvision.Compose"
METHODS = ("__call__", "forward", "transform", "make_params", "get_params")
"""The methods that decide what a transform does."""
_SEQUENTIAL = "torch.nn.modules.container.Sequential"
_LIBRARIES = ("torch.", "torchvision.", "timm.data.", "liveloader.")
_TRANSFORM_PACKAGES = ("torchvision.transforms.", "timm.data.")


def class_key(kind: type) -> str:
    """Return a class's key in the table, such as "torchvision.Pad" for both v1's and v2's."""
    module = str(kind.__module__)
    package = module.partition(".")[0] if module.startswith(_TRANSFORM_PACKAGES) else module
    return f"{package}.{kind.__name__}"


def library_name(transform: Any) -> str:
    """Return the key of a transform's class, if the transform does just what that class does."""
    kind = type(transform)
    if not str(kind.__module__).startswith(_LIBRARIES):
        base = next((b for b in kind.__mro__ if str(b.__module__).startswith("torchvision.")), None)
        raise Unrecognised(f"a subclass of {base.__name__}" if base else "your own code")
    if reason := why_hooks_may_run(transform):
        raise Unrecognised(reason)
    attributes = getattr(transform, "__dict__", {})
    for name in METHODS:
        method = getattr(kind, name, None)
        if name in attributes or (method and not origin(method).startswith(_LIBRARIES)):
            raise Unrecognised(f"its {name} was replaced")
    return class_key(kind)


def is_v2(transform: Any) -> bool:
    return type(transform).__module__.startswith("torchvision.transforms.v2")


def flatten(transform: Any, *, translated: bool = False) -> list[Any]:
    """Return a transform's steps. If `translated`, registered steps give their equivalents."""
    if transform is None:
        return []
    inner = contents(transform := equivalent_step(transform) if translated else transform)
    if inner is None:
        return [transform]
    return [step for part in inner for step in flatten(part, translated=translated)]


def contents(transform: Any) -> Sequence[Any] | None:
    """Return the steps in an unaltered `Compose` or `Sequential`, or None for anything else."""
    try:
        name = library_name(transform)
    except Unrecognised:
        return None
    if name == _SEQUENTIAL:
        return list(transform)
    steps = transform.transforms if name == COMPOSE else None
    return steps if isinstance(steps, list | tuple) and all(map(callable, steps)) else None
