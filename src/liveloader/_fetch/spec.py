"""Choosing the fastest way to make a dataset's batches."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

from torch.utils.data import IterableDataset, default_collate

from .._compat.torch_data import collate_functions, is_builtin_collation
from .._negatives.fetcher import NegativesFetcher
from .._negatives.fold import Folding
from .._transforms.per_sample.compose_patch import ComposePatches
from .._tree.identify import Note
from .._tree.search import propagate_set_epoch
from .._types import Fetcher, FetchResult, OnError, RowMonitor, StreamTask, Task, unmonitored
from .._util.messages import name_callable
from .buffers import BufferPool
from .cache_prefix import CachedReader
from .fused import FusedFetcher, FusedReader
from .generator_reports import GeneratorReporter
from .per_sample import SampleFetcher
from .reading import FetchOptions, Reader, plain_reader
from .seeding import Seeding
from .sources.recognize import Recognition, recognise
from .stream import StreamFetcher

Path = Literal["fused", "partly fused", "compiled per sample", "as written"]


class ExecutionPath(NamedTuple):
    """The tier that makes the batches, and how each step runs."""

    path: Path
    notes: Sequence[Note]


class CompiledFetcher(NamedTuple):
    fetcher: Fetcher
    execution: ExecutionPath
    warm_up: Callable[[bool], None]
    """Gets kernels ready, before workers start. Told if even optional ones are worth the wait."""


@dataclasses.dataclass(frozen=True)
class FetchSpec(FetchOptions):
    """All that it takes to make batches. It can be sent to a worker process."""

    def __call__(self, watch: RowMonitor) -> Fetcher:
        """The maker of a worker process, for the dataset as `worker_init_fn` left it."""
        buffers, epoch_stamp = BufferPool(), self.epoch_stamp
        fetcher = self.prepare(buffers, watch).fetcher

        def make(task: Task | StreamTask) -> FetchResult:
            nonlocal fetcher, epoch_stamp
            if task.epoch_stamp != epoch_stamp:
                epoch_stamp = task.epoch_stamp
                if propagate_set_epoch(self.datasets(), epoch_stamp[1]) and isinstance(task, Task):
                    fetcher = self.prepare(buffers, watch).fetcher
            return fetcher(task)

        return GeneratorReporter(make, self.dataset, self.collate_fn)

    def datasets(self) -> list[Any]:
        return [self.dataset] if self.negatives is None else [self.dataset, self.negatives.source]

    def prepare(self, buffers: BufferPool, watch: RowMonitor = unmonitored) -> CompiledFetcher:
        """Look at the dataset as it is now. This reads no sample and loads no kernel."""
        anchors = self._prepare(buffers, watch)
        if (wanted := self.negatives) is None:
            return anchors
        on_error: OnError = "raise" if self.on_error == "raise" else "skip"
        fold = Folding(wanted.collate_fn)
        changes = {"dataset": wanted.source, "collate_fn": fold.collate_fn}
        negatives = dataclasses.replace(
            self, **changes, on_error=on_error, fields=wanted.fields, reads_negatives=True
        )._prepare(buffers, watch)
        notes = [Note(f"negatives: {step}", how) for step, how in negatives.execution.notes]
        paths = {anchors.execution.path, negatives.execution.path}
        path = min(paths, key=get_args(Path).index)
        if path == "fused" and len(paths) > 1:
            path = "partly fused"

        def warm_up(worth_it: bool) -> None:
            anchors.warm_up(worth_it)
            negatives.warm_up(worth_it)

        execution = ExecutionPath(path, [*anchors.execution.notes, *notes])
        return CompiledFetcher(
            NegativesFetcher(wanted, anchors.fetcher, negatives.fetcher, fold), execution, warm_up
        )

    def _prepare(self, buffers: BufferPool, watch: RowMonitor) -> CompiledFetcher:
        recognition = self._recognise()
        source, notes = recognition.source, list(recognition.notes)
        if source is None:
            compose_patches = ComposePatches(self.dataset if self.fuse else None)
            notes += compose_patches.notes()
            cached = self._cached()
            notes += cached.notes if cached else []
            execution = ExecutionPath(
                "compiled per sample" if compose_patches else "as written", notes
            )
            return CompiledFetcher(
                self._as_written(watch, compose_patches, cached.read if cached else None),
                execution,
                lambda worth_it: compose_patches.load_kernels() if worth_it else None,
            )

        def warm_up(worth_it: bool) -> None:
            for program in recognition.programs:
                program.prepare()
            for load in recognition.optional_kernels if worth_it else ():
                load()

        def by_sample(*, fuses_inputs: bool) -> Fetcher:
            reader = FusedReader(source, buffers, self.dataset, fuses_inputs=fuses_inputs)
            return self._by_sample(reader, watch, contextlib.nullcontext(), is_plain=False)

        obstacle = self._collate_obstacle()
        if not (recognition.runs_user_code or obstacle):
            fallback, has_steps = by_sample(fuses_inputs=True), bool(recognition.programs)
            fetcher = FusedFetcher(source, self.fields, buffers, fallback, has_steps=has_steps)
            if fetcher.stacks():
                return CompiledFetcher(fetcher, ExecutionPath("fused", notes), warm_up)

        how = f"given a list of samples: {obstacle}" if obstacle else "given a list of samples"
        notes.append(Note(name_callable(self.collate_fn), how))
        return CompiledFetcher(
            by_sample(fuses_inputs=False), ExecutionPath("partly fused", notes), warm_up
        )

    def _cached(self) -> CachedReader | None:
        if self.cache is None or not self.fuse or isinstance(self.dataset, IterableDataset):
            return None
        return CachedReader(self.dataset, self.cache)

    def _recognise(self) -> Recognition:
        if not self.fuse:
            reason = "fuse=False"
        elif isinstance(self.dataset, IterableDataset):
            reason = "it is iterable"
        elif not self.batched:
            reason = "batch_size=None"
        else:
            return recognise(self.dataset, self.cache)
        note = Note(type(self.dataset).__name__, f"as written: {reason}")
        return Recognition(None, (), True, [note])

    def _collate_obstacle(self) -> str | None:
        if self.collate_fn is not default_collate:
            return "your own code"
        if (functions := collate_functions()) is None:
            return "this version of torch does not show how it collates"
        for kinds, function in functions.items():
            if not is_builtin_collation(function) and _meets_ours(kinds):
                return f"{name_callable(function)} was registered in default_collate_fn_map"
        return None

    def _as_written(
        self, watch: RowMonitor, compose_patches: Any, read: Callable[[Any], Any] | None
    ) -> Fetcher:
        if not isinstance(self.dataset, IterableDataset):
            return self._by_sample(
                plain_reader(self.dataset, read), watch, compose_patches, is_plain=read is None
            )
        seeding = Seeding(self.dataset, shares_process=watch is unmonitored)
        return StreamFetcher(self, watch, compose_patches, seeding)

    def _by_sample(
        self, reader: Reader, watch: RowMonitor, compose_patches: Any, *, is_plain: bool
    ) -> Fetcher:
        seeding = Seeding(self.dataset, shares_process=watch is unmonitored)
        return SampleFetcher(self, reader, watch, compose_patches, seeding, is_plain=is_plain)


def _meets_ours(kinds: type | tuple[type, ...]) -> bool:
    """Whether the values or containers of a recognised dataset can be of these types."""
    libraries = ("builtins", "collections", "numbers", "numpy", "torch", "torchvision")
    every = kinds if isinstance(kinds, tuple) else (kinds,)
    return any(kind.__module__.partition(".")[0] in libraries for kind in every)
