"""The choice of the fastest fetcher for a dataset."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

from torch.utils.data import IterableDataset, default_collate

from .._collation.padding import PadCollate
from .._compat.torch_data import collate_functions, is_builtin_collation
from .._deferred.image_cache import ImageCache
from .._deferred.scope import Scope
from .._deferred.slots import BatchSlots
from .._negatives.fetcher import NegativesFetcher
from .._negatives.fold import Folding
from .._transforms.per_sample.notes import COMPILED, step_notes
from .._tree.identify import Note, Unrecognised
from .._tree.resolve import resolve
from .._tree.search import propagate_set_epoch
from .._tree.slices import load_kernels
from .._types import (
    BatchMemory,
    Fetcher,
    FetchResult,
    OnError,
    RowMonitor,
    StreamTask,
    Task,
    is_guess,
    unmonitored,
)
from .._util.messages import name_callable
from .buffers import BufferPool, PrivateMemory
from .cache_prefix import CachedReader
from .deferral import Deferral, collate_in_slots, why_not_deferred
from .fused import FusedFetcher, FusedReader
from .generator_reports import GeneratorReporter
from .guesses import Guesses, GuessingFetcher
from .in_bytes import ByteFetcher
from .padding import PaddingFetcher
from .per_sample import FetchOptions, Reader, SampleFetcher, plain_reader
from .sources.encoded_images import decoding_settings
from .sources.recognize import Recognition, recognise, recognise_sequences
from .stream import StreamFetcher
from .timing import TimedFetcher

Path = Literal["fused", "partly fused", "compiled per sample", "as written"]


class ExecutionPath(NamedTuple):
    """The tier that makes the batches, and how each step runs."""

    path: Path
    notes: Sequence[Note]


class CompiledFetcher(NamedTuple):
    fetcher: Fetcher
    execution: ExecutionPath
    required: Sequence[Callable[[], object]]
    """The functions that load the kernels without which no batch can be made."""
    optional: Sequence[Callable[[], object]]
    deferrals: Sequence[Deferral] = ()
    fill: Callable[[Task], object] | None = None
    """The fused part of the fetcher, if that has image pipelines for a guess to run."""

    def timed(self) -> Fetcher:
        """Return the fetcher, with an occasional batch timed if the user's code runs in it."""
        return self.fetcher if self.execution.path == "fused" else TimedFetcher(self.fetcher)

    def guessing(self, guesses: Guesses, monitor: RowMonitor = unmonitored) -> Fetcher:
        """Return the fetcher for a worker, which also makes and uses guesses."""
        if self.fill is None:
            return self.timed()
        return GuessingFetcher(self.timed(), self.fill, guesses, monitor)

    def warm_up(self, fully: bool) -> None:
        """Load the required kernels before workers start, and if `fully` the optional ones."""
        for load in (*self.required, *(self.optional if fully else ())):
            load()


