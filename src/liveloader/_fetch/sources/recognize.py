"""Translating a dataset and its transforms into a source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._transforms.containers import flatten
from ..._transforms.dense.program import Program
from ..._transforms.dense.stored import Stored, load_taking_kernel
from ..._transforms.per_sample.chain import Chain
from ..._transforms.pipeline import Pipeline
from ..._transforms.table import why_no_kernel
from ..._tree.identify import (
    FILES,
    TORCH_DATASETS,
    TRANSFORMED,
    Note,
    Unrecognised,
    attribute,
    getitem_owner,
    origin,
)
from ..._tree.registry import equivalent_dataset
from ..._types import CacheProvider
from ..._util.fields import INPUT, TARGET, on_field
from ..._util.messages import name_callable
from .base import (
    ColumnSource,
    ConcatSource,
    MappedSource,
    Source,
    SourceColumn,
    StackSource,
    SubsetSource,
)
from .columns import ARRAYS, VISION_DATASETS, array_column, stored_indices, tensor_column
from .files import FileSource, file_columns, file_table
from .fusing import DECLARED, Fuser, Pending


class Recognition(NamedTuple):
    source: Source | None
    """None if the dataset must be read as written."""
    programs: Sequence[Program | Pipeline]
    runs_user_code: bool
    notes: Sequence[Note]
    optional_kernels: Sequence[Callable[[], None]] = ()
    """Each loads one that the source can do without."""


def recognise(dataset: Any, cache: CacheProvider | None = None) -> Recognition:
    """A source that gives what `dataset` gives right now, or the reason why there is none."""
    translator = _Translator(cache)
    try:
        source = translator.translate(dataset, [])
    except Unrecognised as reason:
        return Recognition(None, (), True, [Note(translator.current, f"as written: {reason}")])
    notes = list(dict.fromkeys(translator.notes))
    if translator.runs_user_code and not (translator.programs or translator.reads_files):
        reason_given = next(note for note in notes if note.how.startswith("per sample"))
        how = f"as written: it begins with {reason_given.step}, which runs {reason_given.how}"
        return Recognition(None, (), True, [Note(type(dataset).__name__, how)])
    optional = translator.optional_kernels
    return Recognition(source, translator.programs, translator.runs_user_code, notes, optional)


class _Translator:
    def __init__(self, cache: CacheProvider | None) -> None:
        self._fuser = Fuser(cache)
        self.notes, self.programs = self._fuser.notes, self._fuser.programs
        self.optional_kernels: list[Callable[[], None]] = []
        self.runs_user_code = self.reads_files = False
        self.current = ""

    def translate(self, dataset: Any, pending: list[Pending]) -> Source:
        given, dataset = dataset, equivalent_dataset(dataset)
        if dataset is not given:
            self.notes.append(Note(type(given).__name__, "registered as what follows"))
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

    def _tensors(self, dataset: Any, pending: list[Pending]) -> Source:
        columns = [tensor_column(tensor) for tensor in attribute(dataset, "tensors")]
        return self._table(columns, (None,) * len(columns), pending)

    def _files(self, dataset: Any, pending: list[Pending]) -> Source:
        table, self.reads_files = file_table(dataset), True
        self.optional_kernels.append(table.load_kernel)
        columns, layout = file_columns(dataset), table.layout.tree
        rest = self._fuser.fuse(columns, layout, pending)
        return self._finish(FileSource(columns, layout, table), rest)

    def _transformed(self, dataset: Any, pending: list[Pending]) -> Source:
        joint = attribute(dataset, "joint")
        own = [*([] if joint is None else [Pending(None, [joint])]), *_transforms_of(dataset)]
        if dataset.deterministic and any(why_no_kernel(s) for entry in own for s in entry.steps):
            raise Unrecognised(DECLARED)
        pending = [*own, *pending]
        return self.translate(attribute(dataset, "dataset"), pending)

    def _subset(self, dataset: Any, pending: list[Pending]) -> Source:
        indices = stored_indices(attribute(dataset, "indices"))
        return SubsetSource(self.translate(attribute(dataset, "dataset"), pending), indices)

    def _concat(self, dataset: Any, pending: list[Pending]) -> Source:
        parts = [self.translate(part, pending) for part in attribute(dataset, "datasets")]
        self.current = type(dataset).__name__
        ends = attribute(dataset, "cumulative_sizes")
        if len(ends) != len(parts):
            raise Unrecognised("its cumulative_sizes do not match its datasets")
        return ConcatSource(parts, ends)

    def _stack(self, dataset: Any, pending: list[Pending]) -> Source:
        datasets = attribute(dataset, "datasets")
        names = list(datasets) if isinstance(datasets, dict) else None
        parts = [self.translate(part, []) for part in (datasets.values() if names else datasets)]
        rest = [entry._replace(obstacle="it takes a whole sample") for entry in pending]
        return self._finish(StackSource(parts, names), rest)

    def _table(self, columns: list[SourceColumn], layout: Any, pending: list[Pending]) -> Source:
        if len({len(column.stored) for column in columns}) != 1:
            raise Unrecognised("its fields have different lengths")
        rest = self._fuser.fuse(columns, layout, pending)
        plain = [column.stored for column in columns if column.program is None]
        if any(isinstance(stored, Stored) and stored.waits_for_memory for stored in plain):
            self.optional_kernels.append(load_taking_kernel)
        return self._finish(ColumnSource(columns, layout), rest)

    def _finish(self, source: Source, rest: list[Pending]) -> Source:
        functions: list[Callable[[Any], Any]] = []
        for field, steps, obstacle in rest:
            functions.append(on_field(field, steps[0] if field is None else Chain(steps)))
            for step in steps:
                reason = why_no_kernel(step) or obstacle or "it follows a step that runs per sample"
                self.notes.append(Note(name_callable(step), f"per sample: {reason}"))
                obstacle = None
            self.runs_user_code = True
        return MappedSource(source, functions) if functions else source

    _RULES: dict[str, Callable[[_Translator, Any, list[Pending]], Source]] = {  # noqa: RUF012
        f"{TORCH_DATASETS}.TensorDataset": _tensors,
        f"{TORCH_DATASETS}.Subset": _subset,
        f"{TORCH_DATASETS}.ConcatDataset": _concat,
        f"{TORCH_DATASETS}.StackDataset": _stack,
        TRANSFORMED: _transformed,
        FILES: _files,
    }


def _transforms_of(dataset: Any) -> list[Pending]:
    names = {INPUT: "transform", TARGET: "target_transform"}
    pending = [
        Pending(field, flatten(attribute(dataset, name), translated=True))
        for field, name in names.items()
    ]
    return [entry for entry in pending if entry.steps]
