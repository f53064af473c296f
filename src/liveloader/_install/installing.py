"""`install` and `uninstall`, which hook into torch's constructor.

No name is bound to another class, so it does not matter how or when a program imported torch's.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from torch.utils.data import BatchSampler

from .._compat.cpython import pass_to_children
from .._compat.torch_data import constructor_hooks
from .._loader import frameworks
from .._loader.options import Options, checked
from .._util.patching import Patches

VARIABLE = "LIVELOADER_RUN"
"""The environment variable in which `python -m liveloader run` leaves its options."""
_OF_ONE_LOADER = {
    "distributed": "a loader that only one rank iterates would wait for the others for ever",
    "edits": "their indices belong to one dataset",
    "negatives": "they belong to one dataset",
}
_ANY_LOADER = SimpleNamespace(dataset=[], batch_sampler=BatchSampler([], 1, False))


@dataclass
class _Installation:
    options: dict[str, Any]
    made: Counter[int | None] = field(default_factory=Counter)
    """The number of loaders so far, for each length of a dataset."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _activate, (self.options,)  # which installs it in a spawned process


_lock = threading.Lock()
_hooks: Patches | None = None
_installation: _Installation | None = None


def install(**options: Any) -> None:
    """Make every loader live that is made from now on by torch's `DataLoader` or a subclass.

    It reaches libraries too, and the processes that `multiprocessing` starts. A subclass that
    depends on torch's own iterators stays torch's. A second call replaces the options.

    Args:
        options: Those of liveloader's `DataLoader`, except `distributed`, `edits` and `negatives`.
            A loader takes the ones that can apply to it. The first loader gets `seed`, and each
            later one a seed derived from it, so that no two shuffle alike.
    """
    _activate(checked_options(options))


def uninstall() -> None:
    """Have torch's `DataLoader` make torch's loaders again. Those that are live stay so."""
    global _hooks, _installation
    with _lock:
        if _hooks is not None:
            _hooks.release(install)
        _hooks = _installation = None
        pass_to_children(VARIABLE, None)
        os.environ.pop(VARIABLE, None)


def checked_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options as a loader stores them, or raise if no loader could take one."""
    for name in options:
        if name in _OF_ONE_LOADER:
            raise ValueError(
                f"install() cannot give {name}= to every loader, since {_OF_ONE_LOADER[name]}. "
                f"Pass it for one, with upgrade(loader, {name}=...)."
            )
        if name not in Options._fields:
            known = ", ".join(each for each in Options._fields if each not in _OF_ONE_LOADER)
            raise TypeError(f"install() has no option {name!r}. It takes {known}.")
    return {name: checked(_ANY_LOADER, name, value) for name, value in options.items()}


def install_as_launched() -> None:
    """Install with the options of `python -m liveloader run`, if that has started this process."""
    if VARIABLE in os.environ:
        import json

        from . import exit_report

        request = json.loads(os.environ[VARIABLE])
        install(**request["options"])
        if request["report"]:
            exit_report.begin(is_program=request["pid"] == os.getpid())


def _activate(options: dict[str, Any]) -> _Installation:
    global _hooks, _installation
    with _lock:
        if _hooks is None:
            _hooks = Patches(constructor_hooks(_after_constructor))
            _hooks.apply(install)
        _installation = _Installation(options)
        # A Trainer must read its checkpoint for a loader that its own hook is yet to make.
        frameworks.has_seen_loader = True
        pass_to_children(VARIABLE, _installation)
        return _installation


def _after_constructor(loader: Any) -> None:
    if (installation := _installation) is not None:  # another patch may have kept ours in place
        from .adopting import adopt  # most of the library, which install() need not wait for

        adopt(loader, installation.options, installation.made)
