"""Translating a dataset and its transforms into a source."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._fields import INPUT, TARGET, map_field, map_jointly
from .._fusion import Program, Stored
from .._keys import as_indices
from .._messages import name_callable
from .chain import Chain
from .columns import ARRAYS, VISION_DATASETS, array_column, tensor_column
from .files import Filed, file_columns, file_table
from .forms import Kind
from .programs import fused_program
from .sources import Column, Finished, Joined, Picked, Source, Stacked, Table
from .stock import (
    FILES,
    TORCH_DATASETS,
    TRANSFORMED,
    Note,
    Unrecognised,
    attribute,
    getitem_owner,
    origin,
)
from .transforms import flatten, why_unknown


class Recognition(NamedTuple):
    source: Source | None
    """None if the dataset must be read as written."""
    programs: Sequence[Program]
    runs_user_code: bool
    notes: Sequence[Note]
    optional_kernels: Sequence[Callable[[], None]] = ()
    """Each loads one that the source can do without."""


class _Pending(NamedTuple):
    """A transform of an outer dataset, on its way down to the column that it acts on."""

    field: int | None
    """None for one that takes the whole sample."""
    steps: list[Any]


def recognise(dataset: Any) -> Recognition:
    """A source that gives what `dataset` gives right now, or the reason why there is none."""
    translator = _Translator()
    try:
        source = translator.translate(dataset, [])
    except Unrecognised as reason:
        return Recognition(None, (), True, [Note(translator.current, f"as written: {reason}")])
    notes = list(dict.fromkeys(translator.notes))
    if translator.runs_user_code and not (translator.programs or translator.file_tables):
        reason_given = next(note for note in notes if note.how.startswith("per sample"))
        how = f"as written: it begins with {reason_given.step}, which runs {reason_given.how}"
        return Recognition(None, (), True, [Note(type(dataset).__name__, how)])
    optional = [table.load_kernel for table in translator.file_tables]
    return Recognition(source, translator.programs, translator.runs_user_code, notes, optional)


class _Translator:
    def __init__(self) -> None:
        self.notes: list[Note] = []
        self.programs: list[Program] = []
        self.file_tables: list[Any] = []
        self.runs_user_code = False
        self.current = ""

    def translate(self, dataset: Any, pending: list[_Pending]) -> Source:
        self.current = name = type(dataset).__name__
        if type(dataset) in ARRAYS:
            self.notes.append(Note(name, "read in whole batches"))
            return self._table([array_column(dataset)], None, pending)
        owner = getitem_owner(dataset)
        if owner not in VISION_DATASETS and owner not in self._RULES:
            raise Unrecognised("its __getitem__ is not a stock one that we know")
        batched = getattr(dataset, "__getitems__", None)
        if batched and origin(batched) != f"{owner}.__getitems__":
            raise Unrecognised("it has a __getitems__ of its own")
        self.notes.append(Note(name, "read in whole batches"))
        if owner in VISION_DATASETS:
            columns = VISION_DATASETS[owner](dataset)
            return self._table(columns, (None, None), [*_transforms_of(dataset), *pending])
        return self._RULES[owner](self, dataset, pending)

    def _tensors(self, dataset: Any, pending: list[_Pending]) -> Source:
        columns = [tensor_column(tensor) for tensor in attribute(dataset, "tensors")]
        return self._table(columns, (None,) * len(columns), pending)

    def _files(self, dataset: Any, pending: list[_Pending]) -> Source:
        self.file_tables.append(table := file_table(dataset))
        filed = functools.partial(Filed, table=table)
        return self._table(file_columns(table), table.layout.tree, pending, filed)

    def _transformed(self, dataset: Any, pending: list[_Pending]) -> Source:
        joint = attribute(dataset, "joint")
        first = [] if joint is None else [_Pending(None, [joint])]
        pending = [*first, *_transforms_of(dataset), *pending]
        return self.translate(attribute(dataset, "dataset"), pending)

    def _subset(self, dataset: Any, pending: list[_Pending]) -> Source:
        indices = as_indices(attribute(dataset, "indices"))
        if indices is None:
            raise Unrecognised("its indices are not plain integers")
        return Picked(self.translate(attribute(dataset, "dataset"), pending), indices)

    def _concat(self, dataset: Any, pending: list[_Pending]) -> Source:
        parts = [self.translate(part, pending) for part in attribute(dataset, "datasets")]
        self.current = type(dataset).__name__
        ends = attribute(dataset, "cumulative_sizes")
        if len(ends) != len(parts):
            raise Unrecognised("its cumulative_sizes do not match its datasets")
        return Joined(parts, ends)

    def _stack(self, dataset: Any, pending: list[_Pending]) -> Source:
        datasets = attribute(dataset, "datasets")
        names = list(datasets) if isinstance(datasets, dict) else None
        parts = [self.translate(part, []) for part in (datasets.values() if names else datasets)]
        source = Stacked(parts, names)
        return self._finish(source, [(entry, "it takes a whole sample") for entry in pending])

    def _table(
        self,
        columns: list[Column],
        layout: Any,
        pending: list[_Pending],
        make: Callable[[list[Column], Any], Source] = Table,
    ) -> Source:
        if len({len(column.stored) for column in columns}) != 1:
            raise Unrecognised("its fields have different lengths")
        # Steps fuse up to the first of the user's own that touches their field.
        runs: dict[int, list[Any]] = {}
        for field, steps in pending:
            if field is None or isinstance(layout, dict):
                break
            if field < len(columns):
                runs.setdefault(field, []).extend(steps)
        fused, obstacles = {}, {}
        for field, steps in runs.items():
            columns[field], fused[field], obstacles[field] = self._fuse(columns[field], steps)

        rest = []
        for field, steps in pending:
            taken = 0
            if field in fused:
                taken = min(fused[field], len(steps))
                fused[field] -= taken
            if steps[taken:]:
                obstacle = None if field is None else obstacles.pop(field, None)
                rest.append((_Pending(field, steps[taken:]), obstacle))
        return self._finish(make(columns, layout), rest)

    def _fuse(self, column: Column, steps: list[Any]) -> tuple[Column, int, str | None]:
        """`column` after the first of `steps`; how many those are; and what stopped the rest."""
        stored, form = column.stored, column.form
        if form.kind not in (Kind.TENSOR, Kind.PIL_IMAGE) or len(form.shape) not in (2, 3):
            return column, 0, why_unknown(steps[0]) or "its input is not an image"
        if len(form.shape) == 2:
            stored = Stored(stored.values[:, None])
        known = list(itertools.takewhile(lambda step: why_unknown(step) is None, steps))
        program, result, taken, obstacle = fused_program(known, form)
        if program is not None and program not in self.programs:
            self.programs.append(program)
        self.notes += [Note(name_callable(step), "fused") for step in steps[:taken]]
        if program is not None:
            column = Column(stored, result, program, column.pictures)
        return column, taken, obstacle

    def _finish(self, source: Source, rest: list[tuple[_Pending, str | None]]) -> Source:
        functions: list[Callable[[Any], Any]] = []
        for (field, steps), obstacle in rest:
            if field is None:
                functions.append(functools.partial(map_jointly, function=steps[0]))
            else:
                functions.append(functools.partial(map_field, field=field, function=Chain(steps)))
            for step in steps:
                reason = why_unknown(step) or obstacle or "it follows a step that runs per sample"
                self.notes.append(Note(name_callable(step), f"per sample: {reason}"))
                obstacle = None
            self.runs_user_code = True
        return Finished(source, functions) if functions else source

    _RULES: dict[str, Callable[[_Translator, Any, list[_Pending]], Source]] = {  # noqa: RUF012
        f"{TORCH_DATASETS}.TensorDataset": _tensors,
        f"{TORCH_DATASETS}.Subset": _subset,
        f"{TORCH_DATASETS}.ConcatDataset": _concat,
        f"{TORCH_DATASETS}.StackDataset": _stack,
        TRANSFORMED: _transformed,
        FILES: _files,
    }


def _transforms_of(dataset: Any) -> list[_Pending]:
    names = {INPUT: "transform", TARGET: "target_transform"}
    pending = [_Pending(field, flatten(attribute(dataset, name))) for field, name in names.items()]
    return [entry for entry in pending if entry.steps]
