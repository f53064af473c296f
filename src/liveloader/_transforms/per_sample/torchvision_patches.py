"""The replacements by which torchvision's `Compose`, `to_tensor` and `normalize` reach kernels."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ..._deferred.scope import current
from ..._tree.identify import origin
from ..._util.patching import Patches, Replacement
from .tails import normalised

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"


def torchvision_patches(module: str) -> Patches | None:
    """Return the patches of `V1` or `V2`, or None if someone else has replaced what they would."""
    compose = sys.modules[module].Compose
    name = "__call__" if module == V1 else "forward"
    replacements = [Replacement.of(compose, name, _compose(getattr(compose, name)))]
    if module == V1:
        functional = sys.modules[f"{V1}.functional"]
        for name, make in (
            ("to_tensor", _to_tensor),
            ("pil_to_tensor", _to_tensor),
            ("normalize", _normalize),
        ):
            replacements.append(Replacement.of(functional, name, make(getattr(functional, name))))
    is_own = all(origin(each.original).startswith(V1) for each in replacements)
    return Patches(replacements) if is_own else None


def _runner() -> Any:
    return current.scope and current.scope.steps


def _compose(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: Any, *inputs: Any, **options: Any) -> Any:
        runner, steps = _runner(), vars(self).get("transforms")
        if runner and len(inputs) == 1 and not options and type(steps) in (list, tuple) and steps:
            return runner.run(steps, inputs[0])
        return original(self, *inputs, **options)

    return call


def _to_tensor(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def to_tensor(pic: Any) -> Any:
        runner = _runner()
        return runner.to_tensor(original, pic) if runner else original(pic)

    return to_tensor


def _normalize(original: Callable[..., Any]) -> Callable[..., Any]:
    def normalize(tensor: Any, mean: Any, std: Any, inplace: Any = False) -> Any:
        scope = current.scope
        result = normalised(scope, tensor, mean, std) if scope and not inplace else None
        return original(tensor, mean, std, inplace) if result is None else result

    return normalize
