"""Choosing the fastest way to make a dataset's batches."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

from torch.utils.data import IterableDataset
from torch.utils.data._utils import collate as collation

from .._adapters import Keeping, Note, Recognition, StandIns, recognise, tell_epoch
from .._messages import name_callable
from .._types import Made, Maker, OnError, Shelves, StreamTask, Task, Told, Watch, unwatched
from .buffers import BufferPool
from .folding import Folding
from .fused import FusedMaker, FusedReader
from .generators import GeneratorReporter
from .negatives import NegativeRecipe, WithNegatives
from .reading import Reader, plain_reader
from .samples import SampleMaker
from .seeding import Seeding
from .stream import StreamMaker

Path = Literal["fused", "partly fused", "compiled per sample", "as written"]


class Route(NamedTuple):
    """The tier that makes the batches, and how each step runs."""

    path: Path
    notes: Sequence[Note]


class Prepared(NamedTuple):
    maker: Maker
    route: Route
    warm_up: Callable[[bool], None]
    """Gets kernels ready, before workers start. Told if even optional ones are worth the wait."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that it takes to make batches. It can be sent to a worker process."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    drop_last: bool
    fuse: bool
    on_error: OnError
    told: Told
    negatives: NegativeRecipe | None = None
    fields: Sequence[Any] | None = None
    """The only ones to deliver."""
    shelves: Shelves | None = None
    reads_negatives: bool = False

    def __call__(self, watch: Watch) -> Maker:
        """The maker of a worker process, for the dataset as `worker_init_fn` left it."""
        buffers, told = BufferPool(), self.told
        maker = self.prepare(buffers, watch).maker

        def make(task: Task | StreamTask) -> Made:
            nonlocal maker, told
            if task.told != told:
                told = task.told
                if tell_epoch(self.datasets(), told[1]) and isinstance(task, Task):
                    maker = self.prepare(buffers, watch).maker
            return maker(task)

        return GeneratorReporter(make, self.dataset, self.collate_fn)

    def datasets(self) -> list[Any]:
        return [self.dataset] if self.negatives is None else [self.dataset, self.negatives.source]

    def prepare(self, buffers: BufferPool, watch: Watch = unwatched) -> Prepared:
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
        notes = [Note(f"negatives: {step}", how) for step, how in negatives.route.notes]
        paths = {anchors.route.path, negatives.route.path}
        path = min(paths, key=get_args(Path).index)
        if path == "fused" and len(paths) > 1:
            path = "partly fused"

        def warm_up(worth_it: bool) -> None:
            anchors.warm_up(worth_it)
            negatives.warm_up(worth_it)

        route = Route(path, [*anchors.route.notes, *notes])
        return Prepared(WithNegatives(wanted, anchors.maker, negatives.maker, fold), route, warm_up)

    def _prepare(self, buffers: BufferPool, watch: Watch) -> Prepared:
        recognition = self._recognise()
        source, notes = recognition.source, list(recognition.notes)
        if source is None:
            stand_ins = StandIns(self.dataset if self.fuse else None)
            notes += stand_ins.notes()
            keeping = self._keeping()
            notes += keeping.notes if keeping else []
            route = Route("compiled per sample" if stand_ins else "as written", notes)
            return Prepared(
                self._as_written(watch, stand_ins, keeping.read if keeping else None),
                route,
                lambda worth_it: stand_ins.load_kernels() if worth_it else None,
            )

        def warm_up(worth_it: bool) -> None:
            for program in recognition.programs:
                program.prepare()
            for load in recognition.optional_kernels if worth_it else ():
                load()

        def by_sample(*, fuses_inputs: bool) -> Maker:
            reader = FusedReader(source, buffers, self.dataset, fuses_inputs=fuses_inputs)
            return self._by_sample(reader, watch, contextlib.nullcontext(), is_plain=False)

        obstacle = self._collate_obstacle()
        if not (recognition.runs_user_code or obstacle):
            fallback, has_steps = by_sample(fuses_inputs=True), bool(recognition.programs)
            maker = FusedMaker(source, self.fields, buffers, fallback, has_steps=has_steps)
            if maker.stacks():
                return Prepared(maker, Route("fused", notes), warm_up)

        how = f"given a list of samples: {obstacle}" if obstacle else "given a list of samples"
        notes.append(Note(name_callable(self.collate_fn), how))
        return Prepared(by_sample(fuses_inputs=False), Route("partly fused", notes), warm_up)

    def _keeping(self) -> Keeping | None:
        if self.shelves is None or not self.fuse or isinstance(self.dataset, IterableDataset):
            return None
        return Keeping(self.dataset, self.shelves)

    def _recognise(self) -> Recognition:
        if not self.fuse:
            reason = "fuse=False"
        elif isinstance(self.dataset, IterableDataset):
            reason = "it is iterable"
        elif not self.batched:
            reason = "batch_size=None"
        else:
            return recognise(self.dataset, self.shelves)
        note = Note(type(self.dataset).__name__, f"as written: {reason}")
        return Recognition(None, (), True, [note])

    def _collate_obstacle(self) -> str | None:
        if self.collate_fn is not collation.default_collate:
            return "your own code"
        for kinds, function in collation.default_collate_fn_map.items():
            module = getattr(function, "__module__", None) or ""
            if not module.startswith((collation.__name__, "liveloader.")) and _meets_ours(kinds):
                return f"{name_callable(function)} was registered in default_collate_fn_map"
        return None

    def _as_written(self, watch: Watch, stand_ins: Any, read: Callable[[Any], Any] | None) -> Maker:
        if not isinstance(self.dataset, IterableDataset):
            return self._by_sample(
                plain_reader(self.dataset, read), watch, stand_ins, is_plain=read is None
            )
        seeding = Seeding(self.dataset, shares_process=watch is unwatched)
        return StreamMaker(self, watch, stand_ins, seeding)

    def _by_sample(self, reader: Reader, watch: Watch, stand_ins: Any, *, is_plain: bool) -> Maker:
        seeding = Seeding(self.dataset, shares_process=watch is unwatched)
        return SampleMaker(self, reader, watch, stand_ins, seeding, is_plain=is_plain)


def _meets_ours(kinds: type | tuple[type, ...]) -> bool:
    """Whether the values or containers of a recognised dataset can be of these types."""
    libraries = ("builtins", "collections", "numbers", "numpy", "torch", "torchvision")
    every = kinds if isinstance(kinds, tuple) else (kinds,)
    return any(kind.__module__.partition(".")[0] in libraries for kind in every)
