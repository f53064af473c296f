"""The public `PadCollate` class, and its rules, which the fused path follows too."""

from __future__ import annotations

import copy
import functools
import math
import numbers
from collections.abc import Mapping, MutableMapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch.utils.data import default_collate

from .._compat.frames import warn_caller
from .._tree.sequences import TOKENS
from .._util.messages import add_note, name_key, whole_number
from .sequences import FieldPath, SequenceBatch, has_fields, is_sequence, name_field

_USUAL_MASK = "attention_mask"
_ZERO_PADDED = (_USUAL_MASK, "token_type_ids", "position_ids")
"""The endings of the keys under which tokenizers give what no token id should pad."""
least_lengths = ContextVar[Mapping[FieldPath, int] | None]("least_lengths", default=None)
"""The lengths that the loader wants of the batch being collated, whatever wraps `PadCollate`."""


class PadCollate:
    """A `collate_fn` that pads the sequences of a batch to one length.

    Each tensor, array or list of numbers in the samples, which may be tuples or dicts, is padded
    along its first dimension to the longest in its field. The rest is collated as torch does it.

    Args:
        value: The number to pad with. Or a dict of one for each key, or a tuple of one for each
            position. A field that is not listed gets 0, and None stacks a field without padding.
            Keys that end in "attention_mask", "token_type_ids" or "position_ids" get 0 unless
            they are listed.
        multiple_of: Rounds each padded length up to a multiple of this.
        side: "right" pads after the values, and "left" before them.
        mask: A key to add to a batch of dicts, with 1 for values and 0 for padding. It describes
            "input_ids", or else the first padded field. If the samples have this key, it is kept,
            and padded with 0 unless it is listed.
    """

    _has_warned = False

    def __init__(
        self,
        value: float | Mapping[Any, float | None] | Sequence[float | None] = 0,
        *,
        multiple_of: int = 1,
        side: Literal["right", "left"] = "right",
        mask: str | None = None,
    ) -> None:
        if side not in ("right", "left"):
            raise ValueError(f'side should be "right" or "left", but got side={side!r}')
        if not isinstance(mask, str | None):
            raise TypeError(f'mask should be a key such as "{_USUAL_MASK}", but got mask={mask!r}')
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first, Mapping | tuple) or is_sequence(first):
            raise TypeError(
                "PadCollate was given samples in place of a value. Pass an instance of it, as in "
                "collate_fn=PadCollate()."
            )
        given = dict(enumerate(value)) if isinstance(value, tuple | list) else value
        self.value: float | dict[Any, float | None] = (
            {key: None if each is None else _as_number(each) for key, each in given.items()}
            if isinstance(given, Mapping)
            else _as_number(given)
        )
        self.multiple_of = whole_number("multiple_of", multiple_of)
        self.side, self.mask = side, mask

    def __repr__(self) -> str:
        options = f"multiple_of={self.multiple_of}, side={self.side!r}, mask={self.mask!r}"
        return f"{type(self).__name__}({self.value!r}, {options})"

    def __call__(self, samples: Sequence[Any]) -> Any:
        if isinstance(samples, Mapping) or not len(samples):
            raise ValueError(
                f"PadCollate takes a list of one sample or more, but got {name_key(samples)}. Give "
                "the loader a batch_size or a batch_sampler."
            )
        padded: dict[FieldPath, tuple[SequenceBatch, int]] = {}
        batch = self._collate(samples, (), least_lengths.get(), padded)
        if (masked := self._masked_field(batch, list(padded))) is not None:
            sequences, width = padded[masked]
            batch[self.mask] = sequences.mask(width, self.side == "left")
        return batch

    def _collate(
        self,
        values: Sequence[Any],
        path: FieldPath,
        lengths: Mapping[FieldPath, int] | None,
        padded: dict[FieldPath, tuple[SequenceBatch, int]],
    ) -> Any:
        first = values[0]
        if has_fields(first, is_sample=not path):
            keys = _common_keys(values, path)
            parts = [self._collate(_column(values, k), (*path, k), lengths, padded) for k in keys]
            if not isinstance(first, Mapping):
                return type(first)(*parts) if hasattr(first, "_fields") else parts
            batch = copy.copy(first) if isinstance(first, MutableMapping) else {}
            batch.update(zip(keys, parts, strict=True))
            return batch
        if not any(map(is_sequence, values)):
            try:
                return default_collate(values)  # type: ignore[arg-type]
            except Exception as error:
                add_note(error, f"Raised by PadCollate for {name_field(path)}.")
                raise
        if (sequences := SequenceBatch.of(values, path)) is None:
            return list(values)
        value, lowest, longest = self._value(path, sequences.dtype), *sequences.extremes()
        width = self._width(path, lowest, longest, lengths)
        if value is not None:
            padded[path] = sequences, width
        return sequences.padded(width, value or 0, self.side == "left")

    def _listed_key(self, path: FieldPath) -> list[Any]:
        """Return the innermost key of a field that `value` lists, if there is one."""
        listed = self.value if isinstance(self.value, dict) else {}
        return [key for key in path if key in listed][-1:]

    def _is_zero_padded(self, path: FieldPath) -> bool:
        key = path[-1] if path else None
        return isinstance(key, str) and (key == self.mask or key.endswith(_ZERO_PADDED))

    def _given_value(self, path: FieldPath) -> float | None:
        if not isinstance(self.value, dict):
            return 0 if self._is_zero_padded(path) else self.value
        keys = self._listed_key(path[-1:] if self._is_zero_padded(path) else path)
        return self.value[keys[0]] if keys else 0

    def _value(self, path: FieldPath, dtype: torch.dtype) -> float | None:
        """Return the number that pads a field of this type, or None if it is not padded."""
        value = self._given_value(path)
        if value is None or (fitted := _fitted(value, dtype)) is not None:
            return None if value is None else fitted
        raise ValueError(
            f"PadCollate cannot pad {name_field(path)}, which is {dtype}, with {value!r}. Give it "
            "a value of its own, as in value={key: 0}, or store it in a wider type."
        )

    def _width(
        self, path: FieldPath, lowest: int, longest: int, lengths: Mapping[FieldPath, int] | None
    ) -> int:
        if self._given_value(path) is not None:
            least = lengths.get(path, 0) if lengths else 0
            return -(-max(longest, least) // self.multiple_of) * self.multiple_of
        if lowest != longest:
            raise ValueError(
                f"PadCollate's value for {name_field(path)} is None, but its lengths differ, from "
                f"{lowest} to {longest}. Give it a number to pad with."
            )
        return longest

    def _masked_field(self, batch: Any, padded: Sequence[FieldPath]) -> FieldPath | None:
        """Check the options against the padded fields. Return the one to add a mask for, if any."""
        if isinstance(self.value, dict):
            # A key may be absent, as labels are in prediction. It is suspect if a field lacks one.
            unlisted = [p for p in padded if not (self._listed_key(p) or self._is_zero_padded(p))]
            if unlisted and (unknown := [k for k in self.value if not _has_key(batch, k)]):
                raise ValueError(
                    f"PadCollate has a value for {unknown[0]!r}, which the samples lack, and none "
                    f"for {name_field(unlisted[0])}. Correct the key, or list that field too."
                )
        if (TOKENS,) in padded and not self._has_warned:
            self._warn_of_counted_padding(padded)
        if self.mask is None or (isinstance(batch, Mapping) and self.mask in batch):
            return None
        if not (isinstance(batch, Mapping) and padded):
            raise ValueError(
                f"PadCollate's mask={self.mask!r} needs samples that are dicts with a sequence to "
                "pad. Make them so, or leave mask= out."
            )
        return (TOKENS,) if (TOKENS,) in padded else padded[0]

    def _warn_of_counted_padding(self, padded: Sequence[FieldPath]) -> None:
        """Warn if labels or a mask beside the tokens get a value that a loss does not ignore."""
        for path in padded:
            key, value = str(path[-1]), self._given_value(path) or 0
            is_label, is_mask = key == "labels", key.removesuffix("s").endswith("_mask")
            counts = value >= 0 if is_label else value != 0 and is_mask
            if counts and not self._listed_key(path):
                self._has_warned = True
                warn_caller(
                    f"PadCollate pads {name_field(path)} with {value!r}, so a loss may count the "
                    f"padding. Give it a value of its own, as in value={{{TOKENS!r}: "
                    f"{self._given_value((TOKENS,))!r}, {key!r}: {-100 if is_label else 0}}}."
                )


def _as_number(given: Any) -> float:
    number: float = given.item() if getattr(given, "ndim", None) == 0 else given
    if not isinstance(number, numbers.Real):
        hint = " A tokenizer with no pad token has None as its pad_token_id." * (given is None)
        raise TypeError(
            f"value should be a number, or a dict or tuple of numbers, but got {given!r}.{hint}"
        )
    return number


@functools.lru_cache(maxsize=256)
def _fitted(value: float, dtype: torch.dtype) -> float | None:
    """Return the value as the kind of number that `dtype` holds, or None if it does not fit."""
    if dtype.is_floating_point or dtype.is_complex:
        overflows = math.isfinite(value) and abs(value) > torch.finfo(dtype).max
        return None if overflows else float(value)
    limits = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return int(value) if limits[0] <= value <= limits[1] and value == int(value) else None


def _keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.keys()
    return range(len(value)) if isinstance(value, tuple | list) else None


def _common_keys(values: Sequence[Any], path: FieldPath) -> list[Any]:
    keys = _keys(values[0])
    for row, value in enumerate(values):
        if (own := _keys(value)) != keys:
            found = f"is a {type(value).__name__}" if own is None else f"has {list(own)}"
            are_tuples = isinstance(values[0], tuple) and isinstance(value, tuple)
            hint = " A tuple holds fields: make a sequence to pad a list." * are_tuples
            raise ValueError(
                f"PadCollate needs the same fields in {name_field(path)}, but row 0 of the batch "
                f"has {list(keys)}, and row {row} {found}.{hint}"
            )
    return list(keys)


def _column(values: Sequence[Any], key: Any) -> Sequence[Any]:
    """Return one field of all values. Text is delivered in this container, as by torch."""
    column = [value[key] for value in values]
    return column if isinstance(values[0], Mapping) else tuple(column)


def _has_key(batch: Any, key: Any) -> bool:
    keys = _keys(batch) or ()
    return key in keys or any(_has_key(batch[each], key) for each in keys)
