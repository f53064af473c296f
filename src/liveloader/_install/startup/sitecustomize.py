"""Imports liveloader as soon as the program has imported torch, and so installs it.

Python imports this module at start-up. It imports neither package itself, since a program may set
variables such as OMP_NUM_THREADS before it imports torch, or be another environment's Python.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys


class _TorchWatcher:
    """A finder that leaves finding to the others, and acts once torch's module has run."""

    is_finding = False

    def find_spec(self, name: str, *unused: object) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self.is_finding:
            return None
        self.is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_finding = False
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_install(module: object) -> None:
            del vars(loader)["exec_module"]
            execute(module)  # type: ignore[arg-type]
            if self in sys.meta_path:
                sys.meta_path.remove(self)
            _import_liveloader()

        vars(loader)["exec_module"] = execute_and_install
        return spec


def _import_liveloader() -> None:
    try:
        importlib.import_module("liveloader")
    except ImportError as error:
        print(f"liveloader: {sys.executable} keeps torch's loaders: {error}", file=sys.stderr)


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    sys.meta_path.insert(0, _TorchWatcher())
    # The environment may have a sitecustomize of its own, which this one has hidden.
    own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = own
    else:
        importlib.import_module(__name__)


if __name__ == "sitecustomize":
    _start()
