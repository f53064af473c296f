"""What a loader has done, and how it tells the user."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from .._edits import Edits
from .._maker import Route
from .._messages import name_key
from .._types import BadSample

_MAX_LISTED = 1000
_MAX_PRINTED = 100


class Report(str):
    """The text of `loader.report()`.

    Attributes:
        path: "fused", "partly fused", "compiled per sample" or "as written".
        bad_samples: The error of each index that was skipped or substituted, as (index, text).
    """

    path: str
    bad_samples: list[tuple[object, str]]

    def __repr__(self) -> str:
        return str(self)


@dataclass
class Journal:
    """Kept by a loader's iterators."""

    route: Route | None = None
    workers: str = ""
    epochs: int = 0
    batches: int = 0
    samples: int = 0
    waited: float = 0.0
    bad_count: int = 0
    bad_samples: dict[str, BadSample] = field(default_factory=dict)
    shortfall: str = ""

    def record(self, bad_samples: Sequence[BadSample]) -> None:
        self.bad_count += len(bad_samples)
        for bad in bad_samples:
            if len(self.bad_samples) < _MAX_LISTED:
                self.bad_samples[name_key(bad.key)] = bad

    def report(self, route: Route, workers: str, edits: Edits, cache: object) -> Report:
        lines = [*self._lines(route, workers), *([] if edits.is_empty() else [repr(edits)])]
        lines += [] if cache is None else [str(cache)]
        report = Report("\n".join(lines))
        report.path = route.path
        report.bad_samples = [(bad.key, bad.error) for bad in self.bad_samples.values()]
        return report

    def _lines(self, route: Route, workers: str) -> Iterator[str]:
        yield f"Path: {route.path}, {workers}"
        width = max(len(note.step) for note in route.notes)
        for step, how in route.notes:
            yield f"  {step:<{width}}  {how}"
        if self.epochs:
            yield (
                f"Delivered: {self.samples:,} samples in {self.batches:,} batches, over "
                f"{self.epochs:,} epoch{'s' * (self.epochs != 1)}; "
                f"{self.waited:.3f} s spent waiting for them"
            )
        if self.shortfall:
            yield self.shortfall
        if self.bad_count:
            yield f"Bad samples: {self.bad_count:,} reads failed"
            for name, bad in list(self.bad_samples.items())[:_MAX_PRINTED]:
                yield f"  index {name}: {bad.error}"
            if len(self.bad_samples) > _MAX_PRINTED:
                yield "  and more: see report().bad_samples"
