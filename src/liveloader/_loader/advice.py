"""The lines of `report()` that say where a batch's time goes, and what to change."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, default_collate

from .._cache.options import memory_limit
from .._deferred import events
from .._fetch.deferral import collate_in_slots
from .._transforms.identify import COMPOSE, class_key, flatten
from .._transforms.table import why_no_kernel
from .._tree.identify import origin
from .._tree.nodes import Node
from .._tree.resolve import resolve_as_written
from .._types import Step
from .._util.stopwatch import CACHING, DECODING, OPENING, READING, RESIZING, STOCK_STEPS, step_of
from .observations import CACHED_FORMATS, Observations

_FUSED, _COLLATING = Step("fused steps"), Step("collating")
_OURS = (CACHING, DECODING, OPENING, RESIZING, STOCK_STEPS, _COLLATING)
_STOCK = ("builtins", "numpy", "torch.", "datasets.", "liveloader.")
_MAX_SHOWN, _LEAST_SHOWN, _WORTH_CHANGING = 8, 0.01, 0.05
_BYTES_A_SECOND = 8e9
"""The usual speed at which a core reads pixels from the cache."""
_SPARE_ROOM = 1.2


def advice(seen: Observations, dataset: Any, made_at: str) -> Iterator[str]:
    """Yield the lines for a loader of `dataset` that was made at this file and line."""
    timings, samples = seen.seconds.copy(), seen.timed_samples  # another thread may be iterating
    if not ((total := sum(timings.values())) and samples):
        return
    nodes = _down_to_source(dataset)
    names = dict.fromkeys(map(step_of, (default_collate, collate_in_slots)), _COLLATING)
    reading, is_users = (_FUSED, False) if seen.expected.path == "partly fused" else _reading(nodes)
    names[READING] = reading
    shares: dict[Step, float] = {}
    for step, seconds in timings.items():
        named = names.get(step, step)
        shares[named] = shares.get(named, 0.0) + seconds / total
    ranked = sorted(shares.items(), key=lambda each: -each[1])
    shown = [f"{s.name} {share:.0%}" for s, share in ranked[:_MAX_SHOWN] if share >= _LEAST_SHOWN]
    batches = f"{seen.timed_batches:,} timed batch{'es' * (seen.timed_batches != 1)}"
    yield f"Time in {batches}: {', '.join(shown)}"
    own = (each for each in ranked if each[0] not in _OURS and (is_users or each[0] != reading))
    step, share = next(own, (reading, 0.0))
    if share >= _WORTH_CHANGING:
        yield (
            f"Your costliest step: {_located(step)} takes {share:.0%}. Halving that would make "
            f"batches {_gain(share / 2)} as fast, and no change to it more than {_gain(share)}"
        )
    else:
        yield f"No step of yours takes {_WORTH_CHANGING:.0%} of the time"
    if seen.fuse:
        yield from _on_caching(seen, dataset, shares, total / samples, made_at)
        yield from _on_fusing(nodes)


def _gain(share: float) -> str:
    return f"{1 / max(1 - share, 0.001):,.{1 if share > 0.5 else 2}f}×"


def _located(step: Step) -> str:
    return f"{step.name} ({step.place})" if step.place else step.name


def _down_to_source(dataset: Any) -> list[Node]:
    """Return the wrappers of a dataset and its source, following the first part of each."""
    nodes = [resolve_as_written(dataset)]
    with contextlib.suppress(AttributeError, StopIteration):
        while nodes[-1].rule.inner:
            nodes.append(next(nodes[-1].children()))
    return nodes


def _reading(nodes: list[Node]) -> tuple[Step, bool]:
    """Return the code that runs outside any timed step, and whether the user chose any of it.

    That is the source's own, and the transforms that are no torchvision `Compose`.
    """
    source, held = nodes[-1].dataset, [step for node in nodes for _, step in node.transforms()]
    module, attributes = str(type(source).__module__), getattr(source, "__dict__", {})
    is_stock = bool(nodes[-1].rule.transforms) or module.startswith(_STOCK)
    if module.startswith("datasets.") and isinstance(form := getattr(source, "format", 0), dict):
        held.append(form.get("format_kwargs", {}).get("transform"))  # from `with_transform`
    elif not is_stock:  # in torchvision's classes, the second only calls the first
        held += [*filter(callable, map(attributes.get, ("transform", "transforms")))][:1]
    if not origin(loader := attributes.get("loader")).startswith("torchvision."):
        held.append(loader)
    lone = [step_of(each) for each in held if callable(each) and class_key(type(each)) != COMPOSE]
    method = "__iter__" if isinstance(source, IterableDataset) else "__getitem__"
    place = step_of(getattr(type(source), method, None)).place
    name = f"{type(source).__name__}.{method}"
    if not lone:
        return Step(name, place), not is_stock
    name += f" with {' and '.join(step.name for step in lone)}"
    return Step(name, lone[0].place if is_stock or not place else place), True


def _on_caching(
    seen: Observations, dataset: Any, shares: dict[Step, float], seconds: float, made_at: str
) -> Iterator[str]:
    """Advise a cache, or a larger one, for samples that each take so many `seconds`."""
    decoded, share = seen.decoded_bytes(), shares.get(DECODING, 0.0)
    saved = share - (0 if seen.cache else decoded / _BYTES_A_SECOND / seconds)
    others = events.details(seen.counts, events.UNDEFERRED).keys() - set(CACHED_FORMATS)
    if saved < 2 * _WORTH_CHANGING or others or not decoded:
        return
    if seen.cache is not None and not seen.cache.counts["no room"]:
        return
    option = "True"
    with contextlib.suppress(TypeError, NotImplementedError):  # it has no length
        size = _SPARE_ROOM * decoded * len(dataset)
        unit, name = (1e9, "GB") if size > 1e9 else (1e6, "MB")
        option = f'"{math.ceil(size / unit)}{name}"'
        with contextlib.suppress(AttributeError):  # Windows
            option = f"Cache({option}, dir=...)" if size > memory_limit() / 2 else option
    more = ""
    if (resizing := shares.get(RESIZING, 0.0)) >= 2 * _WORTH_CHANGING:
        more = f", or up to {_gain(saved + resizing)} if a file is always resized in the same way"
    yield (
        f"Decoding takes {share:.0%}. With cache={option} on the loader"
        f"{made_at and f' ({made_at})'}, later epochs' batches would be made about "
        f"{_gain(saved)} as fast{more}"
    )


def _on_fusing(nodes: list[Node]) -> Iterator[str]:
    held = [transform for node in nodes for _, transform in node.transforms()]
    steps = [step for transform in held for step in flatten(transform, translated=True)]
    unknown = [step for step in steps if why_no_kernel(step)]
    if nodes[-1].rule.transforms and len(unknown) == 1 and len(steps) > 1:
        yield (
            f"{_located(step_of(unknown[0]))} is the only step that cannot be fused. If "
            "torchvision's transforms do the same, use those, or name them with register_transform"
        )
