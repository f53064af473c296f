"""Recognised datasets, as trees that fill a whole batch's arrays at once.

A source works in two phases. `fill` runs none of the user's code, so any thread may call it.
`sample` then puts one sample together, and runs the user's steps on it in torch's order.
"""

from __future__ import annotations

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._transforms.compile import SplitProgram
from ..._transforms.dense.device_steps import DeviceSteps
from ..._transforms.dense.program import Program
from ..._transforms.dense.stored import Stored, within
from ..._transforms.pipeline import Pipeline
from ..._transforms.ragged.columns import ImageColumn
from ..._transforms.value_specs import ValueSpec
from ..._tree.identify import Unrecognised
from ..._types import Array, Integers
from .encoded_images import ReplacementImages

_SEED_STEP = 0x2545F4914F6CDD1D
Outs = Sequence[Array | None]


class Input(NamedTuple):
    """Replacement inputs for one field's transform: `values[rows[slot]]` for each slot."""

    field: int
    values: Array
    rows: Integers


class Draws(NamedTuple):
    """The seed and each slot's position, on which a batch's random numbers depend."""

    seed: int
    positions: Integers
    failures: dict[int, Exception]
    """The error of each slot whose image cannot be read, as `fill` records it."""
    inputs: Input | None = None
    """Replacement inputs. With them, only their field is written."""
    dataset_epochs: Mapping[int, int] | None = None
    held: list[Any] | None = None
    """The owners of the memory that tables of slices point to, as `fill` records them."""
    write_images: Callable[..., dict[int, Exception]] | None = None
    """A function to call in place of a pipeline's `write`, with the pipeline and its arguments."""


class SourceColumn(NamedTuple):
    """One field of every sample."""

    stored: Stored | ImageColumn
    spec: ValueSpec
    program: Program | Pipeline | None = None
    is_pil: bool = False
    """Whether the dataset makes PIL images of the stored values."""
    split: SplitProgram | None = None

    def like(self, values: Array) -> Stored | ImageColumn:
        """Wrap replacements for the stored values. Those for PIL images have channels last."""
        if isinstance(self.stored, ImageColumn):
            if not isinstance(values[0], np.ndarray) or values[0].shape[2:] != (3,):
                raise Unrecognised("a replacement is not an RGB image")
            return ReplacementImages(values)
        own = self.stored.array
        held_as = self.spec.array_type if self.program is None else own.dtype
        if own.ndim == 4 and values.ndim == 3:
            values = values[:, None]
        elif self.is_pil and values.ndim == 4:
            values = np.moveaxis(values, 3, 1)
        if values.shape[1:] != own.shape[1:] or values.dtype != held_as:
            raise Unrecognised("a replacement has another shape or type than the stored values")
        return Stored(values)


class Remainder(NamedTuple):
    """The steps that are left for a device, if `fill` is given an array of bytes for a value."""

    steps: DeviceSteps
    seed_offset: int
    """The number to add to the seed of `fill`, for the seed of these steps."""
    writers: Sequence[Program | Pipeline]
    """The programs that write the bytes."""


class Source(ABC):
    specs: list[ValueSpec]
    """The type and shape of each value in a sample, in order."""
    layout: Any
    """A sample's tuples and dicts, with None for each value."""

    @abstractmethod
    def fill(self, rows: Integers, slots: Integers | None, outs: Outs, draws: Draws) -> None:
        """Write samples `rows` to `slots` of `outs`, which has an array or None for each value.

        No `slots` means all of them in turn.
        """

    @abstractmethod
    def sample(self, row: int, values: Iterator[Any]) -> Any:
        """Assemble sample `row` from the values that `fill` wrote for it."""

    def remainders(self, seed_offset: int) -> list[Remainder | None]:
        """Return for each value what remains to be done if it is filled as bytes, if it can be."""
        return [None] * len(self.specs)


class ColumnSource(Source):
    """A source with a column per field. Samples are tuples, dicts, or single values."""

    def __init__(self, columns: Sequence[SourceColumn], layout: Any) -> None:
        self._columns, self.layout = columns, layout
        self.specs = [column.spec for column in columns]

    def fill(self, rows: Integers, slots: Integers | None, outs: Outs, draws: Draws) -> None:
        seed, positions, failures, inputs = draws[:4]
        for field, (stored, _, program, _, split) in enumerate(self._columns):
            if (out := outs[field]) is not None and (inputs is None or inputs.field == field):
                if split is not None and out.itemsize == 1:
                    program = split.on_host
                if inputs is not None:
                    stored, rows = self._columns[field].like(inputs.values), inputs.rows[slots]
                elif isinstance(stored, Stored):
                    stored, _lock = stored.current()
                if isinstance(program, Pipeline):
                    write = draws.write_images or Pipeline.write
                    failures.update(write(program, stored, rows, slots, positions, seed, out))
                elif isinstance(stored, Stored) and program is not None:
                    program.write(stored, rows, slots, positions, seed, out)
                elif isinstance(stored, Stored):
                    stored.gather(rows, slots, out)
            if program is not None:
                seed = _later_seed(seed, 1)

    def sample(self, row: int, values: Iterator[Any]) -> Any:
        if type(self.layout) is tuple:
            return tuple([next(values) for _ in self.layout])
        return next(values) if self.layout is None else {key: next(values) for key in self.layout}

    def remainders(self, seed_offset: int) -> list[Remainder | None]:
        found: list[Remainder | None] = []
        for column in self._columns:
            split = column.split
            found.append(split and Remainder(split.on_device, seed_offset, [split.on_host]))
            if column.program is not None:
                seed_offset = _later_seed(seed_offset, 1)
        return found


