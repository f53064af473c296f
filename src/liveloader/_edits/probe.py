"""The fields, types and shapes of a dataset's samples, as found by reading a few."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .._tree.identify import Unrecognised
from .._tree.search import random_step_in
from .._tree.sequences import sequence_column
from .._tree.stored_fields import label_key
from .._types import Array, Integers
from .._util.messages import add_note
from .._util.rng import fork_rng, global_states, on_main_thread, preserve_rng
from .._util.values import leaves
from .applying import split_at_transform
from .leaves import OPENED_IMAGE, is_image
from .opened_files import HiddenInput
from .schema import Template

_EXAMPLES = 8


class SampleProbe:
    """A reader of a few samples in the caller's process, which preserves its random states."""

    def __init__(self, dataset: Any, near: int) -> None:
        self.dataset, self._near = dataset, near
        self._samples: dict[bool, Any] = {}
        self._templates: dict[tuple[bool, Any], Template] = {}
        self._ragged: set[tuple[bool, Any, int]] = set()
        self._examples: list[tuple[int, Any]] | None = None
        self._random_step: list[str | None] = []

    def sample(self, before: bool) -> Any:
        """Return the sample at the index `near`, or another if that one cannot be read."""
        if before not in self._samples:
            self._samples[before] = next(self._read(before, [self._near, *self._spread()]))[1]
        return self._samples[before]

    def field(self, field: Any, before: bool, name: str = "field") -> Any:
        """Return `field` as a key or a non-negative position, or raise if the samples lack it."""
        if field is None:
            return None
        if (found := self.find_field(field, before)) is None:
            fields = self.field_names(before)
            has = f"have the fields {fields}" if fields else "have no fields"
            raise ValueError(f"{name}={field!r} is not a field of the samples, which {has}")
        return found

    def field_names(self, before: bool = False) -> list[Any]:
        sample = self.sample(before)
        if isinstance(sample, Mapping):
            return list(sample)
        return list(range(len(sample))) if isinstance(sample, tuple | list) else []

    def find_field(self, field: Any, before: bool = False) -> Any:
        """Return a field's key or position, or None. A named tuple's fields go by position."""
        sample, fields = self.sample(before), self.field_names(before)
        if field in (names := getattr(sample, "_fields", ())):
            return names.index(field)
        if type(field) is int and field < 0 and not isinstance(sample, Mapping):
            field += len(fields)
        known = field in fields and not isinstance(field, bool)
        return fields[fields.index(field)] if known else None

    def examples(self) -> Iterator[tuple[int, Any]]:
        """Iterate over a few samples from all over the dataset, with their indices."""
        if self._examples is None:
            self._examples = list(self._read(False, self._spread()))
        return iter(self._examples)

    def label_field(self, given: Any) -> Any:
        if given is not None:
            return self.field(given, False, "label_field")
        return label_key(self.sample(False))

    def template(self, before: bool, field: Any) -> Template:
        if (before, field) not in self._templates:
            sample = self.sample(before)
            is_opened = before and is_image(sample) and self.opens_image()
            template = Template(OPENED_IMAGE, [()]) if is_opened else Template.of(sample, field)
            self._templates[before, field] = template
        return self._templates[before, field]

    def check_shapes(
        self, before: bool, field: Any, indices: Integers, arrays: list[Array]
    ) -> None:
        """Raise unless values have the dataset's shape or, if that varies, its dimensions."""
        template = self._templates[before, field]
        for leaf, row, shape in template.odd_shapes(arrays):
            wanted, index = template.shapes[leaf], int(indices[row])
            if len(shape) != len(wanted) or not self._varies(before, field, leaf, index):
                what = "the value" if field is None else f"the value of field {field!r}"
                raise ValueError(
                    f"{what} for index {index} has the shape {shape}, but the dataset gives "
                    f"{wanted} {'before' if before else 'after'} its transform"
                )

    def _varies(self, before: bool, field: Any, leaf: int, index: int) -> bool:
        if (before, field, leaf) not in self._ragged:
            wanted = self._templates[before, field].shapes[leaf : leaf + 1]
            samples = self._read(before, [index, *self._spread()])
            shapes = (Template.of(sample, field).shapes[leaf : leaf + 1] for _, sample in samples)
            if all(shape == wanted for shape in shapes) and not self._is_stored_ragged(
                before, field, leaf
            ):
                return False
            self._ragged.add((before, field, leaf))
        return True

    def _is_stored_ragged(self, before: bool, field: Any, leaf: int) -> bool:
        """Return whether a column's lengths differ, though most rows may be cut off at one."""
        names = self.field_names(before) if field is None else [field]
        with contextlib.suppress(Unrecognised, ValueError):
            if len(names) == len(self._templates[before, field].shapes):
                return bool(np.ptp(sequence_column(self.dataset, names[leaf]).lengths()))
        return False

    def opens_image(self) -> bool:
        """Return whether the transform's input has to be an image that the dataset's code opens."""
        return split_at_transform(self.dataset, self._near).is_opened

    def check_reopens(self) -> None:
        """Raise if the dataset keeps the image that it has opened: it would keep a replacement."""
        next(self._read(True, [self._near, *self._spread()]))

    def image_fields(self) -> list[Any]:
        """Return the fields that hold images. A matrix, such as boxes, is the last resort."""
        with contextlib.suppress(Exception):  # the transform may fail until the image is replaced
            axes = [
                (path[0], 3 if is_image(value) else getattr(value, "ndim", 0))
                for path, value in leaves(self.sample(False))
                if path
            ]
            return [f for f, n in axes if n > 2] or [f for f, n in axes if n == 2][:1]
        return []

    def keeps_fields(self) -> bool:
        """Return whether the transform is known to leave each field at its position."""
        split = split_at_transform(self.dataset, self._near)
        return split.keeps_target and isinstance(self.sample(True), tuple)

    def random_step(self) -> str | None:
        """Return the name of a transform that is seen to be random, or None."""
        if not self._random_step:
            drawn = "your transform" if self._transform_draws() else None
            self._random_step.append(random_step_in(self.dataset) or drawn)
        return self._random_step[0]

    def _transform_draws(self) -> bool:
        if not on_main_thread():  # where training's own draws would show too
            return False
        with contextlib.suppress(Exception), fork_rng():
            split = split_at_transform(self.dataset, self._near)
            if split.is_opened:  # whose draws may be for any field: `freezing_warning` finds which
                return False
            sample, before = split.read(), global_states()
            split.finish(sample)
            after = global_states()
            return repr(before[:2]) != repr(after[:2]) or not torch.equal(before[2], after[2])
        return False

    def _spread(self) -> range:
        length = len(self.dataset)
        return range(0, length, max(1, length // _EXAMPLES) | 1)

    def _read(self, before: bool, indices: Iterable[int]) -> Iterator[tuple[int, Any]]:
        failure, found = None, False
        for index in indices:
            try:
                with preserve_rng():
                    read = split_at_transform(self.dataset, index).read if before else None
                    sample = read() if read else self.dataset[index]
            except HiddenInput:
                raise
            except Exception as error:
                failure = failure or error
            else:
                found = True
                yield index, sample
        if failure is not None and not found:
            add_note(failure, "Raised while reading a sample, to learn its fields and types.")
            raise failure
