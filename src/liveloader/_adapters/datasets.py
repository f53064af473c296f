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
from .._types import Shelves
from .chain import Chain
from .columns import ARRAYS, VISION_DATASETS, array_column, tensor_column
from .files import Filed, file_columns, file_table
from .forms import Form, Kind
from .keeping import is_deterministic
from .photos import Encoded, decoding_settings
from .pipelines import Pipeline
from .pixel_rules import why_unfused
from .programs import Fused, fused_program
from .registry import equivalent_dataset, is_declared_deterministic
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
from .transforms import converts, flatten, is_v2

_DECLARED = (
    "your own code in it is declared deterministic, and so can be kept with what precedes it"
)


class Recognition(NamedTuple):
    source: Source | None
    """None if the dataset must be read as written."""
    programs: Sequence[Program | Pipeline]
    runs_user_code: bool
    notes: Sequence[Note]
    optional_kernels: Sequence[Callable[[], None]] = ()
    """Each loads one that the source can do without."""


class _Pending(NamedTuple):
    """A transform of an outer dataset, on its way down to the column that it acts on."""

    field: int | None
    """None for one that takes the whole sample."""
    steps: list[Any]


def recognise(dataset: Any, shelves: Shelves | None = None) -> Recognition:
    """A source that gives what `dataset` gives right now, or the reason why there is none."""
    translator = _Translator(shelves)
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
    def __init__(self, shelves: Shelves | None) -> None:
        self._shelves = shelves
        self.notes: list[Note] = []
        self.programs: list[Program | Pipeline] = []
        self.file_tables: list[Any] = []
        self.runs_user_code = False
        self.current = ""

    def translate(self, dataset: Any, pending: list[_Pending]) -> Source:
        if (other := equivalent_dataset(dataset)) is not dataset:
            self.notes.append(
                Note(type(dataset).__name__, f"registered as a {type(other).__name__}")
            )
        dataset = other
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
        return self._table(file_columns(dataset), table.layout.tree, pending, filed)

    def _transformed(self, dataset: Any, pending: list[_Pending]) -> Source:
        joint = attribute(dataset, "joint")
        own = [joint, *(step for entry in _transforms_of(dataset) for step in entry.steps)]
        if dataset.deterministic and any(step and why_unfused(step) for step in own):
            raise Unrecognised(_DECLARED)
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
        if make is Table and len({len(column.stored) for column in columns}) > 1:
            raise Unrecognised("its fields have different lengths")
        # Steps fuse up to the first of the user's own that touches their field.
        runs: dict[int, list[Any]] = {}
        for field, steps in pending:
            if field is None or (isinstance(layout, dict) and field != INPUT):
                break
            if field < len(columns):
                runs.setdefault(field, []).extend(steps)
        photos = [n for n, column in enumerate(columns) if isinstance(column.stored, Encoded)]
        steps_of = runs if not isinstance(layout, dict) else _steps_in_dict(columns, photos, runs)
        fused, obstacles = {}, {}
        for number in sorted({*steps_of, *photos}):
            columns[number], taken, obstacle = self._fuse(columns[number], steps_of.get(number, []))
            field = INPUT if isinstance(layout, dict) else number
            fused[field], obstacles[field] = taken, obstacle

        rest = []
        for field, steps in pending:
            taken = 0
            if field in fused:
                taken = min(fused[field], len(steps))
                fused[field] -= taken
            if steps[taken:]:
                obstacle = None if field is None else obstacles.pop(field, None)
                rest.append((_Pending(field, steps[taken:]), obstacle))
        is_plain = all(column.program is None for column in columns)
        if is_plain and rest and is_declared_deterministic(rest[0][0].steps[0]):
            raise Unrecognised(_DECLARED)
        return self._finish(make(columns, layout), rest)

    def _fuse(self, column: Column, steps: list[Any]) -> tuple[Column, int, str | None]:
        """`column` after the first of `steps`; how many those are; and what stopped the rest."""
        stored, form = column.stored, column.form
        if form.kind not in (Kind.TENSOR, Kind.PIL_IMAGE) or len(form.shape) not in (2, 3):
            return column, 0, why_unfused(steps[0]) or "its input is not an image"
        if isinstance(stored, Stored) and len(form.shape) == 2:
            stored = Stored(stored.values[:, None])
        known = list(itertools.takewhile(lambda step: why_unfused(step) is None, steps))
        if all(map(is_deterministic, known)) and any(
            map(is_declared_deterministic, steps[len(known) :][:1])
        ):
            raise Unrecognised(_DECLARED)
        if isinstance(stored, Encoded):
            program, result, taken, obstacle = self._fuse_photos(
                stored, known, form, len(known) == len(steps)
            )
        else:
            program, result, taken, obstacle = fused_program(known, form)
        if program is not None and program not in self.programs:
            self.programs.append(program)
        self.notes += [Note(name_callable(step), "fused") for step in steps[:taken]]
        if program is not None:
            column = Column(stored, result, program, column.pictures)
        return column, taken, obstacle

    def _fuse_photos(self, photos: Encoded, steps: list[Any], form: Form, are_all: bool) -> Fused:
        fused = fused_program(steps, form, photos=True)
        # Should a size differ after all, the batch is read as written, which must then be the same.
        is_safe = are_all and any(map(converts, steps)) and all(map(is_deterministic, steps))
        if fused.program is None and is_safe and (size := photos.common_size()):
            fused = fused_program(steps, form._replace(shape=(3, *size)), photos=True)
        if not isinstance(fused.program, Pipeline):
            raise Unrecognised("no step that we know brings its images to one size")
        if self._shelves is not None:
            beginning = fused.program.beginning
            photos.shelf = self._shelves.shelf(
                f"photos {photos.origin()} {beginning} {decoding_settings()}"
            )
            kept = steps[: len(beginning.steps)]
            self.notes.append(
                Note(", ".join(["decoding", *map(name_callable, kept)]), "kept in the cache")
            )
        return fused

    def _finish(self, source: Source, rest: list[tuple[_Pending, str | None]]) -> Source:
        functions: list[Callable[[Any], Any]] = []
        for (field, steps), obstacle in rest:
            if field is None:
                functions.append(functools.partial(map_jointly, function=steps[0]))
            else:
                functions.append(functools.partial(map_field, field=field, function=Chain(steps)))
            for step in steps:
                reason = why_unfused(step) or obstacle or "it follows a step that runs per sample"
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


def _steps_in_dict(
    columns: Sequence[Column], photos: Sequence[int], runs: dict[int, list[Any]]
) -> dict[int, list[Any]]:
    """v2 finds the one image in a dict, and passes over all else that is no tensor."""
    steps = runs.get(INPUT, [])
    are_plain = all(
        c.form.kind is not Kind.TENSOR and c.form.dtype is None
        for n, c in enumerate(columns)
        if n not in photos
    )
    known = itertools.takewhile(is_v2, steps)
    return {photos[0]: list(known)} if len(photos) == 1 and are_plain else {}


def _transforms_of(dataset: Any) -> list[_Pending]:
    names = {INPUT: "transform", TARGET: "target_transform"}
    pending = [
        _Pending(field, flatten(attribute(dataset, name), translated=True))
        for field, name in names.items()
    ]
    return [entry for entry in pending if entry.steps]