class SelectSource(Source):
    """A source that picks rows of another by their indices."""

    def __init__(self, inner: Source, indices: Stored) -> None:
        self._inner, self._indices = inner, indices
        self.specs, self.layout = inner.specs, inner.layout

    def fill(self, rows: Integers, slots: Integers | None, outs: Outs, draws: Draws) -> None:
        indices, _lock = self._indices.current()
        self._inner.fill(indices.array[rows].astype(np.int64, copy=False), slots, outs, draws)

    def sample(self, row: int, values: Iterator[Any]) -> Any:
        indices, _lock = self._indices.current()
        return self._inner.sample(int(indices.array[row]), values)

    def remainders(self, seed_offset: int) -> list[Remainder | None]:
        return self._inner.remainders(seed_offset)


def are_alike(parts: Sequence[Source]) -> bool:
    """Return whether these sources can fill the same arrays."""
    # Equal dicts may order their keys differently; their reprs do not.
    specs, layout = parts[0].specs, repr(parts[0].layout)
    return all(part.specs == specs and repr(part.layout) == layout for part in parts)


class ConcatSource(Source):
    """A source that puts several others end to end."""

    def __init__(self, parts: Sequence[Source], ends: Sequence[int]) -> None:
        self.specs, self.layout = parts[0].specs, parts[0].layout
        if not are_alike(parts):
            raise Unrecognised("its parts give samples of different types or shapes")
        self._parts = parts
        self._starts = [0, *ends]
        self._ends = np.array(ends, dtype=np.int64)

    def fill(self, rows: Integers, slots: Integers | None, outs: Outs, draws: Draws) -> None:
        rows = within(rows, self._starts[-1])
        ascending = rows.argsort()
        rows, slots = rows[ascending], ascending if slots is None else slots[ascending]
        bounds = np.concatenate([[0], rows.searchsorted(self._ends)])
        for part in np.flatnonzero(np.diff(bounds)).tolist():
            share = slice(bounds[part], bounds[part + 1])
            self._parts[part].fill(rows[share] - self._starts[part], slots[share], outs, draws)

    def sample(self, row: int, values: Iterator[Any]) -> Any:
        row %= self._starts[-1]
        part = bisect.bisect_right(self._starts, row) - 1
        return self._parts[part].sample(row - self._starts[part], values)

    def remainders(self, seed_offset: int) -> list[Remainder | None]:
        by_part = [part.remainders(seed_offset) for part in self._parts]
        return [_in_common(each) for each in zip(*by_part, strict=True)]


def _in_common(remainders: Sequence[Remainder | None]) -> Remainder | None:
    """Return the remainder that all parts have, or None if a batch could mix different ones."""
    known = [each for each in remainders if each is not None]
    if len(known) < len(remainders) or len({(r.steps.key, r.seed_offset) for r in known}) != 1:
        return None
    return known[0]._replace(writers=[writer for each in known for writer in each.writers])


class ZipSource(Source):
    """A source whose samples are tuples, or with `names` dicts, of other sources' samples."""

    def __init__(self, parts: Sequence[Source], names: Sequence[str] | None) -> None:
        self._parts, self._names = parts, names
        self.specs = [spec for part in parts for spec in part.specs]
        self.layout = self._pack([part.layout for part in parts])

    def _pack(self, items: list[Any]) -> Any:
        return tuple(items) if self._names is None else dict(zip(self._names, items, strict=True))

    def fill(self, rows: Integers, slots: Integers | None, outs: Outs, draws: Draws) -> None:
        if draws.inputs is not None:
            raise Unrecognised("the input of its transform is a whole sample")
        for part in self._parts:
            count = len(part.specs)
            part.fill(rows, slots, outs[:count], draws)
            outs, draws = outs[count:], draws._replace(seed=_later_seed(draws.seed, count))

    def sample(self, row: int, values: Iterator[Any]) -> Any:
        return self._pack([part.sample(row, values) for part in self._parts])

    def remainders(self, seed_offset: int) -> list[Remainder | None]:
        found: list[Remainder | None] = []
        for part in self._parts:
            found += part.remainders(_later_seed(seed_offset, len(found)))
        return found


class MappedSource(Source):
    """A source whose samples then pass through the user's code."""

    def __init__(self, inner: Source, steps: Sequence[Callable[[Any], Any]]) -> None:
        self._inner, self._steps = inner, steps
        self.specs, self.layout = inner.specs, inner.layout

    def fill(self, rows: Integers, slots: Integers | None, outs: Outs, draws: Draws) -> None:
        self._inner.fill(rows, slots, outs, draws)

    def sample(self, row: int, values: Iterator[Any]) -> Any:
        sample = self._inner.sample(row, values)
        for step in self._steps:
            sample = step(sample)
        return sample


def _later_seed(seed: int, columns: int) -> int:
    """Return a later column's seed, so that two views of an image are augmented independently."""
    return (seed + columns * _SEED_STEP) % 2**63
