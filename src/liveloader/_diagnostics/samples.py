"""The probe for samples that raise, and for values that no model can learn from."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from .._cloning.upgrading import upgrade
from .._tree.parts import file_of
from .._types import Array
from .._util.messages import name_key, name_keys
from .._util.values import as_image, as_numbers, leaves, name_field
from .results import Finding, Scanned
from .subprocesses import describe
from .target import Target, within

_SECONDS = 1.5
_MAX_SAMPLES, _MAX_BATCH = 1_000_000, 1024
_MAX_ERRORS, _TIMEOUT = 100, 20
_IMAGES_MEASURED = 256
_BYTE = 1 / 255
UNEQUAL_SHAPES = "Bring the samples to one shape and type, or pass a collate_fn such as PadCollate."


def scan(target: Target) -> Iterator[Finding | Scanned]:
    """Read samples from all over the dataset for a fixed time, and report errors and bad values."""
    values, errors = _Values(), dict[str, str]()
    count, total = 0, None
    if target.is_indexed:
        keys = target.some_keys(_MAX_SAMPLES)
        with contextlib.suppress(TypeError):
            total = len(target.dataset)
        reads = _by_key(target, keys, errors)
    else:
        reads = _by_iteration(target, errors)
    with contextlib.closing(reads):
        for names, batch, is_stacked in within(reads, _SECONDS):
            count += len(names)
            values.add(names, batch, is_stacked)
    if target.is_torch:
        yield Scanned(count + len(errors), total)
    if errors:
        where, error = next(iter(errors.items()))
        others = f" At least {len(errors) - 1:,} more raise." if len(errors) > 1 else ""
        yield Finding(
            "unreadable-sample",
            f"Reading {where} raised {error}.{others}",
            'Repair or remove them. Until then, liveloader\'s on_error="skip" leaves them out.'
            if target.is_indexed
            else "Repair the data, or catch the error inside __iter__.",
        )
    is_stacking = target.is_indexed and target.loader.collate_fn is default_collate
    if is_stacking and target.loader.batch_size != 1 and values.odd_shape is not None:
        yield Finding("unreadable-sample", values.odd_shape, UNEQUAL_SHAPES)
    yield from values.findings()


Read = tuple[list[str], Any, bool]
"""Samples that were read: their names, their values, and whether those are stacked or a list."""


def _by_key(target: Target, keys: Any, errors: dict[str, str]) -> Generator[Read]:
    """Read samples through liveloader, which is far faster on a recognised dataset."""
    # Where all are bad nothing is delivered, so a limit has to end the reading.
    changes: dict[str, Any] = {"with_info": True, "on_error": "skip", "max_errors": _MAX_ERRORS}
    if target.loader.num_workers:  # the dataset may depend on that, or on its worker_init_fn
        changes.update(num_workers=1, prefetch_factor=1, timeout=_TIMEOUT)
    loader = upgrade(target.reader(keys, None), **changes)
    try:
        if loader.report().path == "fused":
            with contextlib.suppress(RuntimeError):  # a collate_fn may allow differing shapes
                yield from _in_growing_batches(target, loader, is_stacked=True)
                return
        loader.collate_fn = _as_given
        yield from _in_growing_batches(target, loader, is_stacked=False)
    except RuntimeError:
        if len(loader.report().bad_samples) <= _MAX_ERRORS:
            raise
    finally:
        errors.update(
            (name_sample(target, key), error) for key, error in loader.report().bad_samples
        )


def _in_growing_batches(target: Target, loader: Any, *, is_stacked: bool) -> Iterator[Read]:
    started = time.monotonic()
    for batch, info in loader:
        yield _Names(target, info.indices), batch if loader.batch_size else [batch], is_stacked
        if loader.batch_size and time.monotonic() - started < _SECONDS / 30:
            loader.batch_size = min(2 * loader.batch_size, _MAX_BATCH)
        started = time.monotonic()


def _as_given(samples: Any) -> Any:
    return samples


class _Names(list[Any]):
    """The names of a batch's samples, each formatted only when a finding needs it."""

    def __init__(self, target: Target, keys: Any) -> None:
        super().__init__(keys if isinstance(keys, list) else keys.tolist())
        self._target = target

    def __getitem__(self, row: Any) -> Any:
        return name_sample(self._target, super().__getitem__(row))


