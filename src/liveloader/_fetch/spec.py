"""The choice of the fastest fetcher for a dataset."""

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
from .per_sample import FetchOptions, SampleFetcher, plain_reader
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
    required: Sequence[Callable[[], object]]
    """The functions that load the kernels without which no batch can be made."""
    optional: Sequence[Callable[[], object]]

    def warm_up(self, fully: bool) -> None:
        """Load the required kernels before workers start, and if `fully` the optional ones."""
        for load in (*self.required, *(self.optional if fully else ())):
            load()


@dataclasses.dataclass(frozen=True)
class FetchSpec(FetchOptions):
    """The description of how to make batches, which can be sent to a worker process."""

    def __call__(self, monitor: RowMonitor) -> Fetcher:
        """Return a worker process's fetcher, for the dataset as `worker_init_fn` left it."""
        buffers, epoch_stamp = BufferPool(), self.epoch_stamp
        fetcher = self.prepare(buffers, monitor).fetcher

        def fetch(task: Task | StreamTask) -> FetchResult:
            nonlocal fetcher, epoch_stamp
            if task.epoch_stamp != epoch_stamp:
                epoch_stamp = task.epoch_stamp
                if propagate_set_epoch(self.datasets(), epoch_stamp[1]) and isinstance(task, Task):
                    fetcher = self.prepare(buffers, monitor).fetcher
            return fetcher(task)

        return GeneratorReporter(fetch, self.dataset, self.collate_fn)

    def datasets(self) -> list[Any]:
        return [self.dataset] if self.negatives is None else [self.dataset, self.negatives.source]

    def prepare(self, buffers: BufferPool, monitor: RowMonitor = unmonitored) -> CompiledFetcher:
        """Choose a fetcher for the current dataset. This reads no sample and loads no kernel."""
        anchors = self._prepare(buffers, monitor)
        if (wanted := self.negatives) is None:
            return anchors
        on_error: OnError = "raise" if self.on_error == "raise" else "skip"
        fold = Folding(wanted.collate_fn)
        changes = {"dataset": wanted.source, "collate_fn": fold.collate_fn}
        negatives = dataclasses.replace(
            self, **changes, on_error=on_error, fields=wanted.fields, reads_negatives=True
        )._prepare(buffers, monitor)
        notes = [Note(f"negatives: {step}", how) for step, how in negatives.execution.notes]
        paths = {anchors.execution.path, negatives.execution.path}
        path = min(paths, key=get_args(Path).index)
        if path == "fused" and len(paths) > 1:
            path = "partly fused"
        execution = ExecutionPath(path, [*anchors.execution.notes, *notes])
        fetcher = NegativesFetcher(wanted, anchors.fetcher, negatives.fetcher, fold)
        required = [*anchors.required, *negatives.required]
        optional = [*anchors.optional, *negatives.optional]
        return CompiledFetcher(fetcher, execution, required, optional)

    def _prepare(self, buffers: BufferPool, monitor: RowMonitor) -> CompiledFetcher:
        recognition = self._recognise()
        source, notes = recognition.source, list(recognition.notes)
        if source is None:
            return self._unfused(monitor, notes)
        loads = [program.prepare for program in recognition.programs], recognition.optional_kernels

        def by_sample(*, fuses_inputs: bool) -> Fetcher:
            reader = FusedReader(source, buffers, self.dataset, fuses_inputs=fuses_inputs)
            return SampleFetcher(self, reader, monitor, contextlib.nullcontext())

        obstacle = self._collate_obstacle()
        if not (recognition.runs_user_code or obstacle):
            fallback, has_steps = by_sample(fuses_inputs=True), bool(recognition.programs)
            fetcher = FusedFetcher(source, self.fields, buffers, fallback, has_steps=has_steps)
            if fetcher.stacks():
                return CompiledFetcher(fetcher, ExecutionPath("fused", notes), *loads)

        how = f"given a list of samples: {obstacle}" if obstacle else "given a list of samples"
        notes.append(Note(name_callable(self.collate_fn), how))
        execution = ExecutionPath("partly fused", notes)
        return CompiledFetcher(by_sample(fuses_inputs=False), execution, *loads)

    def _unfused(self, monitor: RowMonitor, notes: list[Note]) -> CompiledFetcher:
        compose_patches = ComposePatches(self.dataset if self.fuse else None)
        notes += compose_patches.notes()
        fetcher: Fetcher
        if isinstance(self.dataset, IterableDataset):
            fetcher = StreamFetcher(self, monitor, compose_patches)
        else:
            cached = CachedReader(self.dataset, self.cache) if self.cache and self.fuse else None
            notes += cached.notes if cached else []
            reader = plain_reader(cached.read) if cached and cached.read else None
            fetcher = SampleFetcher(self, reader, monitor, compose_patches)
        path = ExecutionPath("compiled per sample" if compose_patches else "as written", notes)
        return CompiledFetcher(fetcher, path, (), [compose_patches.load_kernels])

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
            if not is_builtin_collation(function) and _may_be_fused(kinds):
                return f"{name_callable(function)} was registered in default_collate_fn_map"
        return None


def _may_be_fused(kinds: type | tuple[type, ...]) -> bool:
    """Return whether the values or containers of a recognised dataset can be of these types."""
    libraries = ("builtins", "collections", "numbers", "numpy", "torch", "torchvision")
    every = kinds if isinstance(kinds, tuple) else (kinds,)
    return any(kind.__module__.partition(".")[0] in libraries for kind in every)
