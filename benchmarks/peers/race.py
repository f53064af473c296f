"""One workload: each contender's fastest way is found, checked, and then timed in rounds."""

from __future__ import annotations

import contextlib
import statistics
import sys
from dataclasses import dataclass, field

from . import measure
from .contenders import CONTENDERS, FLOOR, TORCH, Contender
from .process import Failure, Process
from .work import Work


@dataclass
class Result:
    way: str = ""
    rates: list[float] = field(default_factory=list)
    absence: str = ""
    """Why there is no figure."""
    problems: list[str] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return 0 if self.absence else statistics.median(self.rates)

    def fail(self, error: Exception) -> None:
        self.absence = "failed"
        self.problems.append(str(error))


def race(work: Work, rounds: int) -> dict[str, Result]:
    entered = [contender for contender in CONTENDERS if work.name in contender.functions]
    results = {contender.name: Result() for contender in entered}
    running: dict[str, Process] = {}
    reference = None
    with contextlib.ExitStack() as stack:
        for contender in entered:
            result = results[contender.name]
            if contender.version is None:
                result.absence = "not installed"
                continue
            try:
                process = _fastest(contender, work, result, stack)
                moments = process.run(measure.check, contender is not FLOOR)
                if contender is TORCH:
                    reference = moments
                elif contender is not FLOOR:
                    measure.compare(moments, reference, work)
                running[contender.name] = process
            except (Failure, ValueError) as error:
                if contender is TORCH:
                    raise SystemExit(f"torch itself fails on {work.name}: {error}") from None
                result.fail(error)
            _log(work, contender.name, "; ".join(result.problems) or f"checked, {result.way}")
        for number in range(1, rounds + 1):
            for name, process in list(running.items()):
                try:
                    results[name].rates.append(rate := process.run(measure.rate))
                    _log(work, name, f"round {number}, {rate:,.0f}")
                except Failure as error:
                    results[name].fail(error)
                    del running[name]
    return results


def _fastest(
    contender: Contender, work: Work, result: Result, stack: contextlib.ExitStack
) -> Process:
    def start(way: int) -> tuple[Process, list[str]]:
        process = stack.enter_context(contextlib.closing(Process(contender, work, way)))
        return process, process.ways()

    first, names = start(0)
    if len(names) == 1:
        result.way = names[0]
        return first
    best, best_rate = None, 0.0
    for way, name in enumerate(names):
        loser = process = start(way)[0] if way else first
        try:
            rate = process.run(measure.trial)
            _log(work, contender.name, f"trial of {name}, {rate:,.0f}")
            if rate > best_rate:
                loser, best, best_rate, result.way = best, process, rate, name
        except Failure as error:
            result.problems.append(f"{name}: {error}")
        if loser is not None:
            loser.close()
    if best is None:
        raise Failure("no way works")
    return best


def _log(work: Work, name: str, text: str) -> None:
    print(f"{work.name}: {name}: {text}", file=sys.stderr, flush=True)
