"""torch's private record of the forward hooks on modules."""

from __future__ import annotations

from torch.nn.modules import module as modules

from .versions import can_use

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")


def why_hooks_may_run(transform: object) -> str | None:
    """Return why a call of `transform` may run forward hooks, or None if it runs none."""
    if not can_use("torch", modules, *_GLOBAL_HOOKS, otherwise="Transforms run as written."):
        return "this version of torch does not show whether it has hooks"
    own = map(getattr(transform, "__dict__", {}).get, _HOOKS)
    return "it has hooks" if any(own) or any(getattr(modules, n) for n in _GLOBAL_HOOKS) else None
