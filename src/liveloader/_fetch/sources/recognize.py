"""Translating a dataset and its transforms into a source."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._deferred.scope import run_steps
from ..._transforms.dense.program import Program
from ..._transforms.dense.stored import Stored, load_taking_kernel
from ..._transforms.identify import flatten
from ..._transforms.per_sample.notes import step_notes
from ..._transforms.pipeline import Pipeline
from ..._transforms.table import why_no_kernel
from ..._tree.arrow_columns import HUGGING_FACE
from ..._tree.identify import Note, Unrecognised, attribute, origin
from ..._tree.nodes import Concat, Map, Node, Select, Zip
from ..._tree.resolve import FILES, PACKED, TENSORS, resolve
from ..._tree.slices import load_kernels
from ..._types import CacheProvider
from ..._util.fields import on_field
from ..._util.messages import name_callable
from ..._util.stopwatch import as_step
from ..cache_prefix import CachedReader
from .base import (
    ColumnSource,
    ConcatSource,
    MappedSource,
    SelectSource,
    Source,
    ZipSource,
    are_alike,
)
from .columns import ARRAYS, columns_of, stored_indices
from .files import FileSource, file_columns, file_table
from .fusing import DECLARED, Fuser, Pending
from .located import LocatedArrow, LocatedFiles
from .packs import PackSource
from .unlike import AsWrittenSource, BoxedSource


class Recognition(NamedTuple):
    source: Source | None
    """The dataset's source, or None if the dataset must be read as written."""
    programs: Sequence[Program | Pipeline]
    runs_user_code: bool
    notes: Sequence[Note]
    optional_kernels: Sequence[Callable[[], None]] = ()
    """Functions that each load a kernel which the source can do without."""

    @property
    def has_pipelines(self) -> bool:
        """Whether images are decoded, resampled or the like, which takes longer than a copy."""
        return any(isinstance(program, Pipeline) for program in self.programs)


def recognise(
    dataset: Any, cache: CacheProvider | None = None, *, unlike_parts: bool = False
) -> Recognition:
    """Return a source that gives what `dataset` gives right now, or the reason for none.

    With `unlike_parts`, each part of a concatenation is fused if it can be, whatever the others.
    """
    return _recognition(dataset, _Translator(cache, unlike_parts))


def recognise_sequences(dataset: Any) -> Recognition:
    """Return a source that gives where the stored sequences lie, in place of their values."""
    return _recognition(dataset, _LocatingTranslator(None, unlike_parts=False))


def _recognition(dataset: Any, translator: _Translator) -> Recognition:
    try:
        source = translator.translate(resolve(dataset), [])
    except Unrecognised as reason:
        return Recognition(None, (), True, [Note(translator.current, f"as written: {reason}")])
    notes = list(dict.fromkeys(translator.notes))
    gains = translator.programs or translator.reads_files or translator.has_unlike_parts
    if translator.runs_user_code and not gains:
        reason_given = next(note for note in notes if note.how.startswith("per sample"))
        how = f"as written: it begins with {reason_given.step}, which runs {reason_given.how}"
        return Recognition(None, (), True, [Note(type(dataset).__name__, how)])
    optional = translator.optional_kernels
    is_per_sample = translator.runs_user_code or translator.has_unlike_parts
    return Recognition(source, translator.programs, is_per_sample, notes, optional)


