"""Giving a table's columns as many of the steps that act on them as can be fused."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._transforms.compile import Fused, fused_program
from ..._transforms.dense.borrowed import borrow
from ..._transforms.dense.program import Program
from ..._transforms.dense.stored import Stored
from ..._transforms.identify import is_v2
from ..._transforms.pipeline import Pipeline
from ..._transforms.registry import is_declared_deterministic
from ..._transforms.table import is_conversion, is_deterministic, why_no_kernel
from ..._transforms.value_specs import ValueKind, ValueSpec
from ..._tree.identify import KEPT, Note, Unrecognised
from ..._types import CacheProvider
from ..._util.fields import INPUT
from ..._util.messages import name_callable
from .base import SourceColumn
from .encoded_images import EncodedImages, decoding_settings

DECLARED = "it has code of yours that is declared deterministic, which only this path can cache"


class Pending(NamedTuple):
    """A transform of an outer dataset, on its way down to the column that it acts on."""

    field: int | None
    """The field that the steps act on, or None if they take the whole sample."""
    steps: list[Any]
    obstacle: str | None = None
    """The reason why the first step was not fused."""


class Fuser:
    """The collector of the programs and the report's notes for all of a dataset's tables."""

    def __init__(self, cache: CacheProvider | None) -> None:
        self._cache = cache
        self.notes: list[Note] = []
        self.programs: list[Program | Pipeline] = []

    def fuse(
        self, columns: list[SourceColumn], layout: Any, pending: list[Pending]
    ) -> list[Pending]:
        """Put programs into `columns`, and return the steps that are left for each sample."""
        # Steps fuse up to the first of the user's own that touches their field.
        runs: dict[int, list[Any]] = {}
        for field, steps, _ in itertools.takewhile(lambda entry: entry.field is not None, pending):
            if field is not None and field < len(columns):
                runs.setdefault(field, []).extend(steps)
        if any(map(_begins_with_declared, runs.values())):
            raise Unrecognised(DECLARED)
        images = [n for n, column in enumerate(columns) if isinstance(column.stored, EncodedImages)]
        if is_dict := isinstance(layout, dict):
            runs = _in_dict(columns, images, runs.get(INPUT, []))
        results: dict[int | None, tuple[int, str | None]] = {}
        for number in sorted({*runs, *images}):
            columns[number], taken, obstacle = self._column(columns[number], runs.get(number, []))
            results[INPUT if is_dict else number] = taken, obstacle

        rest = []
        for field, steps, _ in pending:
            taken, obstacle = results.pop(field, (0, None))
            if taken >= len(steps):
                results[field] = taken - len(steps), obstacle
            else:
                rest.append(Pending(field, steps[taken:], obstacle))
        return rest

    def _column(
        self, column: SourceColumn, steps: list[Any]
    ) -> tuple[SourceColumn, int, str | None]:
        """Return `column` with the first steps fused, their number, and what stopped the rest."""
        stored, spec = column.stored, column.spec
        is_image = spec.kind in (ValueKind.TENSOR, ValueKind.PIL_IMAGE)
        if not is_image or len(spec.shape) not in (2, 3):
            return column, 0, why_no_kernel(steps[0]) or "its input is not an image"
        if isinstance(stored, Stored) and len(spec.shape) == 2:
            stored = borrow(stored.values[:, None])
        known = list(itertools.takewhile(lambda step: why_no_kernel(step) is None, steps))
        program, result, taken, obstacle, split = (
            self._encoded(stored, known, spec)
            if isinstance(stored, EncodedImages)
            else fused_program(known, spec)
        )
        if program is None:
            return column, 0, obstacle
        if program not in self.programs:
            self.programs.append(program)
        self.notes += [Note(name_callable(step), "fused") for step in steps[:taken]]
        return SourceColumn(stored, result, program, column.is_pil, split), taken, obstacle

    def _encoded(self, images: EncodedImages, steps: list[Any], spec: ValueSpec) -> Fused:
        fused = fused_program(steps, spec, encoded=True)
        # Should a size differ after all, the batch is read as written, which must then be the same.
        may_assume_size = any(map(is_conversion, steps)) and all(map(is_deterministic, steps))
        if fused.program is None and may_assume_size and (size := images.common_size()):
            fused = fused_program(steps, spec._replace(shape=(3, *size)), encoded=True)
        if not isinstance(fused.program, Pipeline):
            raise Unrecognised("no recognised transform brings its images to one size")
        if self._cache is not None:
            prefix = fused.program.prefix
            work = f"photos {images.origin()} {prefix} {decoding_settings()}"
            images.namespace, images.number = self._cache.namespace(work), len(self.notes)
            names = ["decoding", *map(name_callable, steps[: len(prefix.ops)])]
            self.notes.append(Note(", ".join(names), KEPT))
        return fused


def _begins_with_declared(steps: Sequence[Any]) -> bool:
    # This decides the path with or without a cache, so that the two give the same batches.
    return is_declared_deterministic(next(itertools.dropwhile(is_deterministic, steps), None))


def _in_dict(
    columns: Sequence[SourceColumn], images: list[int], steps: list[Any]
) -> dict[int, list[Any]]:
    # v2 finds the one image in a dict, and passes over all else that is no tensor.
    is_alone = sum(column.spec.dtype is not None for column in columns) == len(images) == 1
    return {images[0]: list(itertools.takewhile(is_v2, steps))} if is_alone else {}