def name_sample(target: Target, key: Any, file: str | None = None) -> str:
    """Return a sample's index, with `file` or else the file that the dataset names for it."""
    file = file or file_of(target.dataset, key)
    index = name_keys(key) if isinstance(key, list) else name_key(key)
    return f"index {index}" + (f" ({file})" if file else "")


def _by_iteration(target: Target, errors: dict[str, str]) -> Generator[Read]:
    is_stream, count = target.is_stream, 0
    what = "sample" if is_stream else "batch"
    try:
        for item in target.reader(None, _as_given) if is_stream else target.local_copy():
            is_listed = is_stream and target.loader.batch_sampler is not None
            yield [f"{what} {count}"], item if is_listed else [item], False
            count += 1
    except Exception as error:
        errors[f"{what} {count}"] = describe(error)


class _Values:
    def __init__(self) -> None:
        self._not_finite: dict[str, str] = {}
        self._ranges: dict[str, Array] = {}
        """The minimum and maximum of each channel, for each field of float images."""
        self._measured = 0
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.odd_shape: str | None = None

    def add(self, names: list[str], batch: Any, is_stacked: bool) -> None:
        if not is_stacked and not (isinstance(batch, list) and len(batch) == len(names)):
            is_stacked = True  # a __getitems__ that makes the batch itself
        for path, leaf in leaves(batch):
            numbers = as_numbers(leaf)
            if numbers is None:
                continue
            has_rows = is_stacked and numbers.shape[:1] == (len(names),)
            field = name_field(path if is_stacked else path[1:])
            usual = numbers.shape if is_stacked else self._shapes.setdefault(field, numbers.shape)
            if usual != numbers.shape:
                odd = f"{field} has the shape {numbers.shape} at {names[path[0]]}"
                self.odd_shape = self.odd_shape or f"{odd}, and {usual} elsewhere."
            if numbers.dtype.kind != "f":
                continue
            if not (finite := np.isfinite(numbers)).all():
                if np.isin(numbers, (0, -np.inf)).all():  # an attention mask
                    continue
                place = np.unravel_index(finite.argmin(), finite.shape)
                row = place[0] if has_rows else 0 if is_stacked else path[0]
                self._not_finite.setdefault(field, f"{numbers[place]} at {names[int(row)]}")
            elif self._measured < _IMAGES_MEASURED:
                for each in numbers[:32] if has_rows or numbers.ndim == 4 else [numbers]:
                    self._measure(field, as_image(each[None] if each.ndim == 2 else each))

    def _measure(self, field: str, image: Array | None) -> None:
        if image is None:
            return
        self._measured += 1
        ends = np.array([image.min((1, 2)), image.max((1, 2))], float)
        old = self._ranges.get(field, ends)
        if old.shape == ends.shape:
            self._ranges[field] = np.array([np.fmin(old[0], ends[0]), np.fmax(old[1], ends[1])])

    def findings(self) -> Iterator[Finding]:
        if self._not_finite:
            found = [f"{field} holds {what}" for field, what in self._not_finite.items()]
            yield Finding(
                "bad-values",
                f"{'; '.join(found[:3])}.",
                "Fill in or remove such values, and look for a division by a spread of zero.",
            )
        for field, (least, greatest) in self._ranges.items():
            spread = (greatest - least).max()
            is_tiny = least.min() >= 0 and _BYTE / 5 < greatest.max() <= _BYTE * 1.01
            # Normalize then divides by a standard deviation, which is rarely under an eighth.
            if is_tiny or (0 < spread < 8 * _BYTE and greatest.max() < -0.1):
                yield Finding(
                    "bad-values",
                    f"The images in {field} span only {spread:.4f} in each channel, as if they "
                    "were divided by 255 twice.",
                    "ToTensor and ToDtype(scale=True) already divide. Remove the other division.",
                )
