"""The fetcher's wrapper under which the user's code gets deferred images."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._compat.pillow import why_unusable
from .._compat.torch_core import why_hooks_may_run
from .._compat.torch_data import collate_functions, collate_with, is_builtin_collation
from .._deferred.array_readers import with_arrays_cached
from .._deferred.events import FAMILIES, WORTH_COMPILING
from .._deferred.scope import Scope, current
from .._types import Fetcher, FetchResult
from .._util.patching import Patches
from .deferral_schedule import DeferralSchedule

_PILLOW, _V1, _V2 = "PIL.Image", "torchvision.transforms", "torchvision.transforms.v2"


def why_not_deferred() -> str | None:
    """Return why the imported Pillow's images cannot be deferred, or None."""
    if sys.platform == "win32":
        return "images are not deferred on Windows"
    if (why := why_unusable()) is None and _patches_of(_PILLOW) is None:
        return "other code has replaced methods of Pillow's"
    return why


@functools.cache
def _patches_of(module: str) -> Patches | None:
    if module == _PILLOW:
        from .._deferred.pillow_patches import pillow_patches

        return pillow_patches()
    from .._transforms.per_sample.torchvision_patches import torchvision_patches

    return torchvision_patches(module)


def _is_imported(module: str, name: str) -> bool:
    """Return whether a module has been imported as far as a name. Another thread may be at it."""
    return hasattr(sys.modules.get(module), name)


class Deferral:
    """A fetcher that runs another with Pillow and torchvision patched, for this thread alone.

    In the training process, the patches and all deferred images are gone once the batch is made.
    """

    def __init__(
        self, fetcher: Fetcher, scope: Scope, *, is_in_worker: bool, stacks: bool = False
    ) -> None:
        self._stacks = stacks
        self.fetcher, self._scope, self._is_in_worker = fetcher, scope, is_in_worker
        scope.images = None if is_in_worker else []
        self._runner: Any = None
        self._schedule = DeferralSchedule()
        self._can_defer: bool | None = None

    def __call__(self, task: Any) -> FetchResult:
        started, scope = time.thread_time(), self._scope
        if self._schedule.defers:
            scope.slots.begin(max(len(task.keys), task.pad_to) if self._stacks else 0)
            result: FetchResult = with_arrays_cached(scope, lambda: self.run(self.fetcher, task))
        else:
            result = self.fetcher(task)
        self._schedule.record(time.thread_time() - started, result.size, counts := scope.counts)
        if not counts:
            return result
        scope.counts = type(counts)()
        return result._replace(image_counts=dict(counts))

    def run(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Return `function(argument)`, with images deferred meanwhile."""
        if self._can_defer is None and _is_imported(_PILLOW, "register_encoder"):
            self._can_defer = why_not_deferred() is None
        if not self._can_defer:
            return function(argument)
        scope, outer, applied = self._scope, current.scope, []
        try:
            for patches in self._patches():
                applied.append(patches)
                if not patches.apply(self) and len(applied) == 1:
                    return function(argument)
            scope.steps = self._step_runner() if len(applied) > 1 else None
            current.scope = scope
            return function(argument)
        finally:
            try:
                self._finish()
            finally:
                current.scope = None if outer is scope else outer  # an interrupt may have left it
            for patches in () if self._is_in_worker else applied:
                patches.release(self)

    def _patches(self) -> Iterator[Patches]:
        for module, name in ((_PILLOW, "Image"), (_V1, "Compose"), (_V2, "Compose")):
            if _is_imported(module, name) and (patches := _patches_of(module)):
                yield patches

    def _step_runner(self) -> Any:
        if self._runner is None:
            from .._transforms.per_sample.chain import StepRunner

            self._runner = StepRunner(self._scope)
        is_usual = not why_hooks_may_run(None) and torch.empty(0).is_cpu
        return self._runner if is_usual else None

    def _finish(self) -> None:
        self._scope.slots.finish()
        if self._scope.images:
            from .._deferred.images import materialise

            for image in filter(None, (reference() for reference in self._scope.images)):
                materialise(image)
            self._scope.images.clear()

    def load_kernels(self, calls: Mapping[str, int]) -> None:
        """Load the patches, and the families that earlier workers called, for new workers."""

        def load(scope: Scope) -> None:
            from .._deferred.kernels import load_family

            for family in filter(calls.get, FAMILIES if current.scope is scope else ()):
                is_wanted = scope.cache is not None or calls[family] >= WORTH_COMPILING
                load_family(family, calls[family], may_compile=is_wanted)

        self.run(load, self._scope)


def collate_in_slots(samples: Any) -> Any:
    """Collate as `default_collate` does, but leave tensors that lie in the batch where they are."""
    scope, functions = current.scope, collate_functions() or {}
    slots, stack = scope and scope.slots, functions.get(Tensor)
    if not (slots and slots.has_tensors and stack and is_builtin_collation(stack)):
        return torch.utils.data.default_collate(samples)

    def stacked(batch: Any, *, collate_fn_map: Any = None) -> Any:
        in_place = slots.stack(batch)
        return stack(batch, collate_fn_map=collate_fn_map) if in_place is None else in_place

    return collate_with(samples, {**functions, Tensor: stacked})
