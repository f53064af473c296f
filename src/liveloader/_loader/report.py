"""The statistics of a loader's epochs, and the report that shows them."""

from __future__ import annotations

import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from html import escape

from .._cache.sample_cache import SampleCache
from .._compat.frames import warn_caller
from .._edits.store import Edits
from .._fetch.spec import ExecutionPath
from .._types import BadSample, FetchResult
from .._util.compile_clock import Span, compiling, seconds_within
from .._util.messages import html_table, name_key
from .observations import Observations
from .repeats import RepeatDetector

_MAX_LISTED = 1000
_MAX_PRINTED = 100
_ENOUGH_TO_JUDGE = 2000
"""The number of samples after which an empty cache warns, unless an epoch ends sooner."""


class Report(str):
    """The text of `loader.report()`.

    Attributes:
        path: "fused", "partly fused", "compiled per sample" or "as written": what ran, or
            before any batch what is expected.
        bad_samples: The error of each index that was skipped or substituted, as (index, text).
        waited: The seconds that training has spent in `iter()` and `next()`, apart from those
            in which kernels were being compiled.
        waiting_share: That, as a share of the time from each epoch's start to its last batch.
    """

    path: str
    bad_samples: list[tuple[object, str]]
    waited: float
    waiting_share: float
    _parts: tuple[str, list[list[str]], list[str]]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        title, steps, lines = self._parts
        rest = "".join(f'<div style="white-space:pre-wrap">{escape(line)}</div>' for line in lines)
        return f"<div>{html_table(title, steps)}{rest}</div>"


@dataclass
class Statistics:
    """The counts and timings that a loader's iterators keep for `report()`."""

    seen: Observations | None = None
    """What the latest workers have done, unless a change has outdated those."""
    workers: str = ""
    epochs: int = 0
    batches: int = 0
    samples: int = 0
    waited: float = 0.0
    elapsed: float = 0.0
    compiled: float = 0.0
    """The seconds of waiting for the compiler, which are in neither of the two above."""
    workers_compile_spans: set[Span] = field(default_factory=set)
    bad_count: int = 0
    bad_samples: dict[str, BadSample] = field(default_factory=dict)
    shortfall: str = ""
    has_warned_of_length: bool = False
    has_warned_of_cache: bool = False
    deaths: int = 0
    image_counts: Counter[str] = field(default_factory=Counter)
    repeats: RepeatDetector = field(default_factory=RepeatDetector)

    def count_epoch(self, setup_seconds: float) -> None:
        self.epochs += 1
        now = time.perf_counter()
        self.count_wait(now - setup_seconds, now, now - setup_seconds)

    def count_wait(self, started: float, now: float, counted_until: float) -> None:
        """Count a wait from `started` to `now`, and the epoch's time since `counted_until`."""
        if compiling.busy_until > started or self.workers_compile_spans:
            spans = (*compiling.spans, *self.workers_compile_spans)
            seconds = seconds_within(spans, started, now)
            self.compiled += seconds
            now -= seconds
        self.waited += now - started
        self.elapsed += now - counted_until

    def expect(self, execution: ExecutionPath, cache: SampleCache | None, *, fuse: bool) -> None:
        """Take note of how new workers will make their batches."""
        if self.seen is None or (self.seen.expected, self.seen.cache) != (execution, cache):
            self.seen = Observations(execution, cache, fuse=fuse)
            self.judge_cache()

    def observe(self, result: FetchResult) -> None:
        if result.compile_spans:
            self.workers_compile_spans.update(result.compile_spans)
        if result.image_counts:
            self.image_counts.update(result.image_counts)
        if (seen := self.seen) is not None:
            before = seen.samples
            seen.record(result, self.epochs)
            if before < _ENOUGH_TO_JUDGE <= seen.samples:
                self.judge_cache()

    def judge_cache(self) -> None:
        """Warn, once, if there is a cache that has kept nothing and will not."""
        if (
            self.seen
            and not self.has_warned_of_cache
            and (why := self.seen.why_nothing_is_cached())
        ):
            self.has_warned_of_cache = True
            warn_caller(f"cache= keeps nothing, since {why}")

    def record_death(self, message: str) -> None:
        """Count a worker that died and was replaced without an error."""
        self.deaths += 1
        warnings.warn(f"{message}\nA new worker has taken over its samples.", stacklevel=4)

    def record(self, bad_samples: Sequence[BadSample]) -> None:
        self.bad_count += len(bad_samples)
        for bad in bad_samples:
            if len(self.bad_samples) < _MAX_LISTED:
                self.bad_samples[name_key(bad.key)] = bad

    def report(
        self, seen: Observations, workers: str, edits: Edits, advice: Iterable[str]
    ) -> Report:
        execution = seen.execution()
        is_guess = not seen.samples and execution.path in ("compiled per sample", "as written")
        title = f"Path: {execution.path}, {workers}{' (expected)' * is_guess}"
        width = max(len(note.step) for note in execution.notes)
        steps = [f"  {step:<{width}}  {how}" for step, how in execution.notes]
        lines = [*self._lines(), *([] if edits.is_empty() else [repr(edits)]), *seen.lines()]
        lines += [] if seen.cache is None else [seen.cache_line(seen.cache)]
        lines += advice
        report = Report("\n".join([title, *steps, *lines]))
        report.path, report._parts = (
            execution.path,
            (title, list(map(list, execution.notes)), lines),
        )
        report.bad_samples = [(bad.key, bad.error) for bad in self.bad_samples.values()]
        report.waited, report.waiting_share = self.waited, self._waiting_share()
        return report

    def _waiting_share(self) -> float:
        return self.waited / self.elapsed if self.elapsed else 0.0

    def _lines(self) -> Iterator[str]:
        if self.epochs:
            yield (
                f"Delivered: {self.samples:,} samples in {self.batches:,} batches, over "
                f"{self.epochs:,} epoch{'s' * (self.epochs != 1)}"
            )
            yield (
                f"Waiting for data: {self.waited:.3f} s, or {self._waiting_share():.0%} of the "
                f"{self.elapsed:.3f} s that the epochs took"
            )
        if self.compiled:
            yield (
                f"Waiting for kernels to compile: {self.compiled:.1f} s more. "
                "python -m liveloader compile does that beforehand"
            )
        if self.shortfall:
            yield self.shortfall
        if self.deaths:
            yield f"Workers that died and were replaced: {self.deaths:,}"
        if self.bad_count:
            yield f"Bad samples: {self.bad_count:,} reads failed"
            for name, bad in list(self.bad_samples.items())[:_MAX_PRINTED]:
                yield f"  index {name}: {bad.error}"
            if len(self.bad_samples) > _MAX_PRINTED:
                yield "  and more: see report().bad_samples"
