"""torch's private names outside `torch.utils.data`: the store, hooks, modes, threads, storages."""

import contextlib
import ctypes
import functools
from typing import Any

import torch
from torch.nn.modules import module as modules

from .versions import can_use

_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")


def default_store() -> Any:
    """Return the key-value store of the default process group, or None with a warning."""
    c10d = torch.distributed.distributed_c10d
    otherwise = "The loader's collectives run on your process group, and on its current device."
    is_usable = can_use("torch", c10d, "_get_default_store", otherwise=otherwise)
    return c10d._get_default_store() if is_usable else None


def checkpoint_offset(tensor: torch.Tensor) -> Any:
    """Return where a loaded tensor's storage begins in its file, if torch has recorded that."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def limit_intraop_threads() -> None:
    """Have torch run this thread's operations on it alone, and leave every other thread as it is.

    `torch.set_num_threads(1)` would also set the count of all threads that first use torch later.
    """
    torch.get_num_threads()  # a thread's first call sets its count, which would undo this
    # The symbol is looked up in the libraries that torch links to, where the platform does that.
    with contextlib.suppress(AttributeError, OSError):
        _extension().omp_set_num_threads(1)


@functools.cache
def _extension() -> ctypes.PyDLL:
    return ctypes.PyDLL(torch._C.__file__)


def is_innermost(mode: torch.overrides.TorchFunctionMode) -> bool:
    """Return whether this is known to be the mode that the current thread entered last."""
    return getattr(torch.overrides, "_get_current_function_mode", lambda: None)() is mode


def has_own_hooks(attributes: dict[str, Any]) -> bool:
    """Return whether the object with these attributes has hooks. See `why_hooks_may_run` first."""
    return bool(attributes.get("_forward_hooks") or attributes.get("_forward_pre_hooks"))


def why_hooks_may_run(transform: object) -> str | None:
    """Return why a call of `transform` may run forward hooks, or None if it runs none."""
    if not can_use("torch", modules, *_GLOBAL_HOOKS, otherwise="Transforms run as written."):
        return "this version of torch does not show whether it has hooks"
    own = has_own_hooks(getattr(transform, "__dict__", {}))
    return "it has hooks" if own or any(getattr(modules, n) for n in _GLOBAL_HOOKS) else None