@dataclasses.dataclass(frozen=True)
class FetchSpec(FetchOptions):
    """The description of how to make batches, which can be sent to a worker process."""

    sends_bytes: bool = False
    """Whether fused batches may hold `ByteImages`, which only a `DevicePrefetcher` finishes."""

    def __call__(self, monitor: RowMonitor, memory: BatchMemory) -> Fetcher:
        """Return a worker process's fetcher, for the dataset as `worker_init_fn` left it."""
        buffers, epoch_stamp = BufferPool(), self.epoch_stamp
        guesses = Guesses()
        fetcher = self.prepare(buffers, monitor, memory).guessing(guesses, monitor)
        if self.cache is not None:
            self.cache.take_counts()  # which are the parent's

        def fetch(task: Task | StreamTask) -> FetchResult:
            nonlocal fetcher, epoch_stamp
            if is_guess(task):  # which must call none of the user's code
                can_guess = isinstance(fetcher, GuessingFetcher)
                return fetcher(task) if can_guess else FetchResult(None, 0)
            if task.epoch_stamp != epoch_stamp:
                epoch_stamp = task.epoch_stamp
                if propagate_set_epoch(self.datasets(), epoch_stamp[1]) and isinstance(task, Task):
                    fetcher = self.prepare(buffers, monitor, memory).guessing(guesses, monitor)
            result = fetcher(task)
            return result._replace(cache_counts=self.cache.take_counts()) if self.cache else result

        return GeneratorReporter(fetch, self.dataset, self.collate_fn)

    def datasets(self) -> list[Any]:
        return [self.dataset] if self.negatives is None else [self.dataset, self.negatives.source]

    def prepare(
        self,
        buffers: BufferPool,
        monitor: RowMonitor = unmonitored,
        memory: BatchMemory | None = None,
    ) -> CompiledFetcher:
        """Choose a fetcher for the current dataset. This reads no sample and loads no kernel."""
        memory = memory or PrivateMemory(buffers)
        anchors = self._prepare(buffers, monitor, memory)
        if (wanted := self.negatives) is None:
            return anchors
        on_error: OnError = "raise" if self.on_error == "raise" else "skip"
        fold = Folding(wanted.collate_fn)
        changes = {"dataset": wanted.source, "collate_fn": fold.collate_fn}
        negatives = dataclasses.replace(
            self, **changes, on_error=on_error, fields=wanted.fields, reads_negatives=True
        )._prepare(buffers, monitor, memory)
        notes = [Note(f"negatives: {step}", how) for step, how in negatives.execution.notes]
        paths = {anchors.execution.path, negatives.execution.path}
        path = min(paths, key=get_args(Path).index)
        if path == "fused" and len(paths) > 1:
            path = "partly fused"
        execution = ExecutionPath(path, [*anchors.execution.notes, *notes])
        fetcher = NegativesFetcher(wanted, anchors.fetcher, negatives.fetcher, fold)
        required = [*anchors.required, *negatives.required]
        optional = [*anchors.optional, *negatives.optional]
        deferrals = [*anchors.deferrals, *negatives.deferrals]
        return CompiledFetcher(fetcher, execution, required, optional, deferrals, anchors.fill)

    def _prepare(
        self, buffers: BufferPool, monitor: RowMonitor, memory: BatchMemory
    ) -> CompiledFetcher:
        padding = self._padding(buffers, monitor)
        if isinstance(padding, CompiledFetcher):
            return padding
        recognition = self._recognise()
        source, notes = recognition.source, list(recognition.notes)
        if source is None:
            return self._unfused(monitor, memory, [padding] if padding else notes)
        required: list[Callable[[], object]] = [each.prepare for each in recognition.programs]
        loads = required, recognition.optional_kernels

        obstacle = padding.how.partition(": ")[2] if padding else self._collate_obstacle()
        if not (recognition.runs_user_code or obstacle):
            reader = FusedReader(source, buffers, self, fuses_inputs=True)
            fallback, has_steps = SampleFetcher(self, reader, monitor), bool(recognition.programs)
            kind = ByteFetcher if self.sends_bytes else FusedFetcher
            fetcher = kind(source, self.fields, buffers, fallback, has_steps=has_steps)
            if fetcher.stacks():
                if isinstance(fetcher, ByteFetcher):
                    notes += fetcher.notes()
                    required += fetcher.kernels()
                fill = fetcher.fill if recognition.has_pipelines else None
                return CompiledFetcher(fetcher, ExecutionPath("fused", notes), *loads, fill=fill)

        how = f"given a list of samples: {obstacle}" if obstacle else "given a list of samples"
        notes.append(Note(name_callable(self.collate_fn), how))
        execution = ExecutionPath("partly fused", notes)
        reader = FusedReader(source, buffers, self, fuses_inputs=False)
        deferral = self._deferring(reader, monitor, memory, caches=recognition.runs_user_code)
        fill = reader.fill if recognition.has_pipelines else None
        return CompiledFetcher(deferral, execution, *loads, [deferral], fill)

    def _padding(self, buffers: BufferPool, monitor: RowMonitor) -> CompiledFetcher | Note | None:
        """Return the fetcher that stands in for a `PadCollate`, or else why there is none."""
        is_indexed = self.batched and not isinstance(self.dataset, IterableDataset)
        if not (type(self.collate_fn) is PadCollate and self.fuse and is_indexed):
            return None
        recognition = recognise_sequences(self.dataset)
        if recognition.source is None:
            return recognition.notes[0]
        try:
            if obstacle := "it has a transform" * recognition.runs_user_code or _custom_collation():
                raise Unrecognised(obstacle)
            fallback = SampleFetcher(self, None, monitor)
            fetcher = PaddingFetcher(
                recognition.source, self.fields, buffers, fallback, self.collate_fn
            )
        except Unrecognised as reason:
            return Note(type(self.dataset).__name__, f"as written: {reason}")
        execution = ExecutionPath("fused", [*recognition.notes, Note("PadCollate", "fused")])
        return CompiledFetcher(fetcher, execution, [load_kernels], recognition.optional_kernels)

    def _unfused(
        self, monitor: RowMonitor, memory: BatchMemory, notes: list[Note]
    ) -> CompiledFetcher:
        is_stream = isinstance(self.dataset, IterableDataset)
        if not self.fuse:
            plain = (
                StreamFetcher(self, monitor) if is_stream else SampleFetcher(self, None, monitor)
            )
            return CompiledFetcher(plain, ExecutionPath("as written", notes), (), ())
        if obstacle := "PIL.Image" in sys.modules and why_not_deferred():
            notes.append(Note("Pillow", f"as written: {obstacle}"))
        notes += [] if obstacle else step_notes(self.dataset)
        cached = CachedReader(self.cache) if self.cache and not is_stream else None
        read = cached.of(resolve(self.dataset)) if cached else None
        notes += cached.notes if cached else []
        reader = plain_reader(read) if read else None
        deferral = self._deferring(reader, monitor, memory, caches=reader is None)
        is_compiled = any(note.how == COMPILED for note in notes)
        path = ExecutionPath("compiled per sample" if is_compiled else "as written", notes)
        return CompiledFetcher(deferral, path, (), (), [deferral])

    def _deferring(
        self, reader: Reader | None, monitor: RowMonitor, memory: BatchMemory, *, caches: bool
    ) -> Deferral:
        """Return a fetcher that goes sample by sample, with the user's images deferred."""
        scope, is_in_worker = Scope(slots=BatchSlots(memory)), monitor is not unmonitored
        scope.may_compile = self.may_compile
        if caches and self.cache is not None:
            scope.cache = ImageCache(
                self.cache.namespace(f"images {decoding_settings()}", self._identity())
            )
        is_stream = isinstance(self.dataset, IterableDataset)
        # A stream's samples are kept, and so cannot lie in a batch.
        stacks = self.collate_fn is default_collate and not is_stream
        collate_fn = collate_in_slots if stacks else self.collate_fn
        if self.collate_fn is not default_collate:
            collate_fn = memory.collating(collate_fn)
        options = dataclasses.replace(self, collate_fn=collate_fn)
        fetcher = (
            StreamFetcher(options, monitor)
            if is_stream
            else SampleFetcher(options, reader, monitor)
        )
        return Deferral(fetcher, scope, is_in_worker=is_in_worker, stacks=stacks)

    def _identity(self) -> str:
        """Return a text that tells the dataset from the others of a program, as a rule."""
        with contextlib.suppress(Exception):
            if not isinstance(self.dataset, IterableDataset):
                return f"{type(self.dataset).__qualname__} {len(self.dataset)}"
        return type(self.dataset).__qualname__

    def _recognise(self) -> Recognition:
        if not self.fuse:
            reason = "fuse=False"
        elif isinstance(self.dataset, IterableDataset):
            reason = "it is iterable"
        elif not self.batched:
            reason = "batch_size=None"
        else:
            return recognise(self.dataset, self.cache, unlike_parts=self.fuses_unlike_parts)
        note = Note(type(self.dataset).__name__, f"as written: {reason}")
        return Recognition(None, (), True, [note])

    def _collate_obstacle(self) -> str | None:
        return _custom_collation() if self.collate_fn is default_collate else "your own code"


def _custom_collation() -> str | None:
    """Return why `default_collate` may not do what torch's own does, or None."""
    if (functions := collate_functions()) is None:
        return "this version of torch does not show how it collates"
    for kinds, function in functions.items():
        if not is_builtin_collation(function) and _may_be_fused(kinds):
            return f"{name_callable(function)} was registered in default_collate_fn_map"
    return None


def _may_be_fused(kinds: type | tuple[type, ...]) -> bool:
    """Return whether the values or containers of a recognised dataset can be of these types."""
    libraries = ("builtins", "collections", "numbers", "numpy", "torch", "torchvision")
    every = kinds if isinstance(kinds, tuple) else (kinds,)
    return any(kind.__module__.partition(".")[0] in libraries for kind in every)
