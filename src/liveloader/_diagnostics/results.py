"""What `diagnose` returns, as text, as HTML and as plain values."""

from __future__ import annotations

import base64
import dataclasses
import html
import io
import textwrap
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from .._util.messages import html_table

Kind = Literal[
    "frozen-augmentation",
    "duplicated-randomness",
    "duplicated-samples",
    "sorted-labels",
    "bad-values",
    "unreadable-sample",
    "clipped-images",
    "copied-objects",
]
_BAR = 24
_PARAGRAPH = textwrap.TextWrapper(100, "  ", "  ", break_long_words=False, break_on_hyphens=False)
_CLEAR_GAIN = 1.1


class Finding(NamedTuple):
    """Something that is wrong with a loader, and what to do about it."""

    kind: Kind
    message: str
    remedy: str


class StepTime(NamedTuple):
    name: str
    seconds: float
    """The time that the step takes for one sample."""


class Rate(NamedTuple):
    workers: int | None
    samples_per_second: float
    path: str | None
    """The `report().path` of a liveloader DataLoader, or None for any other loader."""
    is_as_given: bool = False


class Scanned(NamedTuple):
    samples: int
    length: int | None


@dataclasses.dataclass(repr=False)
class Diagnosis:
    """The result of `diagnose`. Print it, or show it in a notebook, for the full report.

    Attributes:
        findings: Each has a `kind`, a `message` and a `remedy`.
        steps: The `name` of each step as written, and its `seconds` for one sample.
        rates: Each measured loader's `workers` and `samples_per_second`.
        unfinished: The checks that could not be done, with the reasons.
    """

    findings: list[Finding] = dataclasses.field(default_factory=list)
    steps: list[StepTime] = dataclasses.field(default_factory=list)
    rates: list[Rate] = dataclasses.field(default_factory=list)
    unfinished: list[str] = dataclasses.field(default_factory=list)
    _scanned: Scanned | None = None
    _sheet: Any = None

    @property
    def best_workers(self) -> int | None:
        """The best `num_workers` for the given loader: the fewest within 10% of the top rate."""
        own = [rate for rate in self.rates if (rate.path is None) == (self.rates[0].path is None)]
        fastest = max((rate.samples_per_second for rate in own), default=0)
        good = [rate for rate in own if rate.samples_per_second * _CLEAR_GAIN >= fastest]
        return min((rate.workers for rate in good if rate.workers is not None), default=None)

    @property
    def gain(self) -> float | None:
        """liveloader's speed-up with the same workers, or None if the loader is liveloader's."""
        for rate in self.rates[1:]:
            if rate.workers == self.rates[0].workers and self.rates[0].samples_per_second:
                return rate.samples_per_second / self.rates[0].samples_per_second
        return None

    def to_dict(self) -> dict[str, Any]:
        """Return the diagnosis as plain values, which `json` can write."""
        lists = {name: getattr(self, name) for name in ("findings", "steps", "rates")}
        return {
            **{name: [entry._asdict() for entry in entries] for name, entries in lists.items()},
            "best_workers": self.best_workers,
            "gain": self.gain,
            "samples_checked": self._scanned and self._scanned.samples,
            "unfinished": self.unfinished,
        }

    def _headline(self) -> str:
        count = len(self.findings)
        headline = f"{count or 'No'} finding{'s' * (count != 1)}"
        if self._scanned is not None:
            samples, length = self._scanned
            headline += f", from {samples:,}{f' of {length:,}' if length else ''} samples"
        return headline + (". Not all checks finished" if self.unfinished else "")

    def _step_rows(self) -> Iterator[list[str]]:
        total = sum(step.seconds for step in self.steps)
        for name, seconds in self.steps:
            share = seconds / total
            yield [name, f"{seconds * 1e6:,.1f} µs", f"{share:.0%}", "█" * round(share * _BAR)]

    def _rate_rows(self) -> Iterator[list[str]]:
        for workers, rate, path, is_as_given in self.rates:
            name = "this loader" if path is None else f"liveloader ({path})"
            name += "" if workers is None else f", num_workers={workers}"
            ratio = f"{rate / (self.rates[0].samples_per_second or 1):.1f}×"
            yield [name, f"{rate:,.0f}", ratio, "as given" * is_as_given]

    def _advice(self) -> str:
        advice = [f"The best num_workers is {self.best_workers}."] * (len(self.rates) > 1)
        if self.gain is not None and 1 / _CLEAR_GAIN < self.gain < _CLEAR_GAIN:
            advice.append("liveloader would be about as fast.")
        elif self.gain is not None:
            advice.append(f"With one changed import it runs at {self.gain:.1f}× the rate.")
        return " ".join(advice)

    def _tables(self) -> Iterator[tuple[str, list[list[str]]]]:
        if self.steps:
            yield "Time for one sample, as written", list(self._step_rows())
        if self.rates:
            yield "Samples a second", list(self._rate_rows())

    def __repr__(self) -> str:
        parts = [self._headline()]
        for kind, message, remedy in self.findings:
            parts.append("\n".join([kind, *map(_PARAGRAPH.fill, (message, f"Remedy: {remedy}"))]))
        for title, rows in self._tables():
            width = max(len(row[0]) for row in rows)
            lines = [f"  {name:<{width}} {a:>13} {b:>7}  {c}".rstrip() for name, a, b, c in rows]
            parts.append("\n".join([title, *lines]))
        return "\n\n".join(filter(None, [*parts, self._advice(), *self.unfinished]))

    def _repr_html_(self) -> str:
        parts = [f"<h4>{html.escape(self._headline())}</h4>"]
        for kind, message, remedy in (map(html.escape, each) for each in self.findings):
            parts.append(
                '<p style="border-left:4px solid #d1242f;padding-left:8px">'
                f"<b>{kind}</b><br>{message}<br><i>Remedy:</i> {remedy}</p>"
            )
        parts += [html_table(title, rows, numeric=(1, 2)) for title, rows in self._tables()]
        parts += [f"<p>{html.escape(text)}</p>" for text in (self._advice(), *self.unfinished)]
        if self._sheet is not None:
            self._sheet.save(file := io.BytesIO(), "png")
            source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
            parts.append(f'<img alt="The same samples in several epochs" src="{source}">')
        return f"<div>{''.join(parts)}</div>"
