"""Calling a sampler's constructor with guessed arguments, and checking the guess."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

from ..._util.rng import GENERATORS, mix, seed_globals
from ..sampler_state import DATASET_NAMES, attributes_of, wrapped_samplers
from .arguments import ANY_SEED, Argument, assigned_in, epoch_of, parameters_of
from .values import MISSING, SCALARS, are_reordered, are_same, is_blank, private_copy, reseeded

_SEED, _OTHER_SEED = mix(1), mix(2)
"""Fixed, so that all ranks and a resumed run build the same sampler."""
_ENDLESS = 1024
"""The items that are read of a sampler that has no length."""


class Mismatch(Exception):
    """The finding that guessed arguments do not give the original, with the attribute's name."""


class Replicator:
    """Makes samplers like the original. It seeds the global generators, and leaves them so."""

    def __init__(
        self, original: Any, arguments: Mapping[str, Argument], dataset: Any, sets_epoch: bool
    ) -> None:
        self._original, self._arguments, self._dataset = original, arguments, dataset
        self._epoch = epoch_of(original) if sets_epoch else None
        self._attributes = attributes_of(original)
        self._replica = self._make({}, {})
        self._random: set[str] = set()
        """The attributes that the constructor draws."""
        self._running: set[str] = set()
        """The attributes that a pass over the sampler changes."""
        self._used: Any = None
        self._check()

    def _make(self, sizes: Mapping[str, int], inner: Mapping[int, Any], seed: int = _SEED) -> Any:
        kind, positional, named = type(self._original), [], {}
        for name, (value, _) in self._arguments.items():
            if value is MISSING:
                continue
            if value is ANY_SEED or isinstance(value, GENERATORS):
                value = seed % 9973 if value is ANY_SEED else reseeded(value, seed % 9973)
            else:
                value = self._copied(sizes.get(name, value), inner)
            parameter = parameters_of(kind)[name]
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                named[name] = value
        seed_globals(seed)
        made = kind(*positional, **named)
        if self._epoch is not None:
            made.set_epoch(self._epoch)
        return made

    def _copied(self, value: Any, replaced: Mapping[int, Any]) -> Any:
        return private_copy(value, self._original, self._dataset, replaced)

    def _make_used(self, sizes: Mapping[str, int], inner: Mapping[int, Any]) -> Any:
        """Return a replica that has been through one pass."""
        copies = {key: private_copy(each, each, self._dataset, {}) for key, each in inner.items()}
        used, count = self._make(sizes, copies), _ENDLESS
        with contextlib.suppress(TypeError, NotImplementedError):
            count = len(used) + _ENDLESS
        for _ in itertools.islice(used, count):
            pass
        return used

    def _check(self) -> None:
        """Raise `Mismatch` unless chance and use explain where replica and original differ."""
        if not (unlike := _differences(self._original, self._replica)):
            return
        other, fresh = self._make({}, {}, _OTHER_SEED), attributes_of(self._replica)
        self._random = _differences(self._replica, other)
        # Before any pass, which takes long, and may never end if a wrong number was guessed.
        kind = type(self._original)
        for name in sorted(unlike - self._random - assigned_in(kind, lambda m: m != "__init__")):
            own = fresh.get(name)
            is_filled_later = is_blank(own) and not isinstance(own, SCALARS)
            if not (is_filled_later or are_reordered(own, _held(self._original, name))):
                raise Mismatch(name)
        self._used = self._make_used({}, {})
        self._running = _differences(self._replica, self._used)
        # One pass may by chance leave a count as it was.
        counts = assigned_in(kind, lambda method: method in ("__iter__", "__next__"))
        unlike -= {name for name in counts if isinstance(fresh.get(name), SCALARS)} - self._random
        for name in sorted(unlike):
            causes = (self._random, other), (self._running, self._used)
            seen = [_held(each, name) for names, each in causes if name in names]
            own = _held(self._replica, name)
            is_shuffled = all(are_reordered(own, each) for each in seen)
            if not seen or (is_shuffled and not are_reordered(own, _held(self._original, name))):
                raise Mismatch(name)

    def resized(self, sizes: Mapping[str, int], inner: Mapping[int, Any]) -> Any:
        """Return a sampler with these sizes and inner samplers, and the original's other state."""
        made = self._make(sizes, inner)
        if self._used is not None:
            self._carry_over(made, self._make_used(sizes, inner))
        shared = {id(each) for each in wrapped_samplers(self._original)} - inner.keys()
        given = {id(each.value) for each in self._arguments.values()}
        for name, value in self._attributes.items():
            is_data = name in DATASET_NAMES and are_same(value, _held(made, name))
            is_epoch = name == "epoch" and isinstance(value, int)
            if is_data or is_epoch or isinstance(value, GENERATORS) or id(value) in shared & given:
                vars(made)[name] = value
        return made

    def _carry_over(self, made: Any, used: Any) -> None:
        """Give `made` what the original has drawn or counted, unless that depends on the size."""
        sized_at_first = _differences(self._replica, made)
        sized = sized_at_first | _differences(self._used, used)
        drawn = self._random - self._running
        if drawn & sized:  # old draws must not be mixed with new ones
            sized |= drawn
        is_guessed = not all(each.is_kept for each in self._arguments.values())
        for name in sorted(self._random | self._running):
            own, fresh = _held(self._original, name), _held(self._replica, name)
            is_shuffled = are_reordered(own, fresh)
            is_checked = is_shuffled and name not in sized_at_first
            is_checked = is_checked or is_blank(fresh) or are_same(own, fresh)
            if name not in sized:
                if own is not MISSING and not (is_shuffled and name not in self._random):
                    vars(made)[name] = self._copied(own, {id(self._original): made})
            elif (name in drawn and not is_shuffled) or (is_guessed and not is_checked):
                raise Mismatch(name)


def _held(sampler: Any, name: str) -> Any:
    return attributes_of(sampler).get(name, MISSING)


def _differences(a: Any, b: Any) -> set[str]:
    """Return the names of the attributes in which two samplers differ, generators' states aside."""
    names = set()
    for name in attributes_of(a).keys() | attributes_of(b).keys():
        first, second = _held(a, name), _held(b, name)
        are_generators = isinstance(first, GENERATORS) and isinstance(second, GENERATORS)
        if not (are_generators or are_same(first, second, {(id(a), id(b))})):
            names.add(name)
    return names