class _Translator:
    _leaves: tuple[str, ...] = (TENSORS, FILES, PACKED)

    def __init__(self, cache: CacheProvider | None, unlike_parts: bool) -> None:
        self._fuser, self._takes_unlike_parts = Fuser(cache), unlike_parts
        self._cached = CachedReader(cache) if cache and unlike_parts else None
        self._is_declared = False
        """Whether a dataset around the current node is declared deterministic."""
        self.notes, self.programs = self._fuser.notes, self._fuser.programs
        self.optional_kernels: list[Callable[[], None]] = []
        self.runs_user_code = self.reads_files = self.has_unlike_parts = False
        self.current = ""

    def translate(self, node: Node, pending: list[Pending]) -> Source:
        """Return the source for a node. `pending` has the transforms of the datasets around it."""
        self._admit(node)
        if isinstance(node, Select):
            indices = stored_indices(node.indices)
            return SelectSource(self.translate(node.child(), pending), indices)
        if isinstance(node, Concat):
            parts = self._parts(node, pending)
            self.current = type(node.dataset).__name__
            if len(node.ends) != len(parts):
                raise Unrecognised(f"its {node.rule.indices} do not match its {node.rule.inner}")
            return ConcatSource(parts, node.ends)
        if isinstance(node, Zip):
            names = list(node.inner) if isinstance(node.inner, dict) else None
            parts = [self.translate(child, []) for child in node.children()]
            rest = [entry._replace(obstacle="it takes a whole sample") for entry in pending]
            return self._finish(ZipSource(parts, names), rest)
        own = _transforms_of(node)
        if not isinstance(node, Map):
            return self._leaf(node, [*own, *pending])
        if node.deterministic and any(why_no_kernel(step) for entry in own for step in entry.steps):
            raise Unrecognised(DECLARED)
        outer, self._is_declared = self._is_declared, self._is_declared or node.deterministic
        try:
            return self.translate(node.child(), [*own, *pending])
        finally:
            self._is_declared = outer

    def _parts(self, node: Concat, pending: list[Pending]) -> list[Source]:
        if not self._takes_unlike_parts:
            return [self.translate(child, pending) for child in node.children()]
        parts = [self._part(child, pending) for child in node.children()]
        if not any(part.specs for part in parts):
            self.current = type(node.dataset).__name__
            raise Unrecognised("none of its parts can be read in whole batches")
        if are_alike(parts):
            return parts
        self.has_unlike_parts = True
        return [BoxedSource(part) for part in parts]

    def _part(self, node: Node, pending: list[Pending]) -> Source:
        """Return a part's source, which reads it as written if it cannot be fused."""
        notes, programs = len(self.notes), len(self.programs)
        try:
            return self.translate(node, pending)
        except Unrecognised as reason:
            del self.notes[notes:], self.programs[programs:]
            self.notes += [Note(self.current, f"as written: {reason}"), *step_notes(node.given)]
        read = None
        if self._cached is not None:
            read = self._cached.of(node, all_declared=self._is_declared)
            self.notes += self._cached.notes
        source = AsWrittenSource(read or functools.partial(operator.getitem, node.given))
        obstacle = "its input comes from a dataset that runs as written"
        return self._finish(source, [entry._replace(obstacle=obstacle) for entry in pending])

    def _admit(self, node: Node) -> None:
        """Note a node in the report, or raise if its rule may not hold for the whole epoch."""
        dataset, rule = node.dataset, node.rule
        if dataset is not node.given:
            self.notes.append(Note(type(node.given).__name__, "registered as what follows"))
        self.current = type(dataset).__name__
        is_known = rule.transforms or node.owner in self._leaves or type(dataset) in ARRAYS
        if not (rule.inner or is_known):
            raise Unrecognised("its __getitem__ is not one that liveloader recognises")
        batched = getattr(dataset, "__getitems__", None)
        if batched and origin(batched) != f"{node.owner}.__getitems__":
            raise Unrecognised("it has a __getitems__ of its own")
        for name in filter(None, (rule.indices, *rule.transforms.values(), rule.inner)):
            attribute(dataset, name)
        self.notes.append(Note(self.current, "read in whole batches"))

    def _leaf(self, node: Node, pending: list[Pending]) -> Source:
        dataset = node.dataset
        if node.owner == PACKED:
            source, self.reads_files = PackSource(dataset), True
            self.optional_kernels.append(load_kernels)
            return self._finish(source, pending)
        if node.owner == FILES:
            table, self.reads_files = file_table(dataset), True
            self.optional_kernels.append(table.load_kernel)
            columns, layout = file_columns(dataset), table.layout.tree
            rest = self._fuser.fuse(columns, layout, pending)
            return self._finish(FileSource(columns, layout, table), rest)
        columns = columns_of(node)
        layout = None if type(dataset) in ARRAYS else (None,) * len(columns)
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
            function = as_step(steps[0]) if field is None else functools.partial(run_steps, steps)
            functions.append(on_field(field, function))
            for step in steps:
                reason = why_no_kernel(step) or obstacle or "it follows a step that runs per sample"
                self.notes.append(Note(name_callable(step), f"per sample: {reason}"))
                obstacle = None
            self.runs_user_code = True
        return MappedSource(source, functions) if functions else source


class _LocatingTranslator(_Translator):
    _leaves = (*_Translator._leaves, HUGGING_FACE)

    def _leaf(self, node: Node, pending: list[Pending]) -> Source:
        if pending:
            raise Unrecognised("it has a transform")
        if node.owner == HUGGING_FACE:
            return LocatedArrow(node.dataset)
        if node.owner != FILES:
            return super()._leaf(node, pending)
        source = LocatedFiles(node.dataset)
        self.optional_kernels.append(file_table(node.dataset).load_kernel)
        return source


def _transforms_of(node: Node) -> list[Pending]:
    pending = [
        Pending(field, [step] if field is None else flatten(step, translated=True))
        for field, step in node.transforms()
    ]
    return [entry for entry in pending if entry.steps]
